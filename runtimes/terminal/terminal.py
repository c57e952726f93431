"""One terminal as the node holds it: raw output in; filtered output, replies and a lasting screen out."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from runtimes.terminal.emulator import Emulator
from runtimes.terminal.filter import Filter
from runtimes.terminal.queries import answer
from runtimes.terminal.repaint import MAX_SCROLLBACK_BYTES, repaint
from runtimes.terminal.segments import SIZE, Kind, SegmentWriter, encode, newest_segment
from runtimes.terminal.sequences import CSI, MOUSE_MODES

MIN_COLS, MAX_COLS = 2, 500
MIN_ROWS, MAX_ROWS = 2, 200
# Enough for a program to read the whole palette as it starts.
REPLY_BURST, REPLIES_PER_SECOND = 512, 200
# Opening replays the tail, and a short tail of costly sequences can take as long as a huge one of text.
MAX_REPLAY_SECONDS = 0.25
DISK_RETRY_SECONDS = 5

_INPUT_MODES = (1, 66, *MOUSE_MODES, 1004, 1006, 2004, 2026)
_RESET_INPUT_MODES = ("".join(f"{CSI}?{mode}l" for mode in _INPUT_MODES) + f"{CSI}?25h").encode()

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fed:
    output: bytes  # For viewers.
    replies: bytes  # To be typed into the PTY.
    blocked: list[str]  # The kinds of dangerous sequence that were dropped.


@dataclass(frozen=True)
class ScreenText:
    lines: list[str]
    row: int
    col: int


class _Allowance:
    """A token bucket."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._left, self._counted_at = float(burst), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class Terminal:
    def __init__(self, folder: Path, cols: int, rows: int, recording_limit_bytes: int) -> None:
        """Use `create` or `open`."""
        _check_size(cols, rows)
        self.cols, self.rows = cols, rows
        self.raw_offset = 0
        self._filter = Filter(cols, rows)
        self._emulator = Emulator(cols, rows)
        self._writer = SegmentWriter(folder, recording_limit_bytes)
        self._replies = _Allowance(REPLY_BURST, REPLIES_PER_SECOND)
        self._bells = _Allowance(1, 1)
        self._disk_retries = _Allowance(1, 1 / DISK_RETRY_SECONDS)
        self._replay_seconds = 0.0
        self._closed = False

    @classmethod
    def create(cls, folder: Path, *, cols: int, rows: int, recording_limit_bytes: int) -> "Terminal":
        terminal = cls(folder, cols, rows, recording_limit_bytes)
        terminal._checkpoint()
        return terminal

    @classmethod
    def open(cls, folder: Path) -> "Terminal":
        """Carry on from the last whole write. Raises UnreadableTerminal, an OSError, if there is none."""
        segment = newest_segment(folder)
        terminal = cls(folder, segment.header.cols, segment.header.rows, segment.header.limit_bytes)
        last = segment.checkpoint
        terminal._emulator.feed(last.payload)
        started = time.thread_time()
        for last in segment.tail():
            if last.kind == Kind.RESIZE:
                terminal._set_size(*SIZE.unpack(last.payload))
            else:
                terminal._emulator.feed(last.payload)
        terminal._replay_seconds = time.thread_time() - started
        terminal.raw_offset = last.raw_offset
        terminal._filter.restore(last.parser_state)
        try:
            terminal._writer.resume(segment)
        except OSError as error:
            terminal._report(error)
        return terminal

    def feed(self, raw: bytes) -> Fed:
        filtered = self._filter.feed(raw)
        self.raw_offset += len(raw)
        started = time.thread_time()
        replies = []
        for part in filtered.parts:
            if isinstance(part, bytes):
                self._emulator.feed(part)
            elif self._replies.take():
                replies.append(answer(part, self._emulator))
        self._replay_seconds += time.thread_time() - started
        output = self._throttle_bells(filtered.output)
        if raw:
            self._record(Kind.OUTPUT, output)
        return Fed(output, b"".join(replies), filtered.blocked)

    def resize(self, cols: int, rows: int) -> None:
        _check_size(cols, rows)
        if (cols, rows) != (self.cols, self.rows):
            started = time.thread_time()
            self._set_size(cols, rows)
            self._replay_seconds += time.thread_time() - started
            self._record(Kind.RESIZE, SIZE.pack(cols, rows))

    def repaint(self) -> bytes:
        """Output that brings a terminal of the same size, in any state, to this one's."""
        return repaint(self._emulator)

    def screen(self) -> ScreenText:
        lines = [line.rstrip(" ") for line in self._emulator.text().split("\n")]
        col, row = self._emulator.cursor
        return ScreenText((lines + [""] * self.rows)[: self.rows], row, col)

    def reset_input_modes(self) -> bytes:
        """Turn off what a program that is gone left on, and return the same change for viewers."""
        self._emulator.feed(_RESET_INPUT_MODES)
        self._record(Kind.OUTPUT, _RESET_INPUT_MODES)
        return _RESET_INPUT_MODES

    def sync(self) -> None:
        """Make the screen survive a power cut. A failing disk is logged: it must not stop a suspension."""
        try:
            self._catch_up()
            self._writer.sync()
        except OSError as error:
            self._report(error)

    def close(self) -> None:
        """Stop recording. The screen can still be read."""
        try:
            self._catch_up()
        except OSError as error:
            self._report(error)
        self._closed = True
        self._writer.close()

    def _set_size(self, cols: int, rows: int) -> None:
        self._emulator.resize(cols, rows)
        self.cols, self.rows = self._filter.cols, self._filter.rows = cols, rows

    def _throttle_bells(self, output: bytes) -> bytes:
        before, bell, after = output.partition(b"\a")
        if not bell:
            return output
        return before + (bell if self._bells.take() else b"") + after.replace(bell, b"")

    def _record(self, kind: Kind, payload: bytes) -> None:
        try:
            if self._writer.is_open:
                self._writer.append(encode(kind, payload, self.raw_offset, self._filter.save()))
                if self._writer.is_full or self._replay_seconds > MAX_REPLAY_SECONDS:
                    self._checkpoint()
            elif self._disk_retries.take():
                self._catch_up()
        except OSError as error:
            self._report(error)

    def _catch_up(self) -> None:
        if not self._writer.is_open and not self._closed:
            self._checkpoint()

    def _checkpoint(self) -> None:
        # Scrollback in every checkpoint would crowd the output itself out of a small recording.
        picture = repaint(self._emulator, min(MAX_SCROLLBACK_BYTES, self._writer.limit_bytes // 8))
        record = encode(Kind.CHECKPOINT, picture, self.raw_offset, self._filter.save())
        self._replay_seconds = 0.0
        self._writer.start_segment(self.cols, self.rows, record)

    def _report(self, error: OSError) -> None:
        log.warning("Cannot record the terminal in %s: %s", self._writer.folder, error)


def _check_size(cols: int, rows: int) -> None:
    if not (MIN_COLS <= cols <= MAX_COLS and MIN_ROWS <= rows <= MAX_ROWS):
        raise ValueError(
            f"A terminal has {MIN_COLS} to {MAX_COLS} columns and {MIN_ROWS} to {MAX_ROWS} rows, "
            f"not {cols} by {rows}."
        )
