"""One terminal in the node: filters and records its output, answers queries, and keeps its screen."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runtimes.terminal.filter import Filter
from runtimes.terminal.messages import Size, Step
from runtimes.terminal.screen import Screen, ScreenLost, ScreenText
from runtimes.terminal.segments import SIZE, Kind, SegmentWriter, encode, newest_segment
from runtimes.terminal.sequences import CSI, MOUSE_MODES

MIN_COLS, MAX_COLS = 2, 500
MIN_ROWS, MAX_ROWS = 2, 200
# Enough for a program to read the whole palette as it starts.
REPLY_BURST, REPLIES_PER_SECOND = 512, 200
MAX_SCROLLBACK_BYTES = 256 * 1024
MAX_TAIL_BYTES = 1024 * 1024
# A new emulator replays the tail, and a few costly sequences can take as long as a great deal of text.
MAX_REPLAY_SECONDS = 0.25
DISK_RETRY_SECONDS = 5

_INPUT_MODES = (1, 66, *MOUSE_MODES, 1004, 1006, 2004, 2026)
_RESET_INPUT_MODES = ("".join(f"{CSI}?{mode}l" for mode in _INPUT_MODES) + f"{CSI}?25h").encode()
_BLANK = b"\x1bc" + _RESET_INPUT_MODES
LOST_NOTICE = "[The terminal emulator failed, so the screen was cleared.]"
_LOST_PICTURE = _BLANK + LOST_NOTICE.encode() + b"\r\n"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fed:
    output: bytes  # For viewers.
    blocked: list[str]  # The kinds of dangerous sequence that were dropped.


class _TokenBucket:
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
    """Output is filtered and recorded at once. The screen follows in `catch_up`, or when it is read."""

    def __init__(self, folder: Path, size: Size, picture: bytes, recording_limit_bytes: int) -> None:
        """Use `create` or `open`."""
        _check_size(*size)
        # They get what is to be typed into the PTY, and the output that tells viewers of a lost screen.
        self.on_reply: Callable[[bytes], object] = lambda reply: None
        self.on_lost: Callable[[bytes], object] = lambda output: None
        self.cols, self.rows = size
        self.raw_offset = 0
        self._screen = Screen(size, picture, lambda reply: self.on_reply(reply))
        self._filter = Filter(*size)
        self._writer = SegmentWriter(folder, recording_limit_bytes)
        self._replies = _TokenBucket(REPLY_BURST, REPLIES_PER_SECOND)
        self._bells = _TokenBucket(1, 1)
        self._disk_retries = _TokenBucket(1, 1 / DISK_RETRY_SECONDS)
        self._checkpoint_bytes, self._tail_bytes = len(picture), 0
        self._closed = False

    @classmethod
    def create(cls, folder: Path, *, cols: int, rows: int, recording_limit_bytes: int) -> "Terminal":
        terminal = cls(folder, Size(cols, rows), _BLANK, recording_limit_bytes)
        terminal._writer.start_segment(cols, rows, encode(Kind.CHECKPOINT, _BLANK))
        return terminal

    @classmethod
    def open(cls, folder: Path) -> "Terminal":
        """Carry on from the last whole write. Raises UnreadableTerminal, an OSError, if there is none."""
        segment = newest_segment(folder)
        header, last = segment.header, segment.checkpoint
        terminal = cls(folder, Size(header.cols, header.rows), last.payload, header.limit_bytes)
        for last in segment.tail():
            if last.kind == Kind.RESIZE:
                terminal._set_size(Size(*SIZE.unpack(last.payload)))
            else:
                terminal._screen.add(last.payload)
        terminal._tail_bytes = segment.whole_bytes - segment.checkpoint_bytes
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
        for part in filtered.parts:
            if isinstance(part, bytes) or self._replies.take():
                self._screen.add(part)
        output = self._throttle_bells(filtered.output)
        if raw:
            self._record(output)
        return Fed(output, filtered.blocked)

    def resize(self, cols: int, rows: int) -> None:
        _check_size(cols, rows)
        if (cols, rows) != (self.cols, self.rows):
            self._set_size(Size(cols, rows))
            self._record(Size(cols, rows))

    def reset_input_modes(self) -> bytes:
        """Turn off what a program that is gone left on, and return the same change for viewers."""
        self._screen.add(_RESET_INPUT_MODES)
        self._record(_RESET_INPUT_MODES)
        return _RESET_INPUT_MODES

    @property
    def is_behind(self) -> bool:
        """If so, call `catch_up`, and ask for no more output until it returns."""
        return self._screen.is_behind or self._needs_checkpoint()

    async def catch_up(self) -> float:
        """Answer queries, and start a segment if one is due. Returns the emulator's CPU seconds."""
        before = self._screen.cpu_seconds
        try:
            await self._screen.catch_up()
            if self._needs_checkpoint():
                # Scrollback in every checkpoint would crowd the output itself out of a small recording.
                scrollback_bytes = min(MAX_SCROLLBACK_BYTES, self._writer.limit_bytes // 8)
                self._checkpoint(await self._screen.repaint(scrollback_bytes, compact=True))
        except ScreenLost:
            self._clear()
        return self._screen.cpu_seconds - before

    async def repaint(self) -> bytes:
        """Output that brings a terminal of the same size, in any state, to this one's on return."""
        try:
            return await self._screen.repaint(MAX_SCROLLBACK_BYTES)
        except ScreenLost:
            self._clear()
            return _LOST_PICTURE

    async def text(self) -> ScreenText:
        try:
            return await self._screen.text()
        except ScreenLost:
            self._clear()
            return ScreenText([LOST_NOTICE[: self.cols], *[""] * (self.rows - 1)], 1, 0)

    def sync(self) -> None:
        """Make the screen survive a power cut. A failing disk is logged: it must not stop a suspension."""
        self._resume_recording()
        try:
            self._writer.sync()
        except OSError as error:
            self._report(error)

    def close(self) -> None:
        """Stop recording. The screen can still be read."""
        self._resume_recording()
        self._closed = True
        self._writer.close()
        self._screen.stop()

    def _set_size(self, size: Size) -> None:
        self._screen.add(size)
        self.cols, self.rows = self._filter.cols, self._filter.rows = size

    def _throttle_bells(self, output: bytes) -> bytes:
        before, bell, after = output.partition(b"\a")
        if not bell:
            return output
        return before + (bell if self._bells.take() else b"") + after.replace(bell, b"")

    def _clear(self) -> None:
        """The stored output may be what makes the emulator fail, so it must not be played again."""
        self._screen.replace(self._screen.size, _LOST_PICTURE)
        self._record(_LOST_PICTURE)
        self._checkpoint(_LOST_PICTURE)
        self.on_lost(_LOST_PICTURE)

    def _encode(self, step: Step, kind: Kind = Kind.OUTPUT) -> bytes:
        kind, payload = (kind, step) if isinstance(step, bytes) else (Kind.RESIZE, SIZE.pack(*step))
        return encode(kind, payload, self.raw_offset, self._filter.save())

    def _record(self, step: Step) -> None:
        record = self._encode(step)
        self._tail_bytes += len(record)
        if self._writer.is_open:
            try:
                self._writer.append(record)
            except OSError as error:
                self._report(error)
        elif self._disk_retries.take():
            self._resume_recording()

    def _needs_checkpoint(self) -> bool:
        # A tail shorter than its checkpoint would let a little output force a lot of repainting.
        room = max(min(MAX_TAIL_BYTES, self._writer.limit_bytes // 4), self._checkpoint_bytes)
        return self._tail_bytes >= room or self._screen.replay_seconds > MAX_REPLAY_SECONDS

    def _checkpoint(self, picture: bytes) -> None:
        self._checkpoint_bytes, self._tail_bytes = len(picture), 0
        self._start_segment(self._screen.size, picture)

    def _resume_recording(self) -> None:
        if not self._writer.is_open:
            size, *steps = self._screen.steps
            assert isinstance(size, Size)
            self._start_segment(size, *steps)

    def _start_segment(self, size: Size, picture: Step, *tail: Step) -> None:
        if not self._closed:
            records = [self._encode(picture, Kind.CHECKPOINT), *map(self._encode, tail)]
            try:
                self._writer.start_segment(*size, b"".join(records))
            except OSError as error:
                self._report(error)

    def _report(self, error: OSError) -> None:
        log.warning("Cannot record the terminal in %s: %s", self._writer.folder, error)


def _check_size(cols: int, rows: int) -> None:
    if not (MIN_COLS <= cols <= MAX_COLS and MIN_ROWS <= rows <= MAX_ROWS):
        raise ValueError(
            f"A terminal has {MIN_COLS} to {MAX_COLS} columns and {MIN_ROWS} to {MAX_ROWS} rows, "
            f"not {cols} by {rows}."
        )
