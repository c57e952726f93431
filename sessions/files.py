"""A session's files and ports. Each call acts inside the sandbox, as its user, and wakes it."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from runtimes.node.client import Call
from runtimes.node.wire import Fields
from runtimes.terminal.safe_text import head_and_tail, label, safe_text
from sessions import access, audit, checks, lifecycle, node
from sessions.actors import Actor
from sessions.errors import Invalid, Refusal
from sessions.models import Session

WORKSPACE = "/workspace"
TEXT_BYTES = 256 * 1024

_CURSOR = re.compile(r"(?:[0-9a-f]{2}){0,255}")


@dataclass(frozen=True)
class Text:
    path: str
    text: str
    size: int
    truncated: bool


def full_path(path: str) -> str:
    """A relative path starts at the workspace, and `~/` at the user's home."""
    if not checks.argument("path", path, checks.MAX_PATH_BYTES):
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


def _begin(name: str, session: Session, actor: Actor, **arguments: Any) -> tuple[Fields, Call]:
    return lifecycle.while_awake(session, lambda: node.begin(name, session, **arguments), actor=actor)


def _ask(name: str, session: Session, actor: Actor, **arguments: Any) -> Fields:
    return lifecycle.while_awake(session, lambda: node.ask(name, session, **arguments), actor=actor)


def write_file(session: Session, path: str, chunks: Iterable[bytes], *, actor: Actor) -> Fields:
    """Returns `path`, `size` and `sha256`. If `chunks` raises, the file stays as it was."""
    if path.endswith("/"):
        raise Invalid("path", "It ends in a slash. Give the file's own name too.")
    path = full_path(path)
    with _about(path), _begin("write_file", session, actor, path=path)[1] as call:
        for chunk in chunks:
            call.send(chunk)
        call.send({})
        written = {"path": path, **call.reply()}
    audit.record("file_written", session, actor=actor, **written)
    return written


def read_file(session: Session, path: str, *, actor: Actor) -> tuple[int, Call]:
    """Its size, and a call that gives its exact bytes."""
    access.require_raw_exports(session)
    path = full_path(path)
    with _about(path):
        first, call = _begin("read_file", session, actor, path=path)
    audit.record("file_downloaded", session, actor=actor, path=path, size=first["size"])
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


def list_directory(
    session: Session, path: str, *, actor: Actor, cursor: str | None = None, limit: int = 500
) -> tuple[list[Fields], str | None]:
    """A page of entries in name order, and the cursor of the next one."""
    if cursor and not _CURSOR.fullmatch(cursor):
        raise Invalid("cursor", "Pass the `next` of an earlier page, unchanged.")
    path = full_path(path)
    with _about(path):
        page = _ask("list_directory", session, actor, path=path, after=cursor or "", limit=limit)
    for entry in page["entries"]:
        entry["path"] = posixpath.join(path, entry["name"])
        entry["modified_at"] = datetime.fromtimestamp(entry.pop("modified"), UTC)
    return page["entries"], page["next"] or None


def delete_file(session: Session, path: str, *, actor: Actor, recursive: bool = False) -> None:
    path = full_path(path)
    with _about(path):
        _ask("remove_file", session, actor, path=path, recursive=recursive, patience=300)
    audit.record("file_deleted", session, actor=actor, path=path)


def connect_port(session: Session, port: int, *, actor: Actor) -> Call:
    """One TCP connection to a server on the sandbox's loopback."""
    access.require_raw_exports(session)
    if not 0 < port < 65536:
        raise Invalid("port", "It must be from 1 to 65535.")
    call = _begin("connect_port", session, actor, port=port)[1]
    audit.record("port_connected", session, actor=actor, port=port)
    return call
