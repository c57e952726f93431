"""Calls that take a stable copy of /output, and hand it to the importer."""

import asyncio
import json
import shutil
import uuid
from pathlib import Path

from runtimes.base import importer
from runtimes.base.durable import read_json
from runtimes.base.errors import RuntimeFailure
from runtimes.node import orders, prewarm
from runtimes.node.calls.dispatch import Context, any_session_call
from runtimes.node.session import Session
from runtimes.protocol.wire import Fields, NodeError

CHUNK_BYTES = 1024 * 1024


def _folder(session: Session, publication: str) -> Path:
    return session.folder / "exports" / uuid.UUID(publication).hex


@any_session_call
async def copy_output(
    context: Context,
    session: Session,
    *,
    publication: str,
    generation: int,
    paths: list[str] | None,
    budget: Fields,
) -> Fields:
    """Safe to repeat. The lock is the half of the fence that keeps any wake, resume or delete waiting."""
    final = _folder(session, publication)
    async with session.lock:
        if not final.exists():
            if not session.exists:
                raise NodeError("session_ended", "The session's files are gone.")
            if generation != session.record.generation:
                raise NodeError("stale_generation", "The session has been resumed since. Publish again.")
            draft = final.with_suffix(".new")
            await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
            try:
                draft.mkdir(parents=True)
                await _copy_behind_fence(session, draft, paths, importer.Budget(**budget))
                await asyncio.to_thread(importer.seal, draft, final)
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
    return dict(read_json(final / "summary.json"))


async def _copy_behind_fence(
    session: Session, draft: Path, paths: list[str] | None, budget: importer.Budget
) -> None:
    if session.in_cluster and session.record.phase == "running":
        await orders.keep_only_files(session, "published", "Its Pod was stopped so that /output stood still.")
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


@any_session_call
async def read_copy(context: Context, session: Session, *, publication: str) -> Fields:
    """Answers {}, then sends {path, size, executable} and the bytes of each file."""
    folder = _folder(session, publication)
    with open(folder / "files.jsonl") as listing, open(folder / "pack", "rb") as pack:
        await context.peer.send({})
        for entry in map(json.loads, listing):
            await context.peer.send(entry)
            for start in range(0, entry["size"], CHUNK_BYTES):
                await context.peer.send(pack.read(min(CHUNK_BYTES, entry["size"] - start)))
                # A reader that keeps up never makes `send` wait, and other sessions would starve.
                await asyncio.sleep(0)
    return {}


@any_session_call
async def drop_copies(context: Context, session: Session, *, publications: list[str]) -> Fields:
    # Or a backup could copy half of one.
    async with session.lock:
        for publication in publications:
            await asyncio.to_thread(shutil.rmtree, _folder(session, publication), ignore_errors=True)
    return {}
