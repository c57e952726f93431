"""Types a stream's input into a PTY, and does the line editing that the kernel leaves out."""

import os
import re
import termios
from contextlib import suppress

from runtimes.guest import ptys, tty_probes
from runtimes.guest.loop import loop
from runtimes.guest.modes import IUTF8, Modes, get_modes
from runtimes.guest.pumps import Sink
from runtimes.guest.slow_clock import slow_clock
from runtimes.guest.streams import Stream
from runtimes.guest.window_sizes import window_sizes

MAX_LINE_CHARACTERS = 4096
# What gVisor queues, if every line is empty.
_MAX_UNREAD_LINES = 128 * 1024 + 1
_HOLD_STEP_SECONDS = 0.05
_SIGNAL_KEYS = (termios.VINTR, termios.VQUIT, termios.VSUSP)
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def _discarding_keys(modes: Modes) -> bytes:
    """The keys that should throw away what was typed before them, and do not in this kernel."""
    if not modes.local & termios.ICANON or not modes.keys[termios.VERASE]:
        return b""
    keys = [termios.VKILL]
    if modes.local & termios.ISIG and not modes.local & termios.NOFLSH:
        keys += _SIGNAL_KEYS
    return bytes(modes.keys[key] for key in keys if modes.keys[key] and not tty_probes.discards_line(key))


def _line_ends(modes: Modes) -> bytes:
    ends = bytes(modes.keys[key] for key in (termios.VEOF, termios.VEOL) if modes.keys[key])
    if modes.input & termios.ICRNL and not modes.input & termios.IGNCR:
        ends += b"\r"
    return ends if modes.input & termios.INLCR else ends + b"\n"


def _discard_unread_lines(master: int) -> None:
    """gVisor looks at no key, not even Ctrl-C, while a finished line is unread. 20240729 has no tcflush."""
    with suppress(OSError):
        replica = os.open(ptys.replica_path(master), os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
        try:
            # Until it would block. An empty read is a typed Ctrl-D.
            for _ in range(_MAX_UNREAD_LINES):
                os.read(replica, MAX_LINE_CHARACTERS)
        finally:
            os.close(replica)


class Keyboard(Sink):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        # Never less than the unfinished line has. The kernel ignores an erase too many.
        self._line_length = 0
        self._holding = False

    def write(self, data: bytes) -> None:
        # These keys may split a tmux pane, whose size before that must be known.
        window_sizes.check()
        super().write(data)

    def _flush(self) -> None:
        if self._holding:
            return
        if self._waiting and self._fd is not None and slow_clock.would_stall_vim():
            self._holding = True
            loop.writers.pop(self._fd, None)
            loop.later(_HOLD_STEP_SECONDS, self._stop_holding)
            return
        super()._flush()

    def _stop_holding(self) -> None:
        self._holding = False
        self._flush()

    def _write(self, fd: int, data: bytearray) -> int:
        modes = get_modes(fd)
        keys = _discarding_keys(modes)
        found = re.search(b"[%s]" % re.escape(keys), data) if keys else None
        if not found or found.start():
            written = os.write(fd, data[: found.start() if found else None])
            self._count(data[:written], modes)
            return written
        if data[0] == modes.keys[termios.VKILL]:
            self._erase_line(fd, modes)
            return 1
        _discard_unread_lines(fd)
        self._erase_line(fd, modes)
        return os.write(fd, data[:1])

    def _count(self, typed: bytearray, modes: Modes) -> None:
        end = max((typed.rfind(key) for key in _line_ends(modes)), default=-1)
        line = typed[end + 1 :].translate(None, _CONTINUATION_BYTES if modes.input & IUTF8 else b"")
        self._line_length = min(len(line) + (self._line_length if end < 0 else 0), MAX_LINE_CHARACTERS)

    def _erase_line(self, fd: int, modes: Modes) -> None:
        """If the PTY fills up half way, the key stays in the queue and the rest is erased later."""
        while self._line_length:
            self._line_length -= os.write(fd, bytes([modes.keys[termios.VERASE]]) * self._line_length)
