"""Calls about the entries of directories. Every field of the agent's answer is checked."""

from typing import Any

from runtimes.drivers.streams import checked
from runtimes.node.calls.dispatch import Context, session_call
from runtimes.node.calls.files import transferring
from runtimes.node.session import Session
from runtimes.protocol.wire import Fields

_ENTRY_TYPES = ("file", "directory", "symlink", "other")
_EVENT_TYPES = ("create", "write", "remove", "rename", "chmod")
_YEAR_9999 = 253_370_764_800


def _clean(text: object) -> str:
    return str(text)[:4096].encode(errors="replace").decode()


def _text(message: Fields, name: str) -> str:
    return _clean(checked(message, name, str))


def _entry(entry: Fields) -> Fields:
    modified = checked(entry, "modified", float)
    attributes = checked(entry, "attributes", dict) if "attributes" in entry else {}
    return {
        "name": _text(entry, "name"),
        "type": entry.get("type") if entry.get("type") in _ENTRY_TYPES else "other",
        "size": checked(entry, "size", int),
        "mode": checked(entry, "mode", int) & 0o7777,
        "uid": checked(entry, "uid", int),
        "gid": checked(entry, "gid", int),
        "modified": modified if 0 <= modified < _YEAR_9999 else 0.0,
        "target": _text(entry, "target") if entry.get("target") else None,
        "target_type": entry.get("target_type") if entry.get("target_type") in _ENTRY_TYPES else None,
        "attributes": {_clean(name): _clean(value) for name, value in attributes.items()},
    }


def _event(event: Fields) -> Fields:
    return {
        "name": _text(event, "name"),
        "type": event.get("type") if event.get("type") in _EVENT_TYPES else "write",
        "entry": _entry(event["entry"]) if "entry" in event else None,
    }


@session_call
async def list_directory(context: Context, session: Session, **request: Any) -> Fields:
    async with transferring(session, {"type": "list_directory", **request}) as transfer:
        page = await context.while_connected(transfer.result())
        entries = [_entry(entry) for entry in checked(page, "entries", list)[: request["limit"]]]
        return {"entries": entries, "next": page.get("next") and _text(page, "next")}


@session_call
async def act_on_path(context: Context, session: Session, *, action: str, **request: Any) -> Fields:
    """Answers with the entry, if the action leaves one."""
    async with transferring(session, {"type": action, **request}) as transfer:
        outcome = await context.while_connected(transfer.result())
        return _entry(outcome.get("entry", {})) if action in ("stat", "make_directory", "move") else {}


@session_call
async def read_watch(context: Context, session: Session, *, watch: str, wait_seconds: float) -> Fields:
    request = {"type": "read_watch", "watch": watch, "wait_seconds": wait_seconds}
    async with transferring(session, request) as transfer:
        outcome = await context.while_connected(transfer.result())
        return {"path": _text(outcome, "path"), "events": list(map(_event, checked(outcome, "events", list)))}
