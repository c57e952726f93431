"""A session's files. Each call acts inside the sandbox, as one of its users, and wakes it."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from msgspec import structs

from runtimes.base import file_names
from runtimes.protocol.client import Download, NodeClient
from runtimes.protocol.files import ReadFile, WriteFile, Written
from runtimes.terminal.safe_text import head_and_tail, label, safe_text
from sessions.core import access, audit, validation
from sessions.core.actors import Actor
from sessions.core.errors import Invalid, Refusal
from sessions.lifecycle import operations
from sessions.models import Session
from sessions.nodes import node
from sessions.nodes.node import node_of
from sessions.work import programs

WORKSPACE = "/workspace"
TEXT_BYTES = 256 * 1024

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Text:
    path: str
    text: str
    size: int
    truncated: bool


def full_path(path: str) -> str:
    """A relative path starts at the workspace, and `~/` at the user's home."""
    # One character for each byte that is not UTF-8, so that the length is the real one.
    if not validation.argument("path", path.encode(errors="replace").decode(), validation.MAX_PATH_BYTES):
        raise Invalid("path", "Name a file, such as /workspace/notes.txt.")
    if path == "~" or path.startswith("~/"):
        path = "/home/user" + path[1:]
    return "/" + posixpath.normpath(posixpath.join(WORKSPACE, path)).lstrip("/")


@contextmanager
def errors_about(path: str) -> Iterator[None]:
    try:
        with node.refusals():
            yield
    except Refusal as refusal:
        refusal.detail = f"{label(file_names.readable(path))}: {refusal.detail}"
        raise


def as_user(session: Session, user: str, actor: Actor, call: Callable[[NodeClient], Outcome]) -> Outcome:
    """Wake it, and make a call that acts as one of the sandbox's users."""

    def attempt() -> Outcome:
        programs.require_allowed_user(session, validation.user(user))
        return call(node_of(session))

    return operations.while_awake(session, attempt, actor=actor)


def user_detail(user: str) -> dict[str, str]:
    """For an audit event."""
    return {} if user == "user" else {"user": user}


def path_detail(path: str) -> dict[str, str]:
    """For an audit event, which must tell a byte that is not UTF-8 from its escape."""
    readable = file_names.readable(path)
    return {"path": readable} | ({} if readable == path else {"encoded_path": file_names.encoded(path)})


def write_file(
    session: Session,
    path: str,
    chunks: Iterable[bytes],
    *,
    actor: Actor,
    user: str = "user",
    executable: bool | None = None,
    attributes: dict[str, str] | None = None,
) -> Written:
    """If `chunks` raises, the file stays as it was."""
    if path.endswith("/"):
        raise Invalid("path", "It ends in a slash. Give the file's own name too.")
    path = full_path(path)
    request = WriteFile(session.id, path, user, executable, attributes or {})
    with errors_about(path), as_user(session, user, actor, lambda client: client.open(request))[1] as call:
        for chunk in chunks:
            call.send(chunk)
        call.send(None)
        written = call.receive()
    detail = structs.asdict(written) | path_detail(path) | user_detail(user)
    audit.record("file_written", session, actor=actor, **detail)
    return written


def read_file(session: Session, path: str, *, actor: Actor, user: str = "user") -> tuple[int, Download]:
    """Its size, and a call that gives its exact bytes."""
    access.require_raw_exports(session)
    path = full_path(path)
    with errors_about(path):
        size, call = as_user(
            session, user, actor, lambda client: client.open(ReadFile(session.id, path, user))
        )
    audit.record("file_downloaded", session, actor=actor, **path_detail(path), size=size, **user_detail(user))
    return size, call


def read_text(session: Session, path: str, *, actor: Actor) -> Text:
    path = full_path(path)
    with errors_about(path):
        size, data = _read_range(session, actor, path, 0, TEXT_BYTES)
        if size <= TEXT_BYTES:
            text = safe_text(data)
        else:
            half = TEXT_BYTES // 2
            tail = _read_range(session, actor, path, size - half, half)[1]
            text = head_and_tail(data[:half], size - TEXT_BYTES, tail)
    audit.record("file_read", session, actor=actor, **path_detail(path), size=size)
    return Text(file_names.readable(path), text, size, truncated=size > TEXT_BYTES)


def _read_range(session: Session, actor: Actor, path: str, offset: int, length: int) -> tuple[int, bytes]:
    request = ReadFile(session.id, path, offset=offset, length=length)
    size, call = as_user(session, request.user, actor, lambda client: client.open(request))
    data = b""
    with call:
        while len(data) < length and isinstance(chunk := call.receive(), bytes):
            data += chunk
    return size, data[:length]
