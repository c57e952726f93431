"""A terminal's screen: a repaint and the steps since, played in an emulator's process when someone asks.

The node keeps those steps, so the process can be stopped, or can die, at any time.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from runtimes.terminal.filter import Filter, without_controls
from runtimes.terminal.messages import CURSOR, Question, Repaint, Size, Step, Text
from runtimes.terminal.process import EmulatorProcess
from runtimes.terminal.queries import answer
from runtimes.terminal.sequences import Query

IDLE_SECONDS = 5
RESTART_SECONDS = 0.1
# With less output than this waiting, as after a keystroke, the process is left alone.
MAX_PENDING_BYTES = 16 * 1024
_FILTER_CHUNK_BYTES = 64 * 1024

log = logging.getLogger(__name__)


class ScreenLost(Exception):
    """The emulator failed, and so did a new one."""


@dataclass(frozen=True)
class ScreenText:
    lines: list[str]
    row: int
    col: int


class Screen:
    def __init__(self, size: Size, picture: bytes, on_reply: Callable[[bytes], object]) -> None:
        self._on_reply = on_reply
        self._lock = asyncio.Lock()
        self._process: EmulatorProcess | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._pending: deque[Step | Query] = deque()
        self.cpu_seconds = 0.0
        self.replace(size, picture)

    def replace(self, size: Size, picture: bytes) -> None:
        self._kill()
        self.size = size
        self._played: list[Step] = [size, picture]
        self._pending.clear()
        self._pending_bytes = self._pending_queries = 0
        # What a new process would need to reach the present one's state.
        self.replay_seconds = 0.0

    def add(self, step: Step | Query) -> None:
        self._pending.append(step)
        if isinstance(step, bytes):
            self._pending_bytes += len(step)
        elif isinstance(step, Size):
            self.size = step
        else:
            self._pending_queries += 1

    @property
    def steps(self) -> list[Step]:
        """All that rebuilds the screen: a size, a repaint, and what has come since."""
        return [*self._played, *(step for step in self._pending if not isinstance(step, Query))]

    @property
    def is_behind(self) -> bool:
        return self._pending_bytes > MAX_PENDING_BYTES or self._pending_queries > 0

    async def catch_up(self) -> None:
        async with self._lock:
            await self._ask_after_pending(None)

    async def text(self) -> ScreenText:
        async with self._lock:
            data, (cols, rows) = await self._ask_after_pending(Text())
        row, col = CURSOR.unpack_from(data.ljust(CURSOR.size))
        lines = data[CURSOR.size :].decode(errors="replace").split("\n", rows) + [""] * rows
        shown = [without_controls(line).rstrip(" ") for line in lines[:rows]]
        return ScreenText(shown, min(row, rows - 1), min(col, cols - 1))

    async def repaint(self, scrollback_bytes: int, *, compact: bool = False) -> bytes:
        """Filtered output that shows the screen as it is on return. With `compact` it replaces the steps."""
        async with self._lock:
            while True:
                data, size = await self._ask_after_pending(Repaint(scrollback_bytes))
                picture = await _filtered(data, size)
                resized = any(isinstance(step, Size) for step in self._pending)
                if not resized and self._pending_bytes <= MAX_PENDING_BYTES:
                    break
            if compact:
                self._played, self.replay_seconds = [size, picture], 0.0
            since = b"".join(step for step in self._pending if isinstance(step, bytes))
            return (picture + since).replace(b"\a", b"")

    def stop(self) -> None:
        """End the process, unless it is in use. The next question starts another."""
        if not self._lock.locked():
            self._kill()

    def _kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process = None

    async def _ask_after_pending(self, question: Question) -> tuple[bytes, Size]:
        """Returns the answer, and the size of the screen that it is about."""
        while self._pending_queries:
            steps = self._take_steps()
            query = self._pending[0]
            assert isinstance(query, Query)
            status = await self._ask(steps, query)
            self._pending.popleft()
            self._pending_queries -= 1
            self._on_reply(answer(query, status))
        size = self.size
        return await self._ask(self._take_steps(), question), size

    def _take_steps(self) -> list[Step]:
        steps: list[Step] = []
        while self._pending and not isinstance(step := self._pending[0], Query):
            self._pending.popleft()
            self._pending_bytes -= len(step) if isinstance(step, bytes) else 0
            steps.append(step)
        self._played += steps
        return steps

    async def _ask(self, steps: list[Step], question: Question) -> bytes:
        if self._idle_timer:
            self._idle_timer.cancel()
        for is_last_try in (False, True):
            try:
                if not self._process:
                    self._process, steps, self.replay_seconds = EmulatorProcess(), self._played, 0.0
                    await self._process.start()
                data, seconds = await self._process.ask(steps, question)
                break
            except (OSError, EOFError) as error:
                self._kill()
                log.warning("A terminal's emulator failed: %r", error)
                # Otherwise output that always crashes it would keep the host busy forking.
                await asyncio.sleep(RESTART_SECONDS)
                if is_last_try:
                    raise ScreenLost from error
            except asyncio.CancelledError:
                self._kill()  # Its answer would be taken for the next question's.
                raise
        self.replay_seconds += seconds
        self.cpu_seconds += seconds
        self._idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._kill)
        return data


async def _filtered(data: bytes, size: Size) -> bytes:
    output_filter, pieces = Filter(*size), []
    for start in range(0, len(data), _FILTER_CHUNK_BYTES):
        pieces.append(output_filter.feed(data[start : start + _FILTER_CHUNK_BYTES]).output)
        await asyncio.sleep(0)  # Hostile bytes filter slowly, and every session shares this thread.
    return b"".join(pieces)
