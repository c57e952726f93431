"""A session's commands, within its budget for output."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runtimes.base.durable import read_json
from runtimes.drivers.link import Link
from runtimes.node import shells
from runtimes.node.command import Command, CommandRecord, TakeNotices
from runtimes.node.output import OutputLog
from runtimes.protocol.wire import Fields, NodeError

MAX_RUNNING = 64
MAX_KEPT = 1000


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
        self._budget_bytes, self._report = budget_bytes, on_finished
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
            if entry.name.startswith(shells.FILE_NAME):
                continue
            command_id, _, rest = entry.name.partition(".")
            lane, _, offset = rest.partition(".")
            logs = self.logs_of(command_id)
            if offset.isdecimal() and entry.stat().st_size:
                logs[int(lane)].found(int(offset), entry.stat().st_size)
                self._used_bytes += entry.stat().st_size
        for path in self.folder.glob("*.running"):
            if not path.with_suffix(".done").exists() and (command := self._read(path)):
                self.running[command.id] = command

    def _read(self, path: Path) -> Command | None:
        # A power cut can leave a record empty. The command is then unknown, which reads as lost.
        with suppress(OSError, ValueError):
            return Command(self, path.stem, CommandRecord(**read_json(path)))
        return None

    def logs_of(self, command_id: str) -> dict[int, OutputLog]:
        if command_id not in self._logs:
            self._logs[command_id] = {
                lane: OutputLog(self.folder / f"{command_id}.{lane}", self._budget_bytes // 4)
                for lane in Command.lanes
            }
        return self._logs[command_id]

    def find(self, command_id: str) -> Command | None:
        return self.running.get(command_id) or self._read(self.folder / f"{command_id}.done")

    def start(
        self,
        link: Link,
        command_id: str,
        request: Fields,
        timeout_seconds: float | None,
        take_notices: TakeNotices,
    ) -> Command:
        if len(self.running) >= MAX_RUNNING:
            raise NodeError("too_many_commands", f"A session may run {MAX_RUNNING} commands at once.")
        record = CommandRecord(time.time(), request["stdin"], timeout_seconds)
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

    def _keep_within_budget(self) -> None:
        while self._used_bytes > self._budget_bytes or len(self._logs) > MAX_KEPT:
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

    def lose_unattached(self, reason: str) -> None:
        for command in list(self.running.values()):
            if not command.attached:
                command.finish("lost", reason=reason)
