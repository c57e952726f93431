"""Taking and erasing checkpoints. A session waits only for the pause: checksums and syncs come after it."""

import asyncio
import errno
import logging
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from uuid import UUID

from runtimes.base.errors import HalfOpenSockets, HoldsDeletedFiles, RuntimeFailure
from runtimes.base.waiting import KeyedLock
from runtimes.drivers.contract import Runtime
from runtimes.drivers.link import Link
from runtimes.drivers.streams import guest_text
from runtimes.node import orders, prewarm, seeding, snapshotting
from runtimes.node.disk_guard import HELD
from runtimes.node.saved_programs import SavedPrograms
from runtimes.node.session import Session
from runtimes.node.state_files import require_files
from runtimes.protocol.checkpoints import NotTaken, Taken
from runtimes.protocol.errors import NodeError
from runtimes.protocol.records import Cause
from runtimes.storage.checkpoints import COMMANDS, TERMINALS, StoredCheckpoint, link_missing
from runtimes.storage.snapshots import Damaged

_STOPPED = Cause("checkpointed", "Its sandbox was stopped so that its files could be copied.")
_ROOT_IN_MEMORY = (
    "It began under release 0.1.0, so what it has installed is in its memory. Keep the memory, "
    "or first suspend it with memory: false, which moves those files to its volume."
)

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, node_folder: Path, runtimes: Iterable[Runtime]) -> None:
        self._folder, self._runtimes, self._changing = node_folder, list(runtimes), KeyedLock()

    def whole(self) -> list[UUID]:
        return [UUID(each.id) for each in StoredCheckpoint.all(self._folder) if each.is_whole]

    async def has(self, key: UUID) -> bool:
        async with self._changing(key.hex):
            return StoredCheckpoint(self._folder, key.hex).is_whole

    async def erase_drafts(self) -> None:
        """Those that a killed node was taking or erasing."""
        for each in StoredCheckpoint.all(self._folder):
            if not each.is_whole:
                await self._abandon(each)

    async def take(self, session: Session, key: UUID, *, memory: bool) -> Taken | NotTaken:
        stored = StoredCheckpoint(self._folder, key.hex)
        async with self._changing(key.hex):
            try:
                if stored.is_whole:
                    return stored.read()
                await self._erase(stored)
                await asyncio.to_thread(stored.begin)
                return await _Taking(session, stored).run(memory)
            except (RuntimeFailure, Damaged, OSError) as error:
                if getattr(error, "errno", None) == errno.ENOSPC:
                    raise NodeError(
                        "host_disk_full", "The host's disk has no room for a checkpoint."
                    ) from None
                return NotTaken(guest_text(error))
            finally:
                if not stored.is_whole:
                    await self._abandon(stored)

    async def ensure(self, key: UUID, fill: Callable[[StoredCheckpoint], Awaitable[None]]) -> None:
        """Unless it is whole, `fill` is given its empty folder, and writes its manifest last."""
        stored = StoredCheckpoint(self._folder, key.hex)
        async with self._changing(key.hex):
            try:
                if not stored.is_whole:
                    await self._erase(stored)
                    await asyncio.to_thread(stored.begin)
                    await fill(stored)
            finally:
                if not stored.is_whole:
                    await self._abandon(stored)

    async def erase(self, key: UUID) -> None:
        async with self._changing(key.hex):
            await self._erase(StoredCheckpoint(self._folder, key.hex))

    async def _erase(self, stored: StoredCheckpoint) -> None:
        if stored.folder.exists():
            await asyncio.to_thread(stored.invalidate)
            for runtime in self._runtimes:
                await runtime.erase_checkpoint(stored.id)
            await asyncio.to_thread(stored.erase)

    async def _abandon(self, stored: StoredCheckpoint) -> None:
        try:
            await self._erase(stored)
        except (RuntimeFailure, OSError) as error:
            log.warning("The draft of checkpoint %s is left for later: %s", stored.id, error)


class _Taking:
    _programs: SavedPrograms

    def __init__(self, session: Session, stored: StoredCheckpoint) -> None:
        self._session, self._stored, self._paused_seconds = session, stored, 0.0

    async def run(self, memory: bool) -> Taken | NotTaken:
        session, stored, record = self._session, self._stored, self._session.record
        require_files(session)
        # Before the lock, since it may take seconds. It never changes while the session exists.
        await asyncio.to_thread(link_missing, session.input_folder, stored.input_folder)
        async with session.lock:
            require_files(session)
            if not session.exists:
                raise NodeError("not_running", "The node has nothing of this session.")
            if record.stopped == seeding.UNDER_WAY:
                return NotTaken(seeding.UNDER_WAY.detail)
            if session.link and not session.driver.can_freeze:
                await orders.suspend_without_memory(session, _STOPPED)
            if record.phase != ("running" if session.link else "suspended"):
                return NotTaken(f"The session is {record.phase}, so its files may still be changing.")
            has_memory = session.link is not None or (session.snapshot.valid and not record.restart_due)
            memory = memory and has_memory and session.spec.keeps_memory and session.driver.copies_memory
            if session.root_is_in_memory and not memory:
                return NotTaken(_ROOT_IN_MEMORY)
            if session.disk.holds(session.id):
                raise NodeError("host_disk_full", HELD)
            async with session.disk.copying(session.id):
                if not session.link:
                    await self._copy_asleep(memory)
                elif failure := await self._copy_running(session.link, memory):
                    return NotTaken(str(failure), failure.holders)
            runtime = session.runtime
            taken = Taken(
                session=UUID(session.id),
                generation=record.generation,
                memory=memory,
                size_bytes=0,
                paused_ms=round(self._paused_seconds * 1000),
                spec=session.spec,
                origin=record.origin,
                commands=self._programs.commands,
                terminals=self._programs.terminals,
                notices=list(record.notices) if memory else [],
            )
        await runtime.seal_checkpoint(stored.id)
        await asyncio.to_thread(self._commit, taken)
        return taken

    def _commit(self, taken: Taken) -> None:
        stored = self._stored
        self._programs.write()
        if taken.memory and not stored.snapshot.valid:
            stored.snapshot.commit(taken.origin)
        taken.size_bytes = stored.memory_bytes() + stored.program_bytes()
        stored.commit(taken)

    async def _copy(self, memory: bool) -> None:
        self._programs = SavedPrograms(self._session, self._stored.folder, memory=memory)
        await self._session.runtime.copy_volume(self._session.id, self._stored.id)

    async def _copy_asleep(self, memory: bool) -> None:
        # An empty sandbox has the volume mounted.
        await prewarm.drop(self._session)
        if memory:
            await asyncio.to_thread(self._stored.snapshot.link_from, self._session.snapshot)
        await self._copy(memory)

    async def _copy_running(self, link: Link, memory: bool) -> snapshotting.Failure | None:
        session, activity = self._session, self._session.activity
        assert activity
        await activity.stop()
        try:
            if memory:
                return await snapshotting.clearing_blockers(session, link, partial(self._try_memory, link))
            async with self._paused_until(session.runtime.thaw):
                await session.runtime.flush(session.id)
                await self._copy(memory=False)
            return None
        finally:
            activity.start()

    async def _try_memory(self, link: Link) -> Exception | None:
        """Transfers and connections go on in the session. In a copy, the agent closes them."""
        session, snapshot, runtime = self._session, self._stored.snapshot, self._session.runtime
        await asyncio.to_thread(snapshot.begin)
        await runtime.thaw(session.id)
        async with session.disk.saving(session.id, (await runtime.inspect(session.id)).memory_bytes):
            # Or a copy could lack a command, or the end of its input, that its record says was sent.
            await snapshotting.sync_with_agent(session, link)
            try:
                async with self._paused_until(runtime.proceed):
                    await runtime.snapshot(session.id, snapshot.folder)
                    await self._copy(memory=True)
                await runtime.check_snapshot(session.id, snapshot.folder)
            except (HalfOpenSockets, HoldsDeletedFiles) as error:
                for name in (COMMANDS, TERMINALS):
                    await asyncio.to_thread(shutil.rmtree, self._stored.folder / name, ignore_errors=True)
                return error
        return None

    @asynccontextmanager
    async def _paused_until(self, go_on: Callable[[str], Awaitable[None]]) -> AsyncIterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            await go_on(self._session.id)
            self._paused_seconds += time.monotonic() - began
