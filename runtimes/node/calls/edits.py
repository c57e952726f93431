"""Edits a file here, so that its bytes never leave the node."""

import asyncio
from uuid import UUID
from weakref import WeakValueDictionary

from runtimes.base import replacing
from runtimes.channel.frames import CHUNK_BYTES
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.calls.files import transferring
from runtimes.node.session import Session
from runtimes.protocol.edits import MAX_FILE_BYTES, MAX_REPLACEMENTS, EditFile, EditOutcome
from runtimes.protocol.errors import NodeError
from runtimes.protocol.files import ReadFile, WriteFile

# Models send several edits of one file at once, and each would undo the others.
_locks: WeakValueDictionary[UUID, asyncio.Lock] = WeakValueDictionary()


@handles_in_session(EditFile)
async def edit_file(context: Context, session: Session, request: EditFile) -> EditOutcome:
    return await context.while_connected(_edit(session, request))


async def _edit(session: Session, request: EditFile) -> EditOutcome:
    async with _locks.setdefault(request.session, asyncio.Lock()):
        before = await _read(session, request)
        outcome, after = await asyncio.to_thread(_replace, before, request)
        if outcome.state != "edited":
            return outcome
        async with transferring(session, WriteFile(request.session, request.path)) as transfer:
            await transfer.started()
            for start in range(0, len(after), CHUNK_BYTES):
                await transfer.write(after[start : start + CHUNK_BYTES])
            # What a program has written meanwhile would be lost.
            if await _read(session, request) != before:
                return EditOutcome("file_changed")
            transfer.end_input()
            await transfer.result()
        return outcome


async def _read(session: Session, request: EditFile) -> bytes:
    content = bytearray()
    read = ReadFile(request.session, request.path, length=MAX_FILE_BYTES + 1)
    async with transferring(session, read) as transfer:
        while data := await transfer.read():
            content += data
            _check_size(len(content))
    return bytes(content)


def _replace(data: bytes, request: EditFile) -> tuple[EditOutcome, bytes]:
    matches, several = replacing.count_matches(data, request.old)
    if not matches:
        return EditOutcome("no_match"), b""
    line = replacing.line_of_match(data, request.old)
    if several and not request.replace_all:
        return EditOutcome("several_matches", max(matches, 2), line), b""
    if matches > MAX_REPLACEMENTS:
        raise NodeError("too_large", f"An edit may replace at most {MAX_REPLACEMENTS:,} matches.")
    # Before it is made, since a long text in place of many short ones could fill the node's memory.
    _check_size(len(data) + matches * (len(request.new) - len(request.old)))
    data = replacing.replace(data, request.old, request.new)
    _check_size(len(data))
    return EditOutcome("edited", matches, line, len(data)), data


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise NodeError(
            "too_large", f"A file may have at most {MAX_FILE_BYTES:,} bytes before and after an edit."
        )
