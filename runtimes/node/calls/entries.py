"""Calls about the entries of directories. Every field of the agent's answer is checked."""

import posixpath
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import get_args

from runtimes.base import file_names
from runtimes.drivers.streams import GuestMessage, checked
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.calls.files import transferring
from runtimes.node.session import Session
from runtimes.protocol.errors import NodeError
from runtimes.protocol.files import (
    Change,
    ChangeType,
    DirectoryPage,
    Entry,
    EntryType,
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
from runtimes.protocol.messages import SessionRequest

_YEAR_9999 = 253_370_764_800
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")
_NAME_IN_HEX = re.compile(r"(?:[0-9a-f]{2}){1,255}")


def _clean(text: object) -> str:
    return str(text)[:4096].encode(errors="replace").decode()


def _text(message: GuestMessage, name: str) -> str:
    return _clean(checked(message, name, str))


def _entry(entry: GuestMessage, path: str) -> Entry:
    modified = checked(entry, "modified", float)
    attributes = checked(entry, "attributes", dict) if "attributes" in entry else {}
    return Entry(
        name=_text(entry, "name"),
        path=file_names.readable(path),
        encoded_path=file_names.encoded(path),
        type=entry["type"] if entry.get("type") in get_args(EntryType) else "other",
        size=checked(entry, "size", int),
        mode=checked(entry, "mode", int) & 0o7777,
        uid=checked(entry, "uid", int),
        gid=checked(entry, "gid", int),
        modified_at=datetime.fromtimestamp(modified if 0 <= modified < _YEAR_9999 else 0, UTC),
        target=_text(entry, "target") if entry.get("target") else None,
        target_type=entry["target_type"] if entry.get("target_type") in get_args(EntryType) else None,
        attributes={_clean(name): _clean(value) for name, value in attributes.items()},
        resolved_path=_text(entry, "resolved_path") if "resolved_path" in entry else None,
        resolved_mode=checked(entry, "resolved_mode", int) & 0o7777 if "resolved_mode" in entry else None,
    )


def _change(event: GuestMessage, folder: str) -> Change:
    name = _text(event, "name")
    kind: ChangeType = event["type"] if event.get("type") in get_args(ChangeType) else "write"
    return Change(
        name, kind, _entry(event["entry"], posixpath.join(folder, name)) if "entry" in event else None
    )


async def describe(context: Context, session: Session, request: PathRequest[Entry]) -> Entry:
    async with transferring(session, request) as transfer:
        return _entry((await context.while_connected(transfer.result())).get("entry", {}), request.path)


async def act(context: Context, session: Session, request: SessionRequest[None]) -> None:
    async with transferring(session, request) as transfer:
        await context.while_connected(transfer.result())


handles_in_session(Stat)(describe)
handles_in_session(MakeDirectory)(describe)
handles_in_session(Move)(describe)
handles_in_session(Remove)(act)
handles_in_session(StartWatch)(act)
handles_in_session(StopWatch)(act)


async def _exact_name(
    context: Context, session: Session, request: ListDirectory, entry: GuestMessage, *, previous: bytes
) -> bytes:
    name = _text(entry, "name").encode()
    if _NAME_IN_HEX.fullmatch(str(entry.get("name_hex"))):
        return bytes.fromhex(str(entry["name_hex"]))
    unescaped = _ESCAPED_BYTE.sub(lambda escape: bytes([int(escape[1], 16)]), name)
    # An old agent gives one spelling for an escaped byte and for those four characters.
    # If both names exist, the one with the backslash is listed first.
    if unescaped != name and name > previous:
        with suppress(NodeError):
            path = posixpath.join(request.path, name.decode())
            await describe(context, session, Stat(request.session, path=path, user=request.user))
            return name
    return unescaped


@handles_in_session(ListDirectory)
async def list_directory(context: Context, session: Session, request: ListDirectory) -> DirectoryPage:
    async with transferring(session, request) as transfer:
        page = await context.while_connected(transfer.result())
        found = checked(page, "entries", list)[: request.limit]
        entries, name = [], bytes.fromhex(request.after)
        for each in found:
            name = await _exact_name(context, session, request, each, previous=name)
            entries.append(_entry(each, posixpath.join(request.path, file_names.from_bytes(name))))
        return DirectoryPage(entries, _text(page, "next") if page.get("next") else None)


@handles_in_session(ReadWatch)
async def read_watch(context: Context, session: Session, request: ReadWatch) -> list[Change]:
    async with transferring(session, request) as transfer:
        result = await context.while_connected(transfer.result())
        return [_change(event, _text(result, "path")) for event in checked(result, "events", list)]
