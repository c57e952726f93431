"""Moving bytes between file descriptors and a stream's lanes, as credit allows."""

import os
from collections.abc import Callable
from contextlib import suppress

from runtimes.channel.frames import CHUNK_BYTES
from runtimes.guest.loop import loop
from runtimes.guest.streams import Stream

# No pipe holds more, so a background job that never stops writing cannot keep its command from ending.
_MAX_LEFT_OVER_BYTES = 1024 * 1024
# A flood from a PTY comes in small reads, and each frame costs the host as much as a large one.
_FLOOD_BYTES, _MERGED_BYTES, _MERGE_SECONDS = 512, 64 * 1024, 0.02


class Source:
    """Reads a descriptor into a lane, and owns the descriptor."""

    def __init__(
        self, stream: Stream, lane: int, fd: int, on_end: Callable[[], object], *, merges: bool = False
    ) -> None:
        os.set_blocking(fd, False)
        self._stream, self._lane, self._fd, self._on_end = stream, lane, fd, on_end
        self._left_over: int | None = None
        self._discarding = False
        self._merging = bytearray() if merges else None
        self.ended = False
        stream.on_credit[lane] = self._on_credit
        loop.readers[fd] = self._read

    def drain(self) -> None:
        """The program has exited. Send what it left, and end without waiting for other writers."""
        self._left_over = _MAX_LEFT_OVER_BYTES
        self._on_credit()

    def discard(self) -> None:
        """Read on and drop it: closing would kill a background job with SIGPIPE at its next line."""
        if self._fd >= 0:
            self._discarding = True
            loop.readers[self._fd] = self._read
        self._end()

    def close(self) -> None:
        if self._fd >= 0:
            loop.readers.pop(self._fd, None)
            os.close(self._fd)
            self._fd = -1

    def _on_credit(self) -> None:
        if self._fd < 0 or self.ended:
            return
        loop.readers[self._fd] = self._read
        while self._left_over is not None and not self.ended and self._fd in loop.readers:
            self._read()

    def _read(self) -> None:
        credit = self._stream.outflow(self._lane).room - len(self._merging or b"")
        room = CHUNK_BYTES if self._discarding else min(CHUNK_BYTES, credit)
        if room <= 0:
            self._flush()
            del loop.readers[self._fd]
            return
        try:
            data = os.read(self._fd, room)
        except BlockingIOError:
            if self._left_over is not None:
                self.discard()
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            self._end()
        elif not self._discarding:
            self._send(data)
            if self._left_over is not None:
                self._left_over -= len(data)
                if self._left_over <= 0:
                    self.discard()

    def _send(self, data: bytes) -> None:
        if self._merging is None or not (self._merging or len(data) >= _FLOOD_BYTES):
            self._stream.send(self._lane, data)
            return
        if not self._merging:
            loop.later(_MERGE_SECONDS, self._flush)
        self._merging += data
        if len(self._merging) >= _MERGED_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._merging and self._stream.result is None:
            self._stream.send(self._lane, bytes(self._merging))
            self._merging.clear()

    def _end(self) -> None:
        self._flush()
        if not self.ended:
            self.ended = True
            self._on_end()


class Sink:
    """Writes a stream's input to a descriptor, and owns the descriptor. It holds input until `open`."""

    def __init__(self, stream: Stream, on_broken: Callable[[], object] = lambda: None) -> None:
        self._stream, self._on_broken = stream, on_broken
        self._fd: int | None = None
        self._waiting = bytearray()
        self._on_drained: Callable[[], object] | None = None
        self._closed = False

    def open(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._flush()

    def write(self, data: bytes) -> None:
        if self._closed:
            self._stream.consumed(len(data))
            return
        self._waiting += data
        self._flush()

    def when_drained(self, callback: Callable[[], object]) -> None:
        self._on_drained = callback
        self._flush()

    def close(self) -> None:
        self._closed = True
        if self._waiting:
            self._stream.consumed(len(self._waiting))
            self._waiting.clear()
        if self._fd is not None:
            loop.writers.pop(self._fd, None)
            os.close(self._fd)
            self._fd = None

    def _write(self, fd: int, data: bytearray) -> int:
        return os.write(fd, data)

    def _flush(self) -> None:
        if self._fd is None:
            return
        fd = self._fd
        try:
            with suppress(BlockingIOError):
                if self._waiting:
                    written = self._write(fd, self._waiting[:CHUNK_BYTES])
                    del self._waiting[:written]
                    self._stream.consumed(written)
        except OSError:
            self.close()
            self._on_broken()
        if self._waiting:
            loop.writers[fd] = self._flush
            return
        loop.writers.pop(fd, None)
        callback, self._on_drained = self._on_drained, None
        if callback:
            callback()
