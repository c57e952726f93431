"""Replacing the node's copy of a session with a state from the bucket, and evicting it.

The record says that the node has nothing from before the first file is touched until the last is in place.
So after a kill no launch accepts a mix of two copies.
"""

import asyncio
import shutil
from functools import partial
from pathlib import Path

from msgspec import structs

from runtimes.base.durable import sync_path
from runtimes.base.waiting import uninterruptible
from runtimes.bucket.sealing import damaged
from runtimes.drivers import DRIVERS
from runtimes.node import order_runner, orders, prewarm, seeding
from runtimes.node.session import Session
from runtimes.node.state_files import DRIVER, INPUT, SNAPSHOT, VOLUME, Fetched, fetched, require_storable
from runtimes.node.transfers import Transfers
from runtimes.protocol.bucket import FetchSession
from runtimes.protocol.errors import NodeError
from runtimes.protocol.records import RECORD, Cause, Copy, Meter, Record
from runtimes.storage.checkpoints import COMMANDS, TERMINALS
from runtimes.storage.volumes import VolumeFile

_OUTPUT = (COMMANDS, TERMINALS)
_SPENT = Cause(
    "snapshot_spent", "The memory that was stored with its files had been used or discarded since."
)


async def fetch(transfers: Transfers, session: Session, request: FetchSession) -> None:
    async with session.lock:
        if await _keep_if_same(session, request):
            return
    names = [RECORD, *_OUTPUT]
    if request.whole:
        names += [INPUT, DRIVER, VOLUME, *(SNAPSHOT if request.memory else ())]
    check = partial(_require_latest, session, request.operation)
    async with fetched(transfers, session.disk, request.source, names, check) as files, session.lock:
        if not await _keep_if_same(session, request):
            await uninterruptible(_replace(transfers, session, request, files))


async def evict(session: Session, operation: int) -> None:
    async with session.lock:
        if session.record.phase != "ended":
            _require_replaceable(session, operation)
            session.record.operation = operation
            await uninterruptible(_erase(session))


def _require_latest(session: Session, operation: int) -> None:
    if session.record.phase == "ended":
        raise NodeError("session_ended", "The session has ended.")
    if operation < max(session.record.operation, session.orders.min_operation):
        raise order_runner.stale()


def _require_replaceable(session: Session, operation: int) -> None:
    _require_latest(session, operation)
    if session.record.phase != "suspended":
        raise NodeError("stale_order", f"The session is {session.record.phase} on this node.")
    if session.exists:
        require_storable(session.spec.driver)


async def _keep_if_same(session: Session, request: FetchSession) -> bool:
    _require_replaceable(session, request.operation)
    record = session.record
    lacks = record.copy.has != "all" or (request.memory and record.copy.memory and not session.snapshot.valid)
    if record.copy.state != request.source.id or (request.whole and lacks):
        return False
    if session.snapshot.valid and not request.memory:
        await prewarm.drop(session)
        await session.update(required=True, stopped=_SPENT)
        await asyncio.to_thread(session.snapshot.discard)
        session.mark_work_lost(_SPENT.reason)
    if (record.generation, record.operation) != (request.generation, request.operation):
        await _store_record(session, structs.replace(record), request)
    return True


async def _store_record(session: Session, record: Record, request: FetchSession) -> None:
    """In place, since an order that waits for the lock holds the session's record."""

    def become(other: Record) -> None:
        for name, value in structs.asdict(other).items():
            setattr(session.record, name, value)

    before = structs.replace(session.record)
    if record.generation != request.generation:
        record.meter = Meter()
    record.generation, record.operation = request.generation, request.operation
    become(record)
    try:
        # With an outcome, so that a late copy of that order does nothing.
        await session.update(required=True, outcome=orders.outcome_of(session))
    except OSError:
        become(before)
        raise


async def _replace(transfers: Transfers, session: Session, request: FetchSession, files: Fetched) -> None:
    record, has_memory = _record_in(files.folder), files.names.issuperset(SNAPSHOT)
    assert record.spec
    if request.whole:
        session.runtime_named(record.spec.driver)
    if has_memory and not request.memory:
        record.stopped = _SPENT
    record.copy = Copy("all" if request.whole else "output", request.source.id, record.generation, has_memory)
    # Those who look at its terminals stay connected, with what they have typed to wake it.
    adds_files = session.record.copy.has == "output" and session.record.copy.state == request.source.id
    await (_erase_files(session) if adds_files else _erase(session))
    volume = VolumeFile(transfers.pool, home := session.folder.parents[1] / record.spec.driver / session.id)

    def move_in() -> None:
        if (files.folder / DRIVER).exists() or files.volume.exists():
            # First, since nothing would ever erase a volume that has no such folder.
            home.parent.mkdir(exist_ok=True)
            (files.folder / DRIVER).mkdir(exist_ok=True)
            (files.folder / DRIVER).rename(home)
            sync_path(home.parent)
            files.move_volume(volume)
        for name in (INPUT, *SNAPSHOT, *(() if adds_files else _OUTPUT)):
            if (files.folder / name).exists():
                (files.folder / name).rename(session.folder / name)
        for folder in (session.folder, session.folder.parent):
            sync_path(folder)

    await asyncio.to_thread(move_in)
    await _store_record(session, record, request)
    if not (has_memory and request.memory):
        session.mark_work_lost(record.stopped.reason or "interrupted")


def _record_in(folder: Path) -> Record:
    try:
        record = Record.load(folder)
    except ValueError:
        raise damaged("its record cannot be read, and may be from a later release") from None
    if not (record.spec and record.phase == "suspended"):
        raise damaged("it is not a session's")
    require_storable(record.spec.driver)
    return record


async def _erase(session: Session) -> None:
    """Copies of /output stay, for the importer."""
    if "commands" in vars(session):
        session.commands.abandon()
    for terminal in session.terminals.all.values() if "terminals" in vars(session) else ():
        for viewer in terminal.viewers:
            viewer.close(replaced=True)
    await session.update(required=True, spec=None, outcome=None, copy=Copy("nothing"))
    session.unload()
    await _erase_files(session, *_OUTPUT)


async def _erase_files(session: Session, *names: str) -> None:
    def erase_folders() -> None:
        session.snapshot.discard()
        for name in (INPUT, seeding.STAGING, *names):
            if (session.folder / name).exists():
                shutil.rmtree(session.folder / name)

    await prewarm.drop(session)
    await asyncio.to_thread(erase_folders)
    session.disk.base_clones.drop(session.id)
    for runtime in session.possible_runtimes:
        if (
            DRIVERS[runtime.name].has_local_volumes
            and (session.folder.parents[1] / runtime.name / session.id).exists()
        ):
            await runtime.destroy(session.id)
