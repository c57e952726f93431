"""A session's files and ports. Each call acts inside the sandbox, as one of its users, and wakes it."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from runtimes.protocol.client import Call
from runtimes.protocol.wire import Fields
from runtimes.terminal.safe_text import head_and_tail, label, safe_text
from sessions.core import access, audit, validation
from sessions.core.actors import Actor
from sessions.core.errors import Invalid, Refusal
from sessions.lifecycle import operations
from sessions.models import Session
from sessions.nodes import node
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
    if not validation.argument("path", path, validation.MAX_PATH_BYTES):
        raise Invalid("path", "Name a file, such as /workspace/notes.txt.")
    if path == "~" or path.startswith("~/"):
        path = "/home/user" + path[1:]
    return "/" + posixpath.normpath(posixpath.join(WORKSPACE, path)).lstrip("/")


@contextmanager
def _about(path: str) -> Iterator[None]:
    try:
        with node.refusals():
            yield
    except Refusal as refusal:
        refusal.detail = f"{label(path)}: {refusal.detail}"
        raise


def _as_its_user(
    session: Session, actor: Actor, call: Callable[..., Outcome], name: str, arguments: Fields
) -> Outcome:
    def attempt() -> Outcome:
        programs.require_allowed_user(session, {"user": validation.user(arguments.get("user", "user"))})
        return call(name, session, **arguments)

    return operations.while_awake(session, attempt, actor=actor)


def _begin(name: str, session: Session, actor: Actor, **arguments: Any) -> tuple[Fields, Call]:
    return _as_its_user(session, actor, node.begin, name, arguments)


def ask_about(path: str, name: str, session: Session, actor: Actor, /, **arguments: Any) -> Fields:
    with _about(path):
        return _as_its_user(session, actor, node.ask, name, arguments)


def as_whom(user: str) -> Fields:
    """For an audit event."""
    return {} if user == "user" else {"user": user}


def write_file(
    session: Session,
    path: str,
    chunks: Iterable[bytes],
    *,
    actor: Actor,
    user: str = "user",
    executable: bool | None = None,
    attributes: dict[str, str] | None = None,
) -> Fields:
    """Returns `path`, `size` and `sha256`. If `chunks` raises, the file stays as it was."""
    if path.endswith("/"):
        raise Invalid("path", "It ends in a slash. Give the file's own name too.")
    path = full_path(path)
    how = {"user": user, "executable": executable, "attributes": attributes or {}}
    with _about(path), _begin("write_file", session, actor, path=path, **how)[1] as call:
        for chunk in chunks:
            call.send(chunk)
        call.send({})
        written = {"path": path, **call.reply()}
    audit.record("file_written", session, actor=actor, **written, **as_whom(user))
    return written


def read_file(session: Session, path: str, *, actor: Actor, user: str = "user") -> tuple[int, Call]:
    """Its size, and a call that gives its exact bytes."""
    access.require_raw_exports(session)
    path = full_path(path)
    with _about(path):
        first, call = _begin("read_file", session, actor, path=path, user=user)
    audit.record("file_downloaded", session, actor=actor, path=path, size=first["size"], **as_whom(user))
    return first["size"], call


def read_text(session: Session, path: str, *, actor: Actor) -> Text:
    path = full_path(path)
    with _about(path):
        size, data = _read_range(session, actor, path, 0, TEXT_BYTES)
        if size <= TEXT_BYTES:
            text = safe_text(data)
        else:
            half = TEXT_BYTES // 2
            tail = _read_range(session, actor, path, size - half, half)[1]
            text = head_and_tail(data[:half], size - TEXT_BYTES, tail)
    audit.record("file_read", session, actor=actor, path=path, size=size)
    return Text(path, text, size, truncated=size > TEXT_BYTES)


def _read_range(session: Session, actor: Actor, path: str, offset: int, length: int) -> tuple[int, bytes]:
    first, call = _begin("read_file", session, actor, path=path, offset=offset, length=length)
    data = b""
    with call:
        while len(data) < length and isinstance(chunk := call.receive(), bytes):
            data += chunk
    return first["size"], data[:length]


def connect_port(session: Session, port: int, *, actor: Actor) -> Call:
    """One TCP connection to a server on the sandbox's loopback."""
    access.require_raw_exports(session)
    if not 0 < port < 65536:
        raise Invalid("port", "It must be from 1 to 65535.")
    call = _begin("connect_port", session, actor, port=port)[1]
    audit.record("port_connected", session, actor=actor, port=port)
    return call
