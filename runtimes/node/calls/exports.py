"""Calls that take a stable copy of /output, and hand it to the importer."""

import asyncio
import errno
import shutil
from dataclasses import replace
from pathlib import Path
from uuid import UUID

import msgspec

from runtimes.base import importer
from runtimes.base.durable import read_json, write_json
from runtimes.base.errors import RuntimeFailure
from runtimes.node import orders, prewarm
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.session import Session
from runtimes.node.state_files import require_files
from runtimes.protocol.errors import NodeError
from runtimes.protocol.files import CopyOutput, CopySummary, DropCopies, FileHeader, ReadCopy
from runtimes.protocol.records import Cause

CHUNK_BYTES = 1024 * 1024


def _folder(session: Session, publication: UUID) -> Path:
    return session.folder / "exports" / publication.hex


@handles_in_session(CopyOutput, must_exist=False)
async def copy_output(context: Context, session: Session, request: CopyOutput) -> CopySummary:
    """The lock is the half of the fence that keeps any wake, resume or delete waiting."""
    final = _folder(session, request.publication)
    async with session.lock:
        if not final.exists():
            require_files(session)
            if not session.exists:
                raise NodeError("session_ended", "The session's files are gone.")
            draft = final.with_suffix(".new")
            await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
            try:
                draft.mkdir(parents=True)
                await _copy_within_room(session, draft, request.paths, request.budget)
                await asyncio.to_thread(_commit, draft, final, session.record.generation)
            except RuntimeFailure as error:
                raise NodeError(
                    "fence_unconfirmed", f"Nothing was published, and the volume is kept. {error}"
                ) from None
            except OSError as error:
                raise NodeError(
                    "import_failed", f"The host could not copy the files: {error.strerror or error}"
                ) from None
            finally:
                await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
        return msgspec.convert(read_json(final / "summary.json"), CopySummary)


def _commit(draft: Path, final: Path, generation: int) -> None:
    taken = {"generation": generation, "size": (draft / "pack").stat().st_size}
    write_json(draft / "summary.json", read_json(draft / "summary.json") | taken, sync=False)
    importer.commit(draft, final)


async def _copy_within_room(
    session: Session, draft: Path, paths: list[str] | None, budget: importer.Budget
) -> None:
    # The importer needs as much again, for its own copy.
    size_bytes = min(budget.bytes, session.disk.writable_bytes() // 2)
    async with session.disk.writing(size_bytes):
        await _copy_behind_fence(session, draft, paths, replace(budget, bytes=size_bytes))
    skipped = read_json(draft / "summary.json")["skipped"]
    if size_bytes < budget.bytes and any(each["reason"] == "too_large" for each in skipped):
        raise OSError(errno.ENOSPC, "The host's disk is full")


async def _copy_behind_fence(
    session: Session, draft: Path, paths: list[str] | None, budget: importer.Budget
) -> None:
    if session.record.phase == "running" and not session.driver.can_freeze:
        await orders.suspend_without_memory(
            session, Cause("published", "Its sandbox was stopped so that /output stood still.")
        )
    if session.record.phase not in ("running", "suspended"):
        raise RuntimeFailure(f"The session is {session.record.phase}, so its sandbox may still be writing.")
    await prewarm.drop(session)
    activity = session.activity
    if activity:
        await activity.stop()
    try:
        await session.runtime.copy_output(session.id, draft, paths, budget)
    finally:
        if activity:
            await session.runtime.thaw(session.id)
            activity.start()


@handles_in_session(ReadCopy, must_exist=False)
async def read_copy(context: Context, session: Session, request: ReadCopy) -> None:
    folder = _folder(session, request.publication)
    with open(folder / "files.jsonl") as listing, open(folder / "pack", "rb") as pack:
        peer = await context.accept(request, None)
        for line in listing:
            await peer.send(header := msgspec.json.decode(line, type=FileHeader))
            for start in range(0, header.size, CHUNK_BYTES):
                await peer.send(pack.read(min(CHUNK_BYTES, header.size - start)))
                # A reader that keeps up never makes `send` wait, and other sessions would starve.
                await asyncio.sleep(0)


@handles_in_session(DropCopies, must_exist=False)
async def drop_copies(context: Context, session: Session, request: DropCopies) -> None:
    # Or a backup could copy half of one.
    async with session.lock:
        for publication in request.publications:
            await asyncio.to_thread(shutil.rmtree, _folder(session, publication), ignore_errors=True)
