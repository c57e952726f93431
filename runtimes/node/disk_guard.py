"""Keeps each running volume's allowance ahead of its writer, and the pool ahead of the allowances."""

import asyncio
import errno
import logging
import shutil
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from runtimes.base import disk_space
from runtimes.base.errors import RuntimeFailure
from runtimes.base.extents import shared_bytes
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.base.tools import SetupError
from runtimes.base.waiting import first_of, in_background, uninterruptible
from runtimes.node.base_clones import BaseClones
from runtimes.protocol.node import DiskState, StorageQuota
from runtimes.protocol.specs import Spec, host_memory_mb
from runtimes.storage import allowances
from runtimes.storage.allowances import POOL_SLACK_BYTES, Demand, Plan, TenantUse
from runtimes.storage.ballast import Ballast
from runtimes.storage.ledger import Ledger
from runtimes.storage.limiters import Limiter, limiter_for
from runtimes.storage.pool import STEP_BYTES, Pool
from runtimes.storage.volumes import Volume

CHECK_SECONDS, FROZEN_CHECK_SECONDS = 0.1, 1
SHARING_CHECK_SECONDS, REALLOCATE_SECONDS, AFTER_FAILURE_SECONDS = 2, 60, 2
# Or every wake and suspension would resize the pool.
SHRINK_AFTER_SECONDS = 30
# Enough for a sandbox to boot.
START_BYTES = 16 * MIB
# Enough to delete files, which also overwrites blocks.
OVERWRITE_GRACE_BYTES = 64 * MIB
HELD = (
    "The session is frozen, because its tenant's quota or the host's disk has no room for its writes. "
    "Delete sessions, checkpoints or uploads, or ask the operator."
)

log = logging.getLogger(__name__)


class Sandbox(Protocol):
    id: str

    @property
    def spec(self) -> Spec: ...

    @property
    def is_frozen(self) -> bool: ...

    def enforce_lease(self) -> None: ...


@dataclass
class _Entry:
    sandbox: Sandbox
    limiter: Limiter
    # Whether its guest may be running.
    admitted: bool
    # While it starts or is saved, it may grow to this size whatever its tenant stores.
    granted_size: int = 0
    shared: int = 0
    # The least that it has had to itself since its tenant passed its quota.
    own_at_quota: int | None = None
    held: bool = False
    stopping: bool = False
    change: asyncio.Task[None] | None = None
    # The larger of its allowances before and after that change.
    promised: int = 0

    @property
    def snapshot_bytes(self) -> int:
        spec = self.sandbox.spec
        return host_memory_mb(spec.limits.memory_mb, spec.overhead_mb) * MIB

    @property
    def is_settled(self) -> bool:
        return not self.stopping and (self.change is None or self.change.done())

    def overwrites_past_quota(self, tenant: TenantUse) -> bool:
        """Overwriting a shared block takes a new one, and needs no allowance."""
        if tenant.stored <= tenant.quota or not self.shared:
            self.own_at_quota = None
            return False
        own = self.limiter.size - self.shared
        self.own_at_quota = own if self.own_at_quota is None else min(own, self.own_at_quota)
        return own - self.own_at_quota > OVERWRITE_GRACE_BYTES


class DiskGuard:
    def __init__(self, layout: Layout) -> None:
        self._folder, self._pool, self.ballast = layout.node, Pool(layout.node), Ballast(layout)
        self._entries: dict[str, _Entry] = {}
        self._ledger = Ledger()
        self._resizing = asyncio.Lock()
        # On their way to the host's disk, and on their way out of the pool.
        self._incoming_bytes = self._leaving_bytes = 0
        # Files in the pool that are being fetched, with the size that each may reach.
        self._arriving: dict[Path, int] = {}
        self.base_clones = BaseClones()
        self._needed_at = 0.0
        self._refused: frozenset[str] = frozenset()

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free + self._pool_free_bytes()

    def writable_bytes(self) -> int:
        """What can be written outside the pool without taking any volume's allowance."""
        return max(0, self._host_free_bytes())

    def state(self) -> DiskState:
        return DiskState(
            full=shutil.disk_usage(self._folder).free < disk_space.DATABASE_RESERVE_BYTES,
            refused_tenants=len(self._refused),
        )

    def holds(self, session: str) -> bool:
        return session in self._entries and self._entries[session].held

    def set_quota(self, quota: StorageQuota) -> None:
        self._ledger.set_quota(quota)

    def note_input(self, session: str, size_bytes: int) -> None:
        self._ledger.note_input(session, size_bytes)

    def adopt(self, sandbox: Sandbox) -> None:
        """It keeps its allowance, and gets no more until its tenant's quota is known."""
        with suppress(OSError):
            if entry := self._track(sandbox, self._limiter_of(sandbox), admitted=True):
                limiter = entry.limiter
                self._ledger.open(sandbox.id, limiter.size, room=max(limiter.allowance, START_BYTES))

    @asynccontextmanager
    async def starting(
        self, sandbox: Sandbox, quota: StorageQuota | None, restored_bytes: int = 0
    ) -> AsyncIterator[None]:
        """Gives a created sandbox its allowance. A restore writes back up to `restored_bytes`."""
        found = await uninterruptible(asyncio.to_thread(self._limiter_of, sandbox))
        shared = await asyncio.to_thread(shared_bytes, found.file) if found else 0
        if entry := self._track(sandbox, found, admitted=False):
            limiter, entry.shared = entry.limiter, shared
            entry.granted_size = limiter.size + START_BYTES + restored_bytes * limiter.is_mounted
            self._ledger.open(sandbox.id, limiter.size, quota=quota, shared=shared)
            await uninterruptible(self._admit(entry))
        try:
            yield
        finally:
            if entry:
                entry.granted_size = 0

    @asynccontextmanager
    async def stopping(self, session: str) -> AsyncIterator[None]:
        """Its cached writes keep their room in the pool until the volume is unmounted."""
        if entry := self._entries.get(session):
            # A balloon that is being resized would keep its volume from being unmounted.
            entry.stopping = entry.limiter.is_mounted
            if entry.change:
                await asyncio.wait([entry.change])
        yield
        if self._entries.pop(session, None):
            self._ledger.close(session)

    @asynccontextmanager
    async def saving(self, session: str, memory_bytes: int) -> AsyncIterator[None]:
        """Makes room for a snapshot, which holds /tmp as well as the memory."""
        entry, tmp_bytes = self._entries.get(session), 0
        if entry:
            tmp_bytes = await asyncio.to_thread(entry.limiter.tmp_bytes)
            # A virtual machine first writes out its cache, and would be lost if it were held halfway.
            entry.granted_size = 0 if entry.limiter.is_mounted else entry.limiter.size + entry.snapshot_bytes
        try:
            async with self.writing(memory_bytes + tmp_bytes):
                yield
        finally:
            if entry:
                entry.granted_size = 0

    @asynccontextmanager
    async def copying(self, session: str) -> AsyncIterator[None]:
        """For a checkpoint of its volume. Raises OSError if the disk is full."""
        async with self.writing(0):
            if entry := self._entries.get(session):
                # While it still runs, so that little is left to write during its pause.
                await asyncio.to_thread(entry.limiter.write_back)
            yield
        if entry:
            entry.shared = await asyncio.to_thread(shared_bytes, entry.limiter.file)

    @asynccontextmanager
    async def writing(self, size_bytes: int) -> AsyncIterator[None]:
        """For a large write outside the pool. Raises OSError if it would not fit beside those under way."""
        self._incoming_bytes += size_bytes
        try:
            if self._host_free_bytes() < 0 and self._pool.is_attached:
                await self._rebalance()
            disk_space.require_room(self._folder, self._incoming_bytes)
            yield
        finally:
            self._incoming_bytes -= size_bytes

    @asynccontextmanager
    async def filling(self, file: Path, size_bytes: int) -> AsyncIterator[None]:
        """For a new file in the pool. Raises OSError if it would take what running volumes are promised."""
        if size_bytes and size_bytes > self._plan().spare:
            async with self._resizing:
                lacking = max(0, -((self._plan().spare - size_bytes) // STEP_BYTES)) * STEP_BYTES
                if lacking > self.writable_bytes():
                    self.base_clones.drop_all()
                    raise OSError(errno.ENOSPC, "The host's disk is full")
                await uninterruptible(asyncio.to_thread(self._pool.resize, lacking))
        self._arriving[file] = size_bytes
        try:
            yield
        finally:
            del self._arriving[file]

    async def watch(self) -> None:
        await first_of(self._watch_volumes(), self._watch_sharing())

    async def release_pool(self) -> None:
        """For a node that exits. With no volume in use, the pool gives back its free space."""
        self.base_clones.drop_all()
        async with self._resizing:
            with suppress(OSError, SetupError):
                if self._pool.is_attached and not self._entries:
                    await asyncio.to_thread(self._pool.balance, 0)
                    await asyncio.to_thread(self._pool.detach, 0)

    def _limiter_of(self, sandbox: Sandbox) -> Limiter | None:
        return limiter_for(Volume(self._pool, self._folder / sandbox.spec.driver / sandbox.id))

    def _track(self, sandbox: Sandbox, limiter: Limiter | None, *, admitted: bool) -> _Entry | None:
        if limiter is None:
            return None
        limiter.measure()
        entry = self._entries[sandbox.id] = _Entry(sandbox, limiter, admitted)
        return entry

    async def _admit(self, entry: _Entry) -> None:
        if not self._try_to_admit(entry):
            await self._rebalance()
            if not self._try_to_admit(entry):
                raise RuntimeFailure("The host's disk is full. Ask the operator.")
        if entry.change:
            await entry.change

    def _try_to_admit(self, entry: _Entry) -> bool:
        plan, least = self._plan(), self._demand(entry).least
        allowance = plan.allowances[list(self._entries).index(entry.sandbox.id)]
        if plan.spare >= 0 and allowance >= least:
            entry.admitted = True
            self._change(entry, allowance, promised=allowance)
        return entry.admitted

    async def _watch_volumes(self) -> None:
        all_checked_at = 0.0
        while True:
            if check_all := time.monotonic() - all_checked_at >= FROZEN_CHECK_SECONDS:
                all_checked_at = time.monotonic()
                in_background(asyncio.to_thread(self.ballast.refill))
            if check_all or not all(each.sandbox.is_frozen for each in self._entries.values()):
                plan = self._apply(frozen_too=check_all)
                if not self._resizing.locked() and self._pool_change(plan):
                    in_background(self._resize(pause_after_failure=True))
            await asyncio.sleep(CHECK_SECONDS)

    async def _watch_sharing(self) -> None:
        reallocate_at = 0.0
        while True:
            for entry in list(self._entries.values()):
                if not entry.sandbox.is_frozen:
                    with suppress(OSError):
                        entry.shared = await asyncio.to_thread(shared_bytes, entry.limiter.file)
            if self._pool.is_attached and time.monotonic() >= reallocate_at:
                reallocate_at = time.monotonic() + REALLOCATE_SECONDS
                await self._call_pool(self._pool.reallocate)
            await asyncio.sleep(SHARING_CHECK_SECONDS)

    def _pool_free_bytes(self) -> int:
        awaited = sum(max(0, size - allocated_bytes(file)) for file, size in self._arriving.items())
        with suppress(OSError):
            return self._pool.free_bytes() - awaited if self._pool.is_attached else 0
        return 0

    def _host_free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free - disk_space.HOST_RESERVE_BYTES - self._incoming_bytes

    def _demand(self, entry: _Entry) -> Demand:
        limiter = entry.limiter
        return Demand(
            self._ledger.tenant_of(entry.sandbox.id),
            allowance=(limiter.allowance if entry.is_settled else entry.promised) * entry.admitted,
            most=limiter.most,
            least=min(limiter.most, max(0, entry.granted_size - limiter.size)),
            owed=limiter.owed,
            shared=entry.shared,
            snapshot=entry.snapshot_bytes,
        )

    def _plan(self, *, frozen_too: bool = False) -> Plan:
        for name, entry in self._entries.items():
            if entry.is_settled and (frozen_too or not entry.sandbox.is_frozen):
                # One that has failed keeps its last figures until it is stopped.
                with suppress(OSError):
                    entry.limiter.measure()
                entry.promised = entry.limiter.allowance
                self._ledger.note_size(name, entry.limiter.size)
        return allowances.plan(
            [self._demand(entry) for entry in self._entries.values()],
            self._ledger.tenants(),
            pool_free=self._pool_free_bytes() - self._leaving_bytes,
            host_free=self._host_free_bytes() + self._leaving_bytes,
        )

    def _apply(self, *, frozen_too: bool) -> Plan:
        plan = self._plan(frozen_too=frozen_too)
        if plan.refused - self._refused:
            log.warning("The disk is nearly full, so the tenants that store the most cannot write")
        self._refused = plan.refused
        waiting = sum(each.limiter.owed for each in self._entries.values() if not each.admitted)
        overdrawn = plan.spare + waiting < -POOL_SLACK_BYTES // 2
        if overdrawn or plan.refused or self._host_free_bytes() < 0:
            self.base_clones.drop_all()
        tenants = self._ledger.tenants()
        for entry, allowance in zip(self._entries.values(), plan.allowances, strict=True):
            if entry.admitted and entry.is_settled:
                limiter = entry.limiter
                # No allowance can stop these three from writing.
                held = (overdrawn and entry.shared > 0) or (allowance == 0 and not limiter.refuses_writes)
                held |= entry.overwrites_past_quota(tenants[self._ledger.tenant_of(entry.sandbox.id)])
                limiter.hold(held)
                if held != entry.held:
                    entry.held = held
                    entry.sandbox.enforce_lease()
                self._change(entry, allowance, promised=max(allowance, limiter.allowance))
        return plan

    def _change(self, entry: _Entry, allowance: int, *, promised: int) -> None:
        async def change(by_bytes: int) -> None:
            # Its writer may have taken the space first. The next check sees what there is.
            with suppress(OSError):
                await asyncio.to_thread(entry.limiter.change, by_bytes)
            with suppress(OSError):
                entry.limiter.measure()

        if allowance != entry.limiter.allowance:
            entry.promised = promised
            entry.change = in_background(change(allowance - entry.limiter.allowance))

    def _pool_change(self, plan: Plan) -> int:
        """What the pool should take from the host now or, if negative, give back."""
        if not self._pool.is_attached:
            return 0
        free, now = self._pool_free_bytes(), time.monotonic()
        shortfall = plan.headroom - free
        if shortfall > -2 * STEP_BYTES:
            self._needed_at = now
            # Growing waits for a flush, so it is done in few, large steps.
            if shortfall <= max(0, plan.spare // 4):
                return 0
            return (
                max(0, min(-(-shortfall // STEP_BYTES), self._host_free_bytes() // STEP_BYTES)) * STEP_BYTES
            )
        keep = plan.headroom if now - self._needed_at > SHRINK_AFTER_SECONDS else plan.max_headroom
        return -(max(0, free - keep) // STEP_BYTES * STEP_BYTES)

    async def _rebalance(self) -> None:
        """Take back the allowances that no longer fit, and then resize the pool."""
        self._apply(frozen_too=True)
        if changes := [each.change for each in self._entries.values() if each.change]:
            await asyncio.wait(changes)
        await self._resize(pause_after_failure=False)

    async def _resize(self, *, pause_after_failure: bool) -> None:
        async with self._resizing:
            by_bytes = self._pool_change(self._plan(frozen_too=True))
            self._leaving_bytes = max(0, -by_bytes)
            try:
                resized = await self._call_pool(lambda: self._pool.resize(by_bytes))
            finally:
                self._leaving_bytes = 0
            if pause_after_failure and not resized:
                await asyncio.sleep(AFTER_FAILURE_SECONDS)

    async def _call_pool(self, call: Callable[[], None]) -> bool:
        try:
            await uninterruptible(asyncio.to_thread(call))
        except (OSError, SetupError) as error:
            log.warning("The pool of volumes could not be resized: %s", error)
            return False
        return True
