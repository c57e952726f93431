"""The bounded collector: what a session's commands wrote, with the start and the end of each kept.

Format 1: each stream is a run of files named `<command>.<lane>.<offset of its first byte>`.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

from runtimes.base import disk_space
from runtimes.base.durable import sync_path

log = logging.getLogger(__name__)


class OutputLog:
    """One stream of one command. Past `limit_bytes` it drops from the middle."""

    def __init__(self, prefix: Path, limit_bytes: int) -> None:
        self._prefix = prefix
        self._limit_bytes = limit_bytes
        self._segment_bytes = limit_bytes // 32
        self._segments: list[list[int]] = []  # [offset, size], in order
        self.size = 0
        self.total = 0

    def found(self, offset: int, size: int) -> None:
        """Take on a file that is already on disk."""
        self._segments = sorted([*self._segments, [offset, size]])
        self.size += size
        self.total = max(self.total, offset + size)

    def append(self, offset: int, data: bytes) -> None:
        self.total = offset + len(data)
        try:
            disk_space.require_room(self._prefix.parent, len(data))
            while data:
                written = self._write(offset, data)
                offset, data = offset + written, data[written:]
        except OSError as error:
            # What could not be stored becomes a gap. The command is not to blame, and goes on.
            log.warning("Cannot store a command's output: %s", error)
        while self.size > self._limit_bytes and self.shrink():
            pass

    def _write(self, offset: int, data: bytes) -> int:
        last = self._segments[-1] if self._segments else None
        if last is None or sum(last) != offset or last[1] >= self._segment_bytes:
            last = [offset, 0]
        descriptor = os.open(self._path(last[0]), os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            written = os.pwrite(descriptor, data[: self._segment_bytes - last[1]], last[1])
        finally:
            os.close(descriptor)
        if not last[1]:
            self._segments.append(last)
        last[1] += written
        self.size += written
        return written

    def shrink(self) -> bool:
        """Drop the middle file. The last one stays, since it tells a restarted node where to go on."""
        if len(self._segments) < 2:
            return False
        self._drop((len(self._segments) - 1) // 2)
        return True

    def erase(self) -> None:
        while self._segments:
            self._drop(-1)

    def _drop(self, index: int) -> None:
        offset, size = self._segments.pop(index)
        self.size -= size
        self._path(offset).unlink(missing_ok=True)

    def next_kept(self, offset: int) -> int:
        """The first offset from here on whose byte is kept, or else the end."""
        later = (max(start, offset) for start, size in self._segments if start + size > offset)
        return next(later, max(self.total, offset))

    def read(self, offset: int, limit: int) -> bytes:
        """The bytes from an offset, up to the limit, the end or a gap."""
        data = b""
        for start, size in self._segments:
            position = offset + len(data)
            if start <= position < start + size and len(data) < limit:
                with suppress(OSError), open(self._path(start), "rb") as file:
                    file.seek(position - start)
                    data += file.read(min(limit - len(data), start + size - position))
        return data

    def head_and_tail(self, limit: int) -> tuple[bytes, bytes]:
        """At most `limit` bytes in all. The tail is empty if the head is everything."""
        head = self.read(0, limit if self.total <= limit else limit // 2)
        tail_from = self.total
        for start, size in reversed(self._segments):
            if start + size == tail_from:
                tail_from = start
        tail_from = max(tail_from, len(head), self.total - limit // 2)
        return head, self.read(tail_from, limit // 2)

    def paths(self) -> list[Path]:
        return [self._path(offset) for offset, _ in list(self._segments)]

    def sync(self) -> None:
        for path in self.paths():
            with suppress(OSError):
                sync_path(path)

    def _path(self, offset: int) -> Path:
        return self._prefix.with_name(f"{self._prefix.name}.{offset}")
