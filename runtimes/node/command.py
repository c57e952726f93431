"""One command as the node holds it: its state, its timeout and its output."""

import asyncio
import base64
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from runtimes.base.durable import write_json
from runtimes.channel.flow import ERRORS, OUTPUT
from runtimes.channel.frames import Frame
from runtimes.drivers.streams import Stream, exit_code_of
from runtimes.node.output import OutputLog
from runtimes.protocol.wire import Fields

if TYPE_CHECKING:
    from runtimes.node.commands import Commands

MAX_DENIED_HOSTS = 20
STREAM_LANES = {"stdout": OUTPUT, "stderr": ERRORS}

# Given what the agent says as a command starts, it returns the notices for that command.
TakeNotices = Callable[[Fields], list[dict[str, str]]]

log = logging.getLogger(__name__)


@dataclass
class CommandRecord:
    started_at: float
    stdin_open: bool
    # A timeout counts only while the session is awake: `deadline` then, and `seconds_left` while it sleeps.
    seconds_left: float | None
    deadline: float | None = None
    state: str = "running"
    ending_as: str = "cancelled"
    exit_code: int | None = None
    reason: str = ""
    duration_ms: int | None = None
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    denied_hosts: list[str] = field(default_factory=list)
    notices: list[dict[str, str]] = field(default_factory=list)
    pid: int = 0
    # What its caller wants to be told of it again, for as long as it runs.
    about: Fields | None = None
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
        for name, lane in STREAM_LANES.items():
            self.logs[lane].total = max(self.logs[lane].total, getattr(record, f"{name}_bytes"))
        self._timer: asyncio.TimerHandle | None = None

    @property
    def finished(self) -> bool:
        return self.record.state not in ("running", "cancelling")

    def stored(self, lane: int) -> int:
        return self.logs[lane].total

    def deliver(self, frame: Frame) -> None:
        super().deliver(frame)
        # Not before the agent has taken it, which may refuse. Not later, or its end is reported without them.
        if self.opening is not None and self._take_notices:
            self.record.notices, self._take_notices = self._take_notices(self.opening), None
            if self.record.notices:
                self.save()

    def on_data(self, lane: int, offset: int, data: bytes) -> None:
        self._owner.store(self.logs[lane], offset, data)
        self.consumed(lane, len(data))

    def on_result(self, result: Fields) -> None:
        if self.refusal:
            self.finish("lost", reason=self.refusal.code)
        elif result.get("cancelled") and self.record.state == "cancelling":
            self.finish(self.record.ending_as)
        else:
            self.record.exit_code = exit_code_of(result)
            reasons = (name for name in ("out_of_memory", "signalled") if result.get(name))
            self.finish("exited", reason=next(reasons, ""))

    def note_denial(self, host: str) -> None:
        if host not in self.record.denied_hosts and len(self.record.denied_hosts) < MAX_DENIED_HOSTS:
            self.record.denied_hosts.append(host)

    def start_clock(self) -> None:
        record = self.record
        if record.seconds_left is not None:
            record.deadline, record.seconds_left = time.time() + record.seconds_left, None
        if record.state == "cancelling":
            self._ask_to_end()
        elif record.deadline is not None:
            self._set_timer(record.deadline - time.time(), "timed_out")
        self.save()

    def stop_clock(self) -> None:
        self._clear_timer()
        if self.record.deadline is not None:
            self.record.seconds_left, self.record.deadline = self.record.deadline - time.time(), None

    def cancel(self, ending_as: str = "cancelled") -> None:
        """A suspended session learns of it when it next wakes."""
        if self.record.state == "running":
            self.record.state, self.record.ending_as = "cancelling", ending_as
            self.save()
            self.changes.announce()
            if self.attached:
                self._ask_to_end()

    def _ask_to_end(self) -> None:
        self.tell(cancel=True)
        self._set_timer(self._owner.confirm_seconds, "unconfirmed")

    def _set_timer(self, seconds: float, outcome: str) -> None:
        self._clear_timer()
        act = self.cancel if outcome == "timed_out" else self.finish
        self._timer = asyncio.get_running_loop().call_later(seconds, act, outcome)

    def _clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def finish(self, state: str, *, reason: str = "") -> None:
        if self.finished:
            return
        self._clear_timer()
        self.record.state, self.record.reason, self.record.about = state, reason, None
        self.record.duration_ms = max(0, round((time.time() - self.record.started_at) * 1000))
        self.save()
        self._owner.on_finished(self)
        self.release()
        self.changes.announce()

    def save(self, *, sync: bool = False) -> None:
        self.record.stdout_bytes, self.record.stderr_bytes = self.stored(OUTPUT), self.stored(ERRORS)
        running = self._owner.folder / f"{self.id}.running"
        try:
            write_json(
                running.with_suffix(".done") if self.finished else running, asdict(self.record), sync=sync
            )
        except OSError as error:
            log.warning("Cannot store a command's state: %s", error)
        if self.finished:
            with suppress(OSError):
                running.unlink()

    def outcome(self) -> Fields:
        record = self.record
        return {
            "state": record.state,
            "exit_code": record.exit_code,
            "reason": record.reason,
            "denied_hosts": record.denied_hosts,
            "notices": record.notices,
            "duration_ms": record.duration_ms,
            "stdout_bytes": self.stored(OUTPUT),
            "stderr_bytes": self.stored(ERRORS),
        }

    def view(self, preview_bytes: int) -> Fields:
        """Its outcome so far, with the head and the tail of each stream in base64."""
        return (
            self.outcome()
            | {"pid": self.record.pid}
            | {
                name: [
                    base64.b64encode(part).decode() for part in self.logs[lane].head_and_tail(preview_bytes)
                ]
                for name, lane in STREAM_LANES.items()
            }
        )
