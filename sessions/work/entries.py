"""The entries of a session's directories, and watches on them. Each call wakes it.

`attributes` is the prefix of the extended attributes to report.
"""

import re
import uuid
from typing import Never

from runtimes.protocol.client import Call
from runtimes.protocol.files import (
    Change,
    Entry,
    ListDirectory,
    MakeDirectory,
    Move,
    PathRequest,
    ReadWatch,
    Remove,
    StartWatch,
    Stat,
    StopWatch,
)
from runtimes.protocol.messages import Reply
from sessions.core import audit
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.lifecycle import operations
from sessions.models import Session
from sessions.nodes.node import node_of
from sessions.work.files import as_user, errors_about, full_path, path_detail, user_detail

# Removing a large tree, or moving it between filesystems, takes a while.
TIMEOUT_SECONDS = 300

_CURSOR = re.compile(r"(?:[0-9a-f]{2}){0,255}")


def _call(session: Session, request: PathRequest[Reply], actor: Actor) -> Reply:
    with errors_about(request.source if isinstance(request, Move) else request.path):
        return as_user(session, request.user, actor, lambda client: client.call(request, TIMEOUT_SECONDS))


def describe(
    session: Session,
    path: str,
    *,
    actor: Actor,
    follow: bool = False,
    user: str = "user",
    attributes: str = "",
) -> Entry:
    request = Stat(session.id, path=full_path(path), user=user, attributes=attributes, follow=follow)
    return _call(session, request, actor)


def list_directory(
    session: Session,
    path: str,
    *,
    actor: Actor,
    cursor: str | None = None,
    limit: int = 500,
    user: str = "user",
    attributes: str = "",
) -> tuple[list[Entry], str | None]:
    """A page of entries in name order, and the cursor of the next one."""
    if cursor and not _CURSOR.fullmatch(cursor):
        raise Invalid("cursor", "Pass the `next` of an earlier page, unchanged.")
    request = ListDirectory(
        session.id, path=full_path(path), user=user, attributes=attributes, after=cursor or "", limit=limit
    )
    page = _call(session, request, actor)
    return page.entries, page.next


def make_directory(session: Session, path: str, *, actor: Actor, user: str = "user") -> Entry:
    """With its parents. One that is there already is the Conflict `directory_exists`."""
    path = full_path(path)
    made = _call(session, MakeDirectory(session.id, path=path, user=user), actor)
    audit.record("directory_made", session, actor=actor, **path_detail(path), **user_detail(user))
    return made


def move(session: Session, source: str, path: str, *, actor: Actor, user: str, attributes: str) -> Entry:
    source, path = full_path(source), full_path(path)
    moved = _call(
        session, Move(session.id, source=source, path=path, user=user, attributes=attributes), actor
    )
    audit.record("file_moved", session, actor=actor, source=source, path=path, **user_detail(user))
    return moved


def delete_file(
    session: Session, path: str, *, actor: Actor, recursive: bool = False, user: str = "user"
) -> None:
    path = full_path(path)
    _call(session, Remove(session.id, path=path, user=user, recursive=recursive), actor)
    audit.record("file_deleted", session, actor=actor, **path_detail(path), **user_detail(user))


def start_watch(
    session: Session, path: str, *, actor: Actor, recursive: bool, entries: bool, user: str, attributes: str
) -> str:
    path, watch = full_path(path), uuid.uuid4().hex
    request = StartWatch(
        session.id,
        path=path,
        user=user,
        attributes=attributes,
        watch=watch,
        recursive=recursive,
        entries=entries,
    )
    _call(session, request, actor)
    return watch


def read_watch(session: Session, watch: str, *, actor: Actor) -> list[Change]:
    """The changes since the last call."""
    request = ReadWatch(session.id, watch)
    return operations.while_awake(session, lambda: node_of(session).call(request), actor=actor)


def await_watch(session: Session, watch: str, wait_seconds: float) -> Call[Never, list[Change]]:
    """It wakes nothing."""
    return node_of(session).start(ReadWatch(session.id, watch, wait_seconds))


def stop_watch(session: Session, watch: str, *, actor: Actor) -> None:
    operations.while_awake(session, lambda: node_of(session).call(StopWatch(session.id, watch)), actor=actor)
