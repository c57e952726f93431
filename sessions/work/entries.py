"""The entries of a session's directories, and watches on them. Each call wakes it.

`how` may hold `user`, and `attributes`: the prefix of the extended attributes to tell of.
"""

import posixpath
import re
import uuid
from datetime import UTC, datetime
from typing import Any

from runtimes.protocol.client import Call
from runtimes.protocol.wire import Fields
from sessions.core import audit
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.lifecycle import operations
from sessions.models import Session
from sessions.nodes import node
from sessions.work.files import as_whom, ask_about, full_path

_CURSOR = re.compile(r"(?:[0-9a-f]{2}){0,255}")


def _at(path: str, entry: Fields) -> Fields:
    return entry | {"path": path, "modified_at": datetime.fromtimestamp(entry["modified"], UTC)}


def _act(action: str, session: Session, path: str, actor: Actor, **arguments: Any) -> Fields:
    entry = ask_about(
        path, "act_on_path", session, actor, action=action, path=path, patience=300, **arguments
    )
    return entry and _at(path, entry)


def describe(session: Session, path: str, *, actor: Actor, follow: bool = False, **how: str) -> Fields:
    return _act("stat", session, full_path(path), actor, follow=follow, **how)


def list_directory(
    session: Session, path: str, *, actor: Actor, cursor: str | None = None, limit: int = 500, **how: str
) -> tuple[list[Fields], str | None]:
    """A page of entries in name order, and the cursor of the next one."""
    if cursor and not _CURSOR.fullmatch(cursor):
        raise Invalid("cursor", "Pass the `next` of an earlier page, unchanged.")
    path = full_path(path)
    page = ask_about(
        path, "list_directory", session, actor, path=path, after=cursor or "", limit=limit, **how
    )
    return [_at(posixpath.join(path, entry["name"]), entry) for entry in page["entries"]], page[
        "next"
    ] or None


def make_directory(session: Session, path: str, *, actor: Actor, user: str = "user") -> Fields:
    """With its parents. One that is there already is the Conflict `directory_exists`."""
    made = _act("make_directory", session, full_path(path), actor, user=user)
    audit.record("directory_made", session, actor=actor, path=made["path"], **as_whom(user))
    return made


def move(session: Session, source: str, path: str, *, actor: Actor, user: str = "user", **how: str) -> Fields:
    source, path = full_path(source), full_path(path)
    arguments = {"action": "move", "source": source, "path": path, "user": user, **how}
    moved = ask_about(source, "act_on_path", session, actor, **arguments)
    audit.record("file_moved", session, actor=actor, source=source, path=path, **as_whom(user))
    return _at(path, moved)


def delete_file(
    session: Session, path: str, *, actor: Actor, recursive: bool = False, user: str = "user"
) -> None:
    _act("remove", session, path := full_path(path), actor, recursive=recursive, user=user)
    audit.record("file_deleted", session, actor=actor, path=path, **as_whom(user))


def start_watch(
    session: Session, path: str, *, actor: Actor, recursive: bool, entries: bool, **how: str
) -> str:
    watch = uuid.uuid4().hex
    _act(
        "start_watch",
        session,
        full_path(path),
        actor,
        watch=watch,
        recursive=recursive,
        entries=entries,
        **how,
    )
    return watch


def read_watch(session: Session, watch: str, *, actor: Actor) -> list[Fields]:
    """The events since the last call, each with a `name`, a `type` and perhaps an `entry`."""
    return events_in(
        operations.while_awake(
            session, lambda: node.ask("read_watch", session, watch=watch, wait_seconds=0), actor=actor
        )
    )


def await_watch(session: Session, watch: str, wait_seconds: float) -> Call:
    """A call whose answer is for `events_in`. It wakes nothing."""
    with node.refusals():
        return node.client().open(
            "read_watch", session=session.id.hex, watch=watch, wait_seconds=wait_seconds
        )


def events_in(found: Fields) -> list[Fields]:
    return [
        event
        | {"entry": event["entry"] and _at(posixpath.join(found["path"], event["name"]), event["entry"])}
        for event in found["events"]
    ]


def stop_watch(session: Session, watch: str, *, actor: Actor) -> None:
    operations.while_awake(
        session, lambda: node.ask("act_on_path", session, action="stop_watch", watch=watch), actor=actor
    )
