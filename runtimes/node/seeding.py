"""Replacing a session's files, memory and programs with a checkpoint's, for a copy or a rollback.

Until a launch has succeeded, the record says UNDER_WAY, and the seed is applied afresh each time that its
order is repeated. The session has no valid snapshot while its volume is being replaced.
"""

import asyncio
import shutil
from pathlib import Path

from runtimes.base.durable import sync_path, sync_tree
from runtimes.base.waiting import uninterruptible
from runtimes.node import saved_programs
from runtimes.node.session import Session
from runtimes.protocol.checkpoints import Seed, Taken
from runtimes.protocol.records import Cause
from runtimes.storage.checkpoints import COMMANDS, TERMINALS, StoredCheckpoint, link_missing
from runtimes.storage.snapshots import Snapshot

UNDER_WAY = Cause("seeding", "It is being started from a checkpoint.")
_FILES_ONLY = Cause("files_only", "The checkpoint holds files, and no memory.")
STAGING = "seed.new"


async def stage(session: Session, seed: Seed) -> Taken:
    """Do all that needs room or may find the checkpoint damaged, while the session is still as it was."""
    checkpoint = StoredCheckpoint(session.folder.parents[1], seed.checkpoint.hex)
    taken, staging = checkpoint.read(), session.folder / STAGING
    session.runtime_named(taken.spec.driver)

    def copy() -> None:
        shutil.rmtree(staging, ignore_errors=True)
        saved_programs.stage(checkpoint.folder, staging, seed.programs)
        if taken.commands or taken.terminals:
            sync_tree(staging)
        if taken.memory:
            Snapshot(staging).link_from(checkpoint.snapshot, sync=False)
        if taken.session.hex != session.id:
            link_missing(checkpoint.input_folder, session.input_folder)

    async with session.disk.writing(checkpoint.program_bytes()):
        await uninterruptible(asyncio.to_thread(copy))
    return taken


async def apply(session: Session, seed: Seed, taken: Taken) -> None:
    """The session has neither a sandbox nor a valid snapshot."""
    await session.update(required=True, spec=taken.spec, stopped=UNDER_WAY)
    await session.runtime.replace_volume(session.id, seed.checkpoint.hex)
    staging, record = session.folder / STAGING, session.record
    saved_programs.revive(session, staging, "rolled_back")
    await uninterruptible(asyncio.to_thread(_commit, session, staging, taken.memory))
    record.notices, record.restart_due = list(taken.notices), Cause()
    stopped = UNDER_WAY if taken.memory else _FILES_ONLY
    await session.update(required=True, origin=taken.origin, seeded=seed.id, stopped=stopped)


def _commit(session: Session, staging: Path, memory: bool) -> None:
    for name in (COMMANDS, TERMINALS):
        sync_path(session.folder / name)
    if memory:
        session.snapshot.link_from(Snapshot(staging))


async def clean_up(session: Session) -> None:
    await asyncio.to_thread(shutil.rmtree, session.folder / STAGING, ignore_errors=True)
