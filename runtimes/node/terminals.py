"""A session's terminals: each one's screen, and those who watch it."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol
from uuid import UUID

from msgspec import Struct, convert, to_builtins

from runtimes.base.durable import read_json, write_json
from runtimes.base.waiting import in_background
from runtimes.channel.flow import OUTPUT
from runtimes.drivers.link import Link
from runtimes.drivers.streams import GuestMessage, Stream, exit_code_of
from runtimes.protocol.errors import NodeError
from runtimes.protocol.events import Event, OutputBlocked, TerminalOutcome, TerminalState
from runtimes.protocol.programs import TerminalProgram
from runtimes.terminal.terminal import Terminal as Screen

# Open ones and, while there is room, the latest that have ended.
MAX_KEPT = 16
CPU_BURST_SECONDS = 1

log = logging.getLogger(__name__)


class Host(Protocol):
    @property
    def awake(self) -> bool: ...

    def touch(self, reason: str | None = None) -> None: ...

    def report(self, event: Event) -> None: ...

    def report_from_guest(self, event: Event) -> None: ...


class Viewer(Protocol):
    """What a terminal needs of runtimes.node.viewers."""

    @property
    def buffered_bytes(self) -> int: ...

    def show(self, output: bytes, blocked: list[str]) -> None: ...

    def before_resize(self) -> None: ...

    def close(self, *, replaced: bool = False) -> None: ...

    def on_session_changed(self) -> None: ...

    def on_terminal_ended(self, unread_bytes: int) -> None: ...


class FirstScreen(Struct):
    cols: int
    rows: int
    recording_limit_bytes: int


class TerminalRecord(Struct):
    """Field names are stored keys."""

    created: float
    first: FirstScreen
    state: TerminalState = "running"
    exit_code: int | None = None
    reason: str = ""
    # What the agent calls it, if not by its id.
    guest_name: str = ""
    format: int = 1


class CpuShare:
    """Holds a session's emulators, which run outside its cgroup, to one core between them."""

    def __init__(self) -> None:
        self._paid_until = 0.0

    async def charge(self, cpu_seconds: float) -> None:
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now - CPU_BURST_SECONDS) + cpu_seconds
        await asyncio.sleep(self._paid_until - now)


class Terminal(Stream):
    durable = True

    def __init__(self, host: Host, cpu: CpuShare, folder: Path, record: TerminalRecord) -> None:
        super().__init__()
        self._host, self._cpu, self.folder, self.record = host, cpu, folder, record
        self.id = folder.name
        self.viewers: set[Viewer] = set()
        # The columns and rows that viewers asked for, the latest last.
        self._wanted_sizes: dict[Viewer, tuple[int, int]] = {}
        self.input_lock = asyncio.Lock()
        self._catching_up: asyncio.Task[None] | None = None

    @cached_property
    def screen(self) -> Screen:
        try:
            return self.connect(Screen.open(self.folder))
        except OSError as error:
            # A lost picture must not cost the session: the program can draw it again.
            log.warning("Cannot read the screen in %s: %s", self.folder, error)
            return self.connect(Screen.create(self.folder, **to_builtins(self.record.first)))

    def connect(self, screen: Screen) -> Screen:
        screen.on_reply = self.try_write
        screen.on_lost = lambda output: self._each_viewer(lambda viewer: viewer.show(output, []))
        return screen

    @property
    def running(self) -> bool:
        return self.record.state == "running"

    @property
    def guest_name(self) -> str:
        return self.record.guest_name or self.id

    def stored(self, lane: int) -> int:
        return self.screen.raw_offset

    def on_data(self, lane: int, offset: int, data: bytes) -> None:
        self.screen.raw_offset = offset
        fed = self.screen.feed(data)
        self._host.touch("terminal")
        for kind in fed.blocked:
            self._host.report_from_guest(OutputBlocked(self.id, kind))
        self._each_viewer(lambda viewer: viewer.show(fed.output, fed.blocked))
        self._apply_backpressure()

    def _apply_backpressure(self) -> None:
        """The guest gets no credit while the emulator is behind, or output would pile up in the node."""
        if self._catching_up:
            return
        if self.screen.is_behind:
            self._catching_up = in_background(self._catch_up(self.screen))
        else:
            self._give_credit(self.screen.raw_offset)

    async def _catch_up(self, screen: Screen) -> None:
        try:
            offset = screen.raw_offset
            await self._cpu.charge(await screen.catch_up())
        finally:
            self._catching_up = None
        self._give_credit(offset)
        self._apply_backpressure()

    def _give_credit(self, offset: int) -> None:
        if self.attached:
            self.consumed(OUTPUT, max(0, offset - self._inflows[OUTPUT].consumed))

    def on_result(self, result: GuestMessage) -> None:
        if self.refusal:
            self.finish("lost")
        else:
            self.finish("exited", exit_code_of(result))

    def want_size(self, viewer: Viewer, cols: int, rows: int) -> None:
        self._wanted_sizes.pop(viewer, None)
        self._wanted_sizes[viewer] = cols, rows
        self.apply_size()

    def remove_viewer(self, viewer: Viewer) -> None:
        self.viewers.discard(viewer)
        if self._wanted_sizes.pop(viewer, None):
            self.apply_size()
        self.changes.notify()

    def apply_size(self) -> None:
        """Take the size that was last asked for by a viewer who is still here."""
        if not (self._wanted_sizes and self._host.awake and self.attached):
            return
        cols, rows = next(reversed(self._wanted_sizes.values()))
        if (cols, rows) != (self.screen.cols, self.screen.rows):
            self._each_viewer(lambda viewer: viewer.before_resize())
            self.screen.resize(cols, rows)
            self.send_message(cols=cols, rows=rows)
            self._host.touch()
            self._apply_backpressure()

    def finish(self, state: TerminalState, exit_code: int | None = None, *, reason: str = "") -> None:
        if not self.running:
            return
        self.record.state, self.record.exit_code, self.record.reason = state, exit_code, reason
        self.save()
        self._host.report(self.outcome())
        self.release()
        reset = self.screen.reset_input_modes()
        self._each_viewer(lambda viewer: viewer.show(reset, []))
        unread = self.window - self._outflow.room
        self._each_viewer(lambda viewer: viewer.on_terminal_ended(unread))
        self.changes.notify()

    def outcome(self) -> TerminalOutcome:
        return TerminalOutcome(UUID(self.id), self.record.state, self.record.exit_code, self.record.reason)

    def save(self, *, sync: bool = False) -> None:
        try:
            write_json(self.folder / "record.json", to_builtins(self.record), sync=sync)
        except OSError as error:
            log.warning("Cannot store a terminal's state: %s", error)

    def unload(self) -> None:
        if self._catching_up:
            self._catching_up.cancel()
        if screen := self.__dict__.pop("screen", None):
            screen.close()

    def _each_viewer(self, act: Callable[[Viewer], None]) -> None:
        for viewer in self.viewers:
            act(viewer)


class Terminals:
    def __init__(self, host: Host, folder: Path, *, budget_bytes: int) -> None:
        self._host, self._folder, self.budget_bytes = host, folder, budget_bytes
        self._cpu = CpuShare()
        self.all: dict[str, Terminal] = {}
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            self._load(path)

    def _load(self, folder: Path) -> None:
        with suppress(OSError, ValueError):
            record = convert(read_json(folder / "record.json"), TerminalRecord)
            self.all[folder.name] = Terminal(self._host, self._cpu, folder, record)

    def replace_running(self, source: Path, reason: str) -> None:
        """Take over the terminals in another folder. Any other that runs is lost."""
        names = [path.name for path in source.iterdir()]
        for terminal in list(self.all.values()):
            if terminal.id in names:
                self._erase(terminal, replaced=True)
            else:
                terminal.finish("lost", reason=reason)
        for name in names:
            self._evict_if_full()
            # A kill may have left part of one, which was not loaded.
            shutil.rmtree(self._folder / name, ignore_errors=True)
            self._load((source / name).rename(self._folder / name))

    def claim(self, guest_name: str) -> Terminal | None:
        return next((each for each in self.running.values() if each.guest_name == guest_name), None)

    @property
    def running(self) -> dict[str, Terminal]:
        return {name: terminal for name, terminal in self.all.items() if terminal.running}

    def get(self, terminal_id: str) -> Terminal:
        if terminal := self.all.get(terminal_id):
            return terminal
        raise NodeError("terminal_gone", f"Only a session's latest {MAX_KEPT} terminals are kept.")

    def open(self, link: Link, terminal_id: str, program: TerminalProgram) -> Terminal:
        self._evict_if_full()
        folder = self._folder / terminal_id
        folder.mkdir(exist_ok=True)
        record = TerminalRecord(
            time.time(), FirstScreen(program.cols, program.rows, self.budget_bytes // MAX_KEPT)
        )
        terminal = Terminal(self._host, self._cpu, folder, record)
        terminal.screen = terminal.connect(Screen.create(folder, **to_builtins(record.first)))
        try:
            link.open(terminal, to_builtins(program) | {"name": terminal_id})
        except NodeError:
            self._erase(terminal)
            raise
        terminal.save()
        self.all[terminal_id] = terminal
        return terminal

    def _evict_if_full(self) -> None:
        if len(self.all) < MAX_KEPT:
            return
        ended = [terminal for terminal in self.all.values() if not terminal.running]
        if not ended:
            raise NodeError(
                "too_many_terminals", f"A session may have {MAX_KEPT} terminals. Close one first."
            )
        self._erase(min(ended, key=lambda terminal: terminal.record.created))

    def _erase(self, terminal: Terminal, *, replaced: bool = False) -> None:
        self.all.pop(terminal.id, None)
        for viewer in terminal.viewers:
            viewer.close(replaced=replaced)
        terminal.unload()
        shutil.rmtree(terminal.folder, ignore_errors=True)

    def mark_unattached_lost(self) -> None:
        for terminal in self.running.values():
            if not terminal.attached:
                terminal.finish("lost")
