"""One session on the node: its record, its link to the guest, its commands and its terminals."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypedDict, Unpack
from uuid import UUID

from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.base.waiting import uninterruptible
from runtimes.drivers import DRIVERS, Driver
from runtimes.drivers.contract import Runtime
from runtimes.drivers.link import Link
from runtimes.drivers.streams import GuestMessage, Stream, guest_text
from runtimes.node.activity import Activity
from runtimes.node.commands import Command, Commands
from runtimes.node.disk_guard import HELD
from runtimes.node.egress import Egress
from runtimes.node.leases import clock
from runtimes.node.order_runner import OrderRunner
from runtimes.node.remote_activity import RemoteActivity
from runtimes.node.services import Services
from runtimes.node.terminals import Terminals
from runtimes.protocol.errors import NodeError
from runtimes.protocol.events import AgentError, Event, ProcessKilled
from runtimes.protocol.leases import Lease
from runtimes.protocol.lifecycle import Resized
from runtimes.protocol.node import StorageQuota
from runtimes.protocol.records import Cause, Copy, Launched, Meter, Notice, Outcome, Phase, Record
from runtimes.protocol.specs import Origin, Spec, has_lasting_root
from runtimes.storage.snapshots import Snapshot

# A guest could otherwise fill the audit trail.
GUEST_REPORTS_PER_MINUTE = 10
MAX_LAUNCH_SLOT_SECONDS = 2

log = logging.getLogger(__name__)


@dataclass
class Prewarmed:
    """See runtimes.node.prewarm."""

    spec: Spec
    runtime: Runtime
    # Set once it is ready.
    origin: Origin | None = None
    booted: bool = False


class RecordChanges(TypedDict, total=False):
    phase: Phase
    outcome: Outcome | None
    copy: Copy
    spec: Spec | None
    origin: Origin
    launched: Launched
    stopped: Cause
    boot_id: str
    hold_until: float
    seeded: UUID | None


class AgentFailed(RuntimeFailure):
    """The agent did not complete the handshake."""


class Session:
    def __init__(self, folder: Path, services: Services) -> None:
        self.id, self.folder = folder.name, folder
        self._services, self.settings, self.images = services, services.settings, services.images
        self.disk = services.disk
        self.record = Record.load(folder)
        self.snapshot = Snapshot(folder)
        self.input_folder = folder / "input"
        # Held by whatever starts or stops the sandbox.
        self.lock = asyncio.Lock()
        self.orders = OrderRunner()
        self.link: Link | None = None
        self.activity: Activity | None = None
        self.prewarmed: Prewarmed | None = None
        self.transfers = 0
        self.resized: Resized | None = None
        # The latest that the node has been given.
        self.storage_quota: StorageQuota | None = None
        self.egress = Egress(self, services.trust.authority)
        self._parked_without_lease = False
        self._lease_timer: asyncio.TimerHandle | None = None
        self._guest_reports: deque[float] = deque(maxlen=GUEST_REPORTS_PER_MINUTE)

    @property
    def spec(self) -> Spec:
        assert self.record.spec, "Only a session that exists has a spec."
        return self.record.spec

    @property
    def runtime(self) -> Runtime:
        return self.runtime_named(self.spec.driver)

    @property
    def driver(self) -> Driver:
        return DRIVERS[self.spec.driver]

    @asynccontextmanager
    async def launch_slot(self) -> AsyncIterator[None]:
        """More at once would finish no sooner, and would take the CPU from sessions that are awake."""
        if self.prewarmed or not self.driver.uses_host_capacity:
            yield
            return
        await self._services.launches.acquire()
        # Or a few agents that never answer would keep every tenant from starting.
        slot = asyncio.create_task(asyncio.sleep(MAX_LAUNCH_SLOT_SECONDS))
        slot.add_done_callback(lambda _: self._services.launches.release())
        try:
            yield
        finally:
            slot.cancel()

    def require_image(self, spec: Spec) -> None:
        if spec.image_digest and self.images.by_digest(spec.image_digest) is None:
            raise RuntimeFailure(
                f"Its image {spec.image_digest} is not on this node. The operator can put it back, "
                f"or revoke it, which moves the session to the present {spec.image}."
            )

    def runtime_named(self, driver: str) -> Runtime:
        if (found := self._services.runtimes.get(driver)) is None:
            advice = f"Start Stockade with `--runtime {driver}`."
            raise RuntimeFailure(f"The node does not run this session's driver. {advice}")
        return found

    @property
    def possible_runtimes(self) -> list[Runtime]:
        """One with no record may have left a sandbox or a volume with any driver."""
        has_files = self.exists and self.record.copy.has == "all"
        return [self.runtime] if has_files else list(self._services.runtimes.values())

    @property
    def exists(self) -> bool:
        return self.record.spec is not None

    @property
    def root_is_in_memory(self) -> bool:
        """Its sandbox began on a version 1 volume, so what it has installed would go with its memory."""
        has_memory = self.link is not None or self.snapshot.valid
        writable = self.exists and self.driver.writable_root
        return has_memory and writable and not has_lasting_root(self.record.origin)

    @property
    def awake(self) -> bool:
        linked = self.link is not None and not self.link.closed
        return self.record.phase == "running" and linked and self.lease is not None

    @property
    def is_frozen(self) -> bool:
        return self.activity is not None and self.activity.frozen

    @property
    def meter(self) -> Meter:
        if not self.activity:
            return self.record.meter
        # For a sandbox on another machine there is only its agent's word.
        measured = self.activity.cpu_seconds if self.driver.can_freeze else 0.0
        return self.record.meter.updated(measured, time.time())

    async def read_final_cpu(self) -> None:
        """Before its cgroup goes. The last tick has missed the end of its work, and its snapshot."""
        if self.exists and self.driver.can_freeze and self.record.phase != "suspended":
            with suppress(RuntimeFailure, OSError):
                seen, meter = await self.runtime.inspect(self.id), self.record.meter
                self.record.meter = meter.updated(seen.cpu_seconds, meter.alive_at)

    @property
    def lease(self) -> Lease | None:
        lease = self._services.leases.of(self.id, self.record.generation)
        return lease if lease and set(lease.revoked_digests).isdisjoint(self.record.origin.values()) else None

    def environment(self, own: dict[str, str]) -> dict[str, str]:
        """For a new program that asks for `own`."""
        identity = {"STOCKADE_SESSION_ID": str(UUID(self.id))}
        return identity | (self.lease.env if self.lease else {}) | self.spec.env | own

    def enforce_lease(self) -> None:
        """Without a lease, its connections close and it is frozen. So it is while the disk guard holds it."""
        lease = self.lease
        if self._lease_timer:
            self._lease_timer.cancel()
        if lease and self.link:
            seconds = max(0.01, lease.expires_at - clock())
            self._lease_timer = asyncio.get_running_loop().call_later(seconds, self.enforce_lease)
            self.link.set_git_config(lease.git_config)
        self.egress.enforce_lease()
        # Or the time that it is frozen for would count as idleness, and against its commands' timeouts.
        unleased = lease is None and self.activity is not None and self.driver.can_freeze
        if unleased != self._parked_without_lease:
            self._parked_without_lease = unleased
            (self.park if unleased else self.unpark)()
        if self.activity:
            self.activity.block(lease is None or self.disk.holds(self.id))
        self._notify_viewers()

    @cached_property
    def commands(self) -> Commands:
        return Commands(
            self.folder / "commands",
            budget_bytes=self._budget_bytes,
            confirm_seconds=self.settings.agent_seconds / 2,
            on_finished=self._on_command_finished,
        )

    @cached_property
    def terminals(self) -> Terminals:
        return Terminals(self, self.folder / "terminals", budget_bytes=self._budget_bytes)

    @property
    def _budget_bytes(self) -> int:
        return self.spec.limits.output_mb * MIB // 2

    async def update(self, *, required: bool = False, **changes: Unpack[RecordChanges]) -> None:
        """Change the record. A full disk fails the change only if `required`: it must not block a stop."""
        before = {name: getattr(self.record, name) for name in changes}
        for name, value in changes.items():
            setattr(self.record, name, value)
        try:
            await uninterruptible(asyncio.to_thread(self.record.save, self.folder))
        except OSError as error:
            if required:
                for name, value in before.items():
                    setattr(self.record, name, value)
                raise
            log.warning("Cannot store the record of session %s: %s", self.id, error)
        for name in vars(self).keys() & {"commands", "terminals"} if changes.get("spec") else ():
            getattr(self, name).budget_bytes = self._budget_bytes
        self._notify_viewers()

    def add_notice(self, kind: str, detail: str) -> None:
        """For the next command's reply. It replaces one of its kind, and is stored with the next update."""
        others = [notice for notice in self.record.notices if notice["kind"] != kind]
        self.record.notices = [*others, Notice(kind=kind, detail=detail)]

    def _notify_viewers(self) -> None:
        if "terminals" in vars(self):
            for terminal in self.terminals.all.values():
                for viewer in terminal.viewers:
                    viewer.on_session_changed()

    async def use(self, generation: int | None = None, *, background: bool = False) -> Link:
        """The link, for work that needs the sandbox. Waits out a launch or a suspension under way."""
        async with self.lock:
            is_stale = generation not in (None, self.record.generation)
            if not (self.awake and self.link and self.activity) or is_stale:
                raise NodeError("not_running", "The session is not running.")
            if self.disk.holds(self.id):
                raise NodeError("host_disk_full", HELD)
            if not background:
                self.unpark()
            elif self.activity.parked:
                raise NodeError("not_running", "The session is not running.")
            await self.activity.thaw()
            return self.link

    def park(self) -> None:
        """It should be asleep and cannot be saved, so it stays frozen until someone uses it."""
        if self.activity:
            self.activity.park(True)
            for command in self.commands.running.values():
                command.stop_clock()
                command.save()

    def unpark(self) -> None:
        if self.activity and self.activity.parked:
            self.activity.park(False)
            for command in self.commands.running.values():
                command.start_clock()
        self.touch()

    async def connect(self, on_failure: Callable[[Link, str | None], None]) -> None:
        """Connect to the agent and take back the streams that it still has. The others are lost."""
        faults: list[str | None] = []

        def on_broken(fault: str | None) -> None:
            faults.append(fault)
            on_failure(link, fault)

        pipe, spec = await self.runtime.connect(self.id), self.spec
        link = Link(
            pipe, claim=self._claim, accept=self.egress.accept, on_notice=self._on_notice, on_broken=on_broken
        )
        await self.handshake(link, spec, faults)
        self.link = link
        link.accept_connections(True)
        self.mark_work_lost("not_started")
        for command in self.commands.running.values():
            command.start_clock()
        self.activity = (Activity if self.driver.can_freeze else RemoteActivity)(
            self.id,
            self.runtime,
            link,
            self.settings,
            awake_reasons=self._awake_reasons,
            on_failure=partial(on_failure, link),
        )
        self.activity.start()
        self.enforce_lease()

    async def handshake(self, link: Link, spec: Spec, faults: list[str | None]) -> None:
        hello = {"memory_bytes": spec.limits.memory_mb * MIB, "allow_root": spec.allow_root}
        if not await link.handshake(hello, self.settings.agent_seconds):
            link.close()
            fault = (faults[0] or "it exited") if faults else "it did not answer"
            raise AgentFailed(f"The sandbox's agent failed: {fault}.")
        self._services.trust.send(link)

    async def disconnect(self) -> None:
        self.record.meter = self.meter
        link, activity, self.link, self.activity = self.link, self.activity, None, None
        if link:
            link.close()
        self.enforce_lease()
        self.egress.flush_reports()
        if activity:
            await activity.stop()

    def mark_work_lost(self, reason: str) -> None:
        """Mark as lost every command and terminal that no sandbox has."""
        self.commands.mark_unattached_lost(reason)
        self.terminals.mark_unattached_lost()

    async def sync_work(self) -> None:
        """Make what is running as durable as the snapshot that holds it."""
        commands, terminals = list(self.commands.running.values()), list(self.terminals.running.values())
        for command in commands:
            command.stop_clock()

        def flush() -> None:
            for command in commands:
                for output in command.logs.values():
                    output.sync()

        await asyncio.to_thread(flush)
        for command in commands:
            command.save(sync=True)
        for terminal in terminals:
            terminal.save(sync=True)
            terminal.screen.sync()

    def unload(self) -> None:
        vars(self).pop("commands", None)
        if terminals := vars(self).pop("terminals", None):
            for terminal in terminals.all.values():
                for viewer in terminal.viewers:
                    viewer.close()
                terminal.unload()

    def touch(self, reason: str | None = None) -> None:
        if self.activity:
            self.activity.touch(reason)

    def report(self, event: Event) -> None:
        self._services.journal.add(self.id, self.record.generation, event)

    def report_from_guest(self, event: Event) -> None:
        recent, now = self._guest_reports, time.monotonic()
        if len(recent) < GUEST_REPORTS_PER_MINUTE or now - recent[0] > 60:
            recent.append(now)
            self.report(event)

    def _claim(self, name: str) -> Stream | None:
        return self.commands.claim(name) or self.terminals.claim(name)

    def _awake_reasons(self) -> Iterator[str]:
        if self.commands.running or self.transfers:
            yield "command"
        if self.record.hold_until > time.time():
            yield "hold"

    def _on_command_finished(self, command: Command) -> None:
        self.touch()
        self.report(command.outcome())

    def _on_notice(self, notice: GuestMessage) -> None:
        if notice.get("notice") == "out_of_memory":
            self.report_from_guest(ProcessKilled(guest_text(notice.get("process"), 64)))
        else:
            self.report_from_guest(AgentError(guest_text(notice.get("detail"))))
