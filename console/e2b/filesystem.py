"""Directories, their entries, and watches."""

import posixpath
import stat
from contextlib import suppress

from pydantic import Field

from console.common import streaming, threads
from console.e2b.callers import Caller
from console.e2b.connect import Json, Messages
from console.e2b.schemas import Schema
from runtimes.base.waiting import in_background
from runtimes.protocol.files import Change, Entry
from sessions.core.errors import Forbidden, NotFound, Refusal, TooLarge
from sessions.work import entries

KEEPALIVE: Json = {"keepalive": {}}
METADATA = "user.e2b."
MAX_LISTED = 100_000
WATCH_SECONDS = 30
_TYPES = {"file": "FILE_TYPE_FILE", "directory": "FILE_TYPE_DIRECTORY", "symlink": "FILE_TYPE_SYMLINK"}
_TYPE_LETTERS = {"directory": "d", "symlink": "L"}
_MODE_LETTERS = {stat.S_ISUID: "u", stat.S_ISGID: "g", stat.S_ISVTX: "t"}
_OWNERS = {0: "root", 1000: "user"}


class PathRequest(Schema):
    path: str = ""


class ListRequest(PathRequest):
    depth: int = Field(1, ge=0)


class Move(Schema):
    source: str
    destination: str


class Watch(PathRequest):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False


class Watcher(Schema):
    watcher_id: str = Field(max_length=64)


def _call_options(caller: Caller) -> Json:
    return {"actor": caller.actor, "user": caller.user, "attributes": METADATA}


def _permissions(entry: Entry) -> str:
    """As Go prints a mode, since envd is written in it."""
    special = "".join(letter for bit, letter in _MODE_LETTERS.items() if entry.mode & bit)
    return (_TYPE_LETTERS.get(entry.type, "") + special or "-") + stat.filemode(entry.mode & 0o777)[1:]


def _link_fields(entry: Entry, target: str) -> Json:
    """As in envd, a link has the type and mode of what it leads to, and that one's full path."""
    named = posixpath.normpath(posixpath.join(posixpath.dirname(entry.path), target))
    mode = entry.mode if entry.resolved_mode is None else entry.resolved_mode
    return {
        "isSymlink": True,
        "symlinkTarget": (entry.resolved_path or named) if entry.target_type else entry.path,
        "mode": mode & 0o777 if entry.target_type else 0,
    }


def _entry(entry: Entry) -> Json:
    described = {
        "name": entry.name,
        "path": entry.path,
        # The SDK leaves an entry of unknown type out of its listings.
        "type": _TYPES.get(entry.target_type or entry.type, "FILE_TYPE_FILE"),
        "size": entry.size,
        "mode": entry.mode & 0o777,
        "permissions": _permissions(entry),
        "owner": _OWNERS.get(entry.uid, str(entry.uid)),
        "group": _OWNERS.get(entry.gid, str(entry.gid)),
        "modifiedTime": entry.modified_at,
        "metadata": {name.removeprefix(METADATA): value for name, value in entry.attributes.items()},
    }
    return described | (_link_fields(entry, entry.target) if entry.target else {})


def describe(caller: Caller, body: PathRequest) -> Json:
    return {
        "entry": _entry(entries.describe(caller.session(), caller.path(body.path), **_call_options(caller)))
    }


def make_directory(caller: Caller, body: PathRequest) -> Json:
    session, path = caller.session(), caller.path(body.path)
    return {"entry": _entry(entries.make_directory(session, path, actor=caller.actor, user=caller.user))}


def move(caller: Caller, body: Move) -> Json:
    source, path = caller.path(body.source), caller.path(body.destination)
    return {"entry": _entry(entries.move(caller.session(), source, path, **_call_options(caller)))}


def remove(caller: Caller, body: PathRequest) -> None:
    session, path = caller.session(), caller.path(body.path)
    with suppress(NotFound):
        entries.delete_file(session, path, actor=caller.actor, user=caller.user, recursive=True)


def list_directory(caller: Caller, body: ListRequest) -> Json:
    session, found = caller.session(), []
    waiting = [(caller.path(body.path), 1)]
    for path, depth in waiting:
        cursor: str | None = ""
        try:
            while cursor is not None:
                page, cursor = entries.list_directory(session, path, cursor=cursor, **_call_options(caller))
                found += page
                if len(found) > MAX_LISTED or (cursor and not page):
                    raise TooLarge("too_large", f"It has more than {MAX_LISTED} entries. Ask for less depth.")
                waiting += [
                    (each.path, depth + 1) for each in page if each.type == "directory" and depth < body.depth
                ]
        except (NotFound, Forbidden):
            if depth == 1:
                raise
    return {"entries": [_entry(each) for each in sorted(found, key=lambda each: each.path.split("/"))]}


def _event(event: Change) -> Json:
    fields = {"name": event.name, "type": f"EVENT_TYPE_{event.type.upper()}"}
    # Whatever has the name after these is another file.
    entry = None if event.type in ("remove", "rename") else event.entry
    return fields | ({"entry": _entry(entry)} if entry else {})


def create_watcher(caller: Caller, body: Watch) -> Json:
    session, path = caller.session(), caller.path(body.path)
    options: Json = {"recursive": body.recursive, "entries": body.include_entry}
    return {"watcherId": entries.start_watch(session, path, **options | _call_options(caller))}


def watcher_events(caller: Caller, body: Watcher) -> Json:
    return {
        "events": list(map(_event, entries.read_watch(caller.session(), body.watcher_id, actor=caller.actor)))
    }


def remove_watcher(caller: Caller, body: Watcher) -> None:
    entries.stop_watch(caller.session(), body.watcher_id, actor=caller.actor)


def watch_directory(caller: Caller, body: Watch) -> Messages:
    return _stream(caller, create_watcher(caller, body)["watcherId"])


async def _stream(caller: Caller, watch: str) -> Messages:
    session, check = caller.lifetime.session, caller.still_allowed()

    def stop() -> None:
        with suppress(Refusal):
            check()
            entries.stop_watch(session, watch, actor=caller.actor)

    try:
        yield {"start": {}}
        while True:
            call = await threads.in_own_thread(lambda: entries.await_watch(session, watch, WATCH_SECONDS))
            async with streaming.guarded(call, check) as relay:
                found = await relay.receive()
            for event in found:
                yield {"filesystem": _event(event)}
    finally:
        in_background(threads.in_own_thread(stop))
