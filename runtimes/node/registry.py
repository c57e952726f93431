"""The node's sessions. One that sleeps and is not being looked at takes no memory."""

import asyncio
import logging
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runtimes.base.durable import read_json, write_json
from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import Layout
from runtimes.base.node_settings import NodeSettings
from runtimes.base.waiting import first_of, in_background
from runtimes.drivers.contract import Runtime
from runtimes.images.image_store import ImageStore
from runtimes.node import orders, prewarm, watchdog
from runtimes.node.checkpoints import Checkpoints
from runtimes.node.deadlines import with_deadlines
from runtimes.node.disk_guard import DiskGuard
from runtimes.node.journal import Journal
from runtimes.node.leases import Leases
from runtimes.node.services import Services
from runtimes.node.session import Session
from runtimes.node.transfers import Transfers
from runtimes.node.trust import Trust
from runtimes.protocol.leaving import DrainProgress
from runtimes.protocol.records import LIVE_PHASES, Record

ENDED_KEPT_SECONDS = 24 * 3600
LAUNCHES_PER_CORE = 2
DISK_ID_FILE = "disk-id.json"

log = logging.getLogger(__name__)


def _phase_in(folder: Path) -> str | None:
    try:
        record = Record.load(folder)
    except ValueError:
        log.error("The record of session %s cannot be read", folder.name)
        return None
    return record.phase if record.operation else None


def _is_long_gone(folder: Path) -> bool:
    with suppress(FileNotFoundError, ValueError):
        if time.time() - folder.stat().st_mtime > ENDED_KEPT_SECONDS:
            record = Record.load(folder)
            return record.phase == "ended" or record.copy.has == "nothing"
    return False


def _disk_id(path: Path) -> str:
    if not path.exists():
        write_json(path, uuid.uuid4().hex)
    try:
        return uuid.UUID(read_json(path)).hex
    except (ValueError, AttributeError):
        # With a new one, the node would be taken for one that has lost its sessions.
        raise SystemExit(
            f"{path} is damaged. Put the node's `disk_id` from GET /nodes in it, in quotes."
        ) from None


class Node:
    def __init__(self, layout: Layout, runtimes: list[Runtime], settings: NodeSettings) -> None:
        self.runtimes, self.leases = {each.name: with_deadlines(each) for each in runtimes}, Leases()
        self.layout, self.images = layout, ImageStore(layout.images)
        self.name, self.disk_id = settings.name, _disk_id(layout.node / DISK_ID_FILE)
        self.watchdog, self.stopping = watchdog.Watchdog(layout), asyncio.Event()
        self._began_without_lease = False
        self.journal = Journal(layout.node)
        self.trust = Trust(layout.node)
        self.disk = DiskGuard(layout)
        launches = asyncio.Semaphore(LAUNCHES_PER_CORE * (os.cpu_count() or 1))
        self._services = Services(
            self.runtimes,
            self.journal,
            settings,
            self.leases,
            self.trust,
            self.disk,
            self.images,
            launches,
        )
        self.checkpoints = Checkpoints(layout.node, self.runtimes.values())
        self.transfers = Transfers(layout)
        self.leaving = False
        self.drain_progress: DrainProgress | None = None
        self.loaded: dict[str, Session] = {}
        self._users: Counter[str] = Counter()
        self.folder = layout.node / "sessions"
        self.folder.mkdir(exist_ok=True)

    @contextmanager
    def session(self, session_id: str) -> Iterator[Session]:
        # It becomes a path that root writes to.
        name = uuid.UUID(session_id).hex
        if name not in self.loaded:
            self.loaded[name] = Session(self.folder / name, self._services)
        session = self.loaded[name]
        self._users[name] += 1
        try:
            yield session
        finally:
            self._users[name] -= 1
            if (
                not self._users[name]
                and session.record.phase not in LIVE_PHASES
                and not session.prewarmed
                and not session.lock.locked()
            ):
                del self._users[name]
                self.loaded.pop(name).unload()

    def calls_on(self, session: Session) -> int:
        return self._users[session.id]

    async def recover(self) -> None:
        for runtime in self.runtimes.values():
            await runtime.recover()
            for name in await runtime.sessions():
                # With no record it can never be adopted, and nothing else would ever stop it.
                phase, mark = _phase_in(self.folder / name), self.folder / name / prewarm.MARKER
                # A spare that is still marked may not have its session's limits yet.
                if phase is None or ((phase == "starting" or phase not in LIVE_PHASES) and mark.exists()):
                    with suppress(RuntimeFailure):
                        await runtime.stop(name)
                        mark.unlink(missing_ok=True)
        await self.checkpoints.erase_drafts()
        await asyncio.to_thread(self.transfers.erase_scratch)
        self._began_without_lease = watchdog.lease_has_ended(self.layout)
        for folder in self.folder.iterdir():
            if _phase_in(folder) in LIVE_PHASES:
                with self.session(folder.name) as session:
                    # Taken before any call is served, so that none sees a session half adopted.
                    await session.lock.acquire()
                    if session.exists:
                        self.disk.adopt(session)
                    in_background(self._adopt(session))

    async def guard_disk(self) -> None:
        await self.disk.watch()

    async def forget_ended(self) -> None:
        """And those that were evicted."""
        for folder in await asyncio.to_thread(lambda: list(filter(_is_long_gone, self.folder.iterdir()))):
            with self.session(folder.name) as session:
                # An evicted one may be on its way back.
                async with session.lock:
                    if _is_long_gone(folder):
                        await asyncio.to_thread(shutil.rmtree, folder)

    async def _adopt(self, session: Session) -> None:
        with self.session(session.id):
            try:
                await orders.adopt(session, self._wait_for_lease)
            finally:
                session.lock.release()

    async def _wait_for_lease(self, session: Session) -> None:
        """Once the node's lease has ended, its sessions may have been started elsewhere."""
        if not (self._began_without_lease and session.driver.can_freeze):
            return
        with suppress(RuntimeFailure):
            await session.runtime.freeze(session.id)
        if not await first_of(self.leases.names(session.id, session.record.generation), self._end_adoption()):
            raise RuntimeFailure("The node's lease ended, and the session was not given back to it.")

    async def _end_adoption(self) -> bool:
        await self.stopping.wait()
        raise asyncio.CancelledError

    async def shut_down(self) -> None:
        """Leave the sandboxes running for the next node, while its lease lasts if it has one."""
        self.stopping.set()
        for session in list(self.loaded.values()):
            async with session.lock:
                if session.link:
                    await session.disconnect()
                    if not watchdog.lease_has_ended(self.layout):
                        await session.runtime.thaw(session.id)
                if session.prewarmed:
                    await prewarm.discard(session)
                session.unload()
        if not any(session.record.phase in LIVE_PHASES for session in self.loaded.values()):
            self.watchdog.dismiss()
        await self.disk.release_pool()
