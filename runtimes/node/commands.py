"""A session's commands: each one's state, timeout and output, within the session's budget for output."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from msgspec import Struct, convert, to_builtins

from runtimes.base.durable import read_json, write_json
from runtimes.channel.flow import ERRORS, OUTPUT
from runtimes.channel.frames import Frame
from runtimes.drivers.link import Link
from runtimes.drivers.streams import GuestMessage, Stream, exit_code_of
from runtimes.node import shells
from runtimes.node.output import OutputLog
from runtimes.node.results import RECORDS, RENDERED, Splitter
from runtimes.protocol.commands import Description
from runtimes.protocol.errors import NodeError
from runtimes.protocol.events import CommandOutcome, CommandState
from runtimes.protocol.records import Notice

MAX_RUNNING = 64
MAX_KEPT = 1000
MAX_DENIED_HOSTS = 20

# Given what the agent says as a command starts, it returns the notices for that command.
TakeNotices = Callable[[GuestMessage], list[Notice]]

log = logging.getLogger(__name__)


class CommandRecord(Struct):
    """Field names are stored keys."""

    started_at: float
    stdin_open: bool
    # A timeout counts only while the session is awake: `deadline` then, and `seconds_left` while it sleeps.
    seconds_left: float | None
    deadline: float | None = None
    state: CommandState = "running"
    ending_as: CommandState = "cancelled"
    exit_code: int | None = None
    reason: str = ""
    duration_ms: int | None = None
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    denied_hosts: list[str] = []
    notices: list[Notice] = []
    pid: int = 0
    about: Description | None = None
    # What the agent calls it, if not by its id.
    guest_name: str = ""
    # Of an execution.
    kernel: str = ""
    records_bytes: int = 0
    format: int = 1


class Command(Stream):
    durable = True
    lanes = (OUTPUT, ERRORS)

    def __init__(
        self,
        owner: "Commands",
        command_id: str,
        record: CommandRecord,
        take_notices: TakeNotices | None = None,
    ) -> None:
        super().__init__()
        self._take_notices = take_notices
        self._owner, self.id, self.record = owner, command_id, record
        self.logs: dict[int, OutputLog] = owner.logs_of(command_id)
        totals = {OUTPUT: record.stdout_bytes, ERRORS: record.stderr_bytes, RECORDS: record.records_bytes}
        for lane, total in totals.items():
            self.logs[lane].total = max(self.logs[lane].total, total)
        self._splitter = Splitter(self.logs)
        self._timer: asyncio.TimerHandle | None = None
        # Its session has left the node, so nothing more will be heard of it here.
        self.abandoned = False

    @property
    def finished(self) -> bool:
        return self.record.state not in ("running", "cancelling")

    @property
    def guest_name(self) -> str:
        return self.record.guest_name or self.id

    def stored(self, lane: int) -> int:
        return self.logs[lane].total + (self.logs[RECORDS].total if lane == ERRORS else 0)

    def deliver(self, frame: Frame) -> None:
        super().deliver(frame)
        # Not before the agent has taken it, which may refuse. Not later, or its end is reported without them.
        if self.opening is not None and self._take_notices:
            self.record.notices, self._take_notices = self._take_notices(self.opening), None
            pid = self.opening.get("pid")
            self.record.pid = pid if type(pid) is int and 0 < pid < 2**31 else 0
            if self.record.notices or self.record.kernel:
                self.save()

    def on_data(self, lane: int, offset: int, data: bytes) -> None:
        if self.record.kernel and lane == ERRORS:
            gap = offset - self.stored(lane)
            for output, run in self._splitter.split(data):
                self._owner.store(output, output.total + gap, run)
                gap = 0
        else:
            self._owner.store(self.logs[lane], offset, data)
        self.consumed(lane, len(data))

    def on_result(self, result: GuestMessage) -> None:
        if self.refusal:
            self.finish("lost", reason=self.refusal.code)
        elif result.get("cancelled") and self.record.state == "cancelling":
            self.finish(self.record.ending_as)
        else:
            self.record.exit_code = exit_code_of(result)
            reasons = (name for name in ("out_of_memory", "signalled") if result.get(name))
            self.finish("exited", reason=next(reasons, ""))

    def describe(self, about: Description) -> None:
        if not self.finished:
            self.record.about = about
            self.save()

    def close_stdin(self) -> None:
        self.end_input()
        self.record.stdin_open = False
        self.save()

    def note_denial(self, host: str) -> None:
        if host not in self.record.denied_hosts and len(self.record.denied_hosts) < MAX_DENIED_HOSTS:
            self.record.denied_hosts.append(host)

    def start_clock(self) -> None:
        record = self.record
        if record.seconds_left is not None:
            record.deadline, record.seconds_left = time.time() + record.seconds_left, None
        if record.state == "cancelling":
            self._send_cancel()
        elif record.deadline is not None:
            self._set_timer(record.deadline - time.time(), "timed_out")
        self.save()

    def stop_clock(self) -> None:
        self._clear_timer()
        if self.record.deadline is not None:
            self.record.seconds_left, self.record.deadline = self.record.deadline - time.time(), None

    def cancel(self, ending_as: CommandState = "cancelled", *, parked: bool = False) -> None:
        """A suspended or `parked` session learns of it when it next runs, and is not hurried to confirm."""
        if self.record.state == "running":
            self.record.state, self.record.ending_as = "cancelling", ending_as
            self.save()
            self.changes.notify()
            if self.attached and not parked:
                self._send_cancel()

    def _send_cancel(self) -> None:
        self.send_message(cancel=True)
        self._set_timer(self._owner.confirm_seconds, "unconfirmed")

    def _set_timer(self, seconds: float, outcome: CommandState) -> None:
        self._clear_timer()
        act = self.cancel if outcome == "timed_out" else self.finish
        self._timer = asyncio.get_running_loop().call_later(seconds, act, outcome)

    def _clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def finish(self, state: CommandState, *, reason: str = "") -> None:
        if self.finished:
            return
        self._clear_timer()
        self.record.state, self.record.reason, self.record.about = state, reason, None
        self.record.duration_ms = max(0, round((time.time() - self.record.started_at) * 1000))
        self.save()
        self._owner.on_finished(self)
        self.release()
        self.changes.notify()

    def counted_record(self) -> CommandRecord:
        record, logs = self.record, self.logs
        record.stdout_bytes, record.stderr_bytes = logs[OUTPUT].total, logs[ERRORS].total
        record.records_bytes = logs[RECORDS].total
        return record

    def rewind(self, record: CommandRecord) -> None:
        """In place, so that those who wait for its end are told of it."""
        self._clear_timer()
        self.record = record
        self.changes.notify()

    def save(self, *, sync: bool = False) -> None:
        running = self._owner.folder / f"{self.id}.running"
        try:
            write_json(
                running.with_suffix(".done") if self.finished else running,
                to_builtins(self.counted_record()),
                sync=sync,
            )
        except OSError as error:
            log.warning("Cannot store a command's state: %s", error)
        if self.finished:
            with suppress(OSError):
                running.unlink()

    def outcome(self) -> CommandOutcome:
        record = self.record
        return CommandOutcome(
            UUID(self.id),
            record.state,
            record.exit_code,
            record.reason,
            record.duration_ms,
            self.logs[OUTPUT].total,
            self.logs[ERRORS].total,
            record.denied_hosts,
            record.notices,
        )


class Commands:
    def __init__(
        self,
        folder: Path,
        *,
        budget_bytes: int,
        confirm_seconds: float,
        on_finished: Callable[[Command], None],
    ) -> None:
        self.folder, self.confirm_seconds = folder, confirm_seconds
        self.budget_bytes, self._report = budget_bytes, on_finished
        self._logs: dict[str, dict[int, OutputLog]] = {}  # Oldest first.
        self._used_bytes = 0
        self.running: dict[str, Command] = {}
        self.shells = shells.Shells(folder)
        # One long script at a time is on its way, since the guest has room for few.
        self.preparing = asyncio.Lock()
        folder.mkdir(exist_ok=True)
        self._load()

    def _load(self) -> None:
        entries = sorted(os.scandir(self.folder), key=lambda entry: entry.stat().st_mtime_ns)
        for entry in entries:
            self._found(entry.name, entry.stat().st_size)
        for path in self.folder.glob("*.running"):
            if not path.with_suffix(".done").exists() and (command := self._read(path)):
                self.running[command.id] = command

    def _found(self, file_name: str, size: int) -> None:
        if not file_name.startswith(shells.FILE_NAME):
            command_id, _, rest = file_name.partition(".")
            lane, _, offset = rest.partition(".")
            logs = self.logs_of(command_id)
            if offset.isdecimal() and size:
                logs[int(lane)].found(int(offset), size)
                self._used_bytes += size

    def replace_running(self, source: Path, reason: str) -> None:
        """Take over the commands in another folder. Any other that runs is lost."""
        names = [path.stem for path in source.glob("*.running")]
        for command in [each for each in self.running.values() if each.id not in names]:
            command.finish("lost", reason=reason)
        for name in names:
            (self.folder / f"{name}.done").unlink(missing_ok=True)
            for output in self.logs_of(name).values():
                self.erase(output)
        for path in list(source.iterdir()):
            self._found(path.name, path.replace(self.folder / path.name).stat().st_size)
        self.shells = shells.Shells(self.folder)
        for name in names:
            if saved := self._read(self.folder / f"{name}.running"):
                self.running.setdefault(name, saved).rewind(saved.record)

    def claim(self, guest_name: str) -> Command | None:
        return next((each for each in self.running.values() if each.guest_name == guest_name), None)

    def _read(self, path: Path) -> Command | None:
        # A power cut can leave a record empty. The command is then unknown, which reads as lost.
        with suppress(OSError, ValueError):
            return Command(self, path.stem, convert(read_json(path), CommandRecord))
        return None

    def logs_of(self, command_id: str) -> dict[int, OutputLog]:
        if command_id not in self._logs:
            self._logs[command_id] = {
                lane: OutputLog(self.folder / f"{command_id}.{lane}", self.budget_bytes // 4)
                for lane in (*Command.lanes, RECORDS, RENDERED)
            }
        return self._logs[command_id]

    def find(self, command_id: str) -> Command | None:
        return self.running.get(command_id) or self._read(self.folder / f"{command_id}.done")

    def start(
        self,
        link: Link,
        command_id: str,
        request: GuestMessage,
        timeout_seconds: float | None,
        take_notices: TakeNotices,
        kernel: str = "",
    ) -> Command:
        if len(self.running) >= MAX_RUNNING:
            raise NodeError("too_many_commands", f"A session may run {MAX_RUNNING} commands at once.")
        record = CommandRecord(time.time(), request["stdin"], timeout_seconds, kernel=kernel)
        command = Command(self, command_id, record, take_notices)
        link.open(command, request | {"name": command_id})
        self.running[command_id] = command
        command.start_clock()
        self._keep_within_budget()
        return command

    def store(self, log: OutputLog, offset: int, data: bytes) -> None:
        before = log.size
        log.append(offset, data)
        self._used_bytes += log.size - before
        self._keep_within_budget()

    def erase(self, log: OutputLog) -> None:
        self._used_bytes -= log.size
        log.erase()
        log.total = 0

    def _keep_within_budget(self) -> None:
        while self._used_bytes > self.budget_bytes or len(self._logs) > MAX_KEPT:
            if oldest := next((name for name in self._logs if name not in self.running), None):
                self._forget(oldest)
                continue
            largest = max(
                (log for logs in self._logs.values() for log in logs.values()), key=lambda log: log.size
            )
            before = largest.size
            if not largest.shrink():
                return
            self._used_bytes -= before - largest.size

    def _forget(self, command_id: str) -> None:
        for log in self._logs.pop(command_id).values():
            self._used_bytes -= log.size
            log.erase()
        for suffix in ("done", "running"):
            (self.folder / f"{command_id}.{suffix}").unlink(missing_ok=True)

    def on_finished(self, command: Command) -> None:
        del self.running[command.id]
        # Age counts from the end, or a long build's output would be the first to go.
        self._logs[command.id] = self._logs.pop(command.id)
        self._report(command)

    def abandon(self) -> None:
        for command in self.running.values():
            command.abandoned = True
            command.changes.notify()

    def mark_unattached_lost(self, reason: str) -> None:
        for command in list(self.running.values()):
            if not command.attached:
                command.finish("lost", reason=reason)
