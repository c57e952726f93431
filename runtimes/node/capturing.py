"""Storing a session in the bucket. Its lock is held only while its files are opened and cloned."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import UUID

from msgspec import structs

from runtimes.base.waiting import uninterruptible
from runtimes.bucket import storing
from runtimes.bucket.packs import Check
from runtimes.bucket.sources import Source, walk
from runtimes.node import order_runner, seeding
from runtimes.node.session import Session
from runtimes.node.state_files import DRIVER, VOLUME, require_files, require_storable
from runtimes.node.transfers import Transfers
from runtimes.protocol.bucket import Stored, StoreSession
from runtimes.protocol.errors import NodeError
from runtimes.protocol.records import RECORD, Cause, Copy
from runtimes.storage.checkpoints import COMMANDS, TERMINALS
from runtimes.storage.volumes import VERSION_1, VERSION_2, VolumeFile


async def store_session(transfers: Transfers, session: Session, request: StoreSession) -> Stored:
    record, clones = session.record, session.disk.base_clones
    async with transfers.capturing, transfers.scratch() as scratch:
        with ExitStack() as files:
            capture = _Capture(transfers, session, scratch, files)
            async with session.lock:
                _require_ready(session, request)
                link, copy = session.link, record.copy
            # Before the volume, which then has the files of every command that is recorded as finished.
            await uninterruptible(asyncio.to_thread(capture.link_programs))
            async with session.lock:
                _require_ready(session, request)
                if session.link is not link or record.copy is not copy:
                    raise NodeError("not_storable", "The session changed while it was being stored.")
                stored = await uninterruptible(capture.take())
            earlier_clone = files.enter_context(clones.of(session.id, request.base))

            def upload(check: Check) -> tuple[int, list[UUID]]:
                def check_all() -> None:
                    check()
                    capture.check()

                return storing.store(request.target, capture.sources(earlier_clone), request.base, check_all)

            stored.size_bytes, stored.needs = await transfers.upload(upload)
            async with session.lock:
                capture.check()
                if capture.clone is not None:
                    clones.keep(session.id, request.target.id, capture.clone)
                if not link and record.copy is copy:
                    await session.update(
                        copy=Copy("all", request.target.id, request.generation, stored.memory)
                    )
    return stored


def _require_ready(session: Session, request: StoreSession) -> None:
    record = session.record
    if record.phase == "ended":
        raise NodeError("session_ended", "The session has ended.")
    require_files(session, generation=1)
    if (request.generation, request.operation) != (record.generation, record.operation):
        raise order_runner.stale()
    require_storable(session.spec.driver)
    if record.phase != ("running" if session.link else "suspended") or record.stopped == seeding.UNDER_WAY:
        raise NodeError("not_storable", f"The session is {record.phase}, and its files may be changing.")


def _cause_at(taken_at: float) -> Cause:
    moment = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(taken_at))
    return Cause(
        "recovered", f"It went back to the files that were stored at {moment}, while it was running."
    )


class _Capture:
    """The session at one instant, in files that nothing which it does later can change."""

    def __init__(self, transfers: Transfers, session: Session, scratch: Path, files: ExitStack) -> None:
        self._session, self._scratch, self._files = session, scratch, files
        self._pool = transfers.pool
        self._taken: list[Source] = []
        self._input: os.stat_result | None = None
        self.clone: int | None = None

    async def take(self) -> Stored:
        session, activity = self._session, self._session.activity
        home = session.folder.parents[1] / session.spec.driver / session.id
        volume, record = VolumeFile(self._pool, home), structs.replace(session.record, outcome=None)
        stored = Stored(taken_at=time.time(), size_bytes=0, needs=[], origin=record.origin)
        if activity:
            if not volume.pooled.exists():
                raise NodeError("not_storable", "It has run since release 0.1.0. Suspend it once.")
            record.phase, record.stopped, stored.running = "suspended", _cause_at(stored.taken_at), True
        else:
            stored.memory, stored.root_is_in_memory = session.snapshot.valid, session.root_is_in_memory

        def take_files() -> None:
            record.save(self._scratch, sync=False)
            self._open(RECORD, self._scratch / RECORD)
            self._open_others(home, pooled=volume.pooled.exists(), memory=stored.memory)

        await asyncio.to_thread(take_files)
        if activity:
            async with session.disk.copying(session.id), activity.paused():
                await session.runtime.flush(session.id)
                await self._clone(volume)
        elif volume.pooled.exists():
            await self._clone(volume)
        return stored

    async def _clone(self, volume: VolumeFile) -> None:
        self.clone = (await asyncio.to_thread(self._files.enter_context, volume.clone())).fileno()

    def link_programs(self) -> None:
        """These files are only appended to or replaced, so a link and a size keep each as it is."""
        folder = self._session.folder
        for top in (COMMANDS, TERMINALS):
            for parent, _, names in os.walk(folder / top):
                (target := self._scratch / Path(parent).relative_to(folder)).mkdir()
                for name in names:
                    # A running session drops old output at any time.
                    with suppress(FileNotFoundError):
                        if not name.endswith(".new"):
                            os.link(Path(parent, name), target / name)
        self._taken += (source for path in sorted(self._scratch.iterdir()) for source in walk(path))

    def _open_others(self, home: Path, *, pooled: bool, memory: bool) -> None:
        """Not links: a snapshot with a second name counts as a checkpoint's, and is never packed."""
        session = self._session
        if memory:
            self._open(session.snapshot.manifest.name, session.snapshot.manifest)
            self._open_folder(session.snapshot.folder.name, session.snapshot.folder, ())
        if home.exists():
            self._open_folder(DRIVER, home, (VERSION_1, VERSION_2) if pooled else (), settled=pooled)
        if session.input_folder.exists():
            # Open, so that its inode's number cannot pass to another folder.
            self._input = os.fstat(self._descriptor(session.input_folder))

    def _open_folder(
        self, name: str, folder: Path, without: tuple[str, ...], *, settled: bool = False
    ) -> None:
        self._open(name, folder)
        for path in sorted(folder.iterdir()):
            if path.is_file() and path.suffix != ".new" and path.name not in without:
                self._open(f"{name}/{path.name}", path, settled=settled)

    def _open(self, name: str, path: Path, *, settled: bool = False) -> None:
        descriptor = self._descriptor(path)
        self._taken.append(Source(os.fsencode(name), descriptor, os.fstat(descriptor), settled))

    def _descriptor(self, path: Path) -> int:
        self._files.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        return descriptor

    def sources(self, earlier_clone: int | None) -> Iterator[Source]:
        yield from self._taken
        if self._input:
            # In place, since it may have 100,000 files, and never changes while the node has the session.
            yield from walk(self._session.input_folder, settled=True)
        if self.clone is not None:
            yield Source(VOLUME.encode(), self.clone, os.fstat(self.clone), earlier_clone=earlier_clone)

    def check(self) -> None:
        """Or a state could be made whole with a part of /input."""
        session = self._session
        with suppress(FileNotFoundError):
            if session.exists and (
                not self._input or os.path.samestat(self._input, session.input_folder.stat())
            ):
                return
        raise NodeError("not_on_node", "The session left the node while it was being stored.")
