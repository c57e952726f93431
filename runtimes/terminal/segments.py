"""A terminal's files: numbered segments, each a checkpoint followed by output and resizes.

The newest segment alone rebuilds the screen. All of them together are the recording.
"""

import json
import os
import struct
import time
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from runtimes.base import disk_space

MAGIC = b"stockade-terminal 1\n"
SIZE = struct.Struct("<HH")

_CHECKSUM = struct.Struct("<I")
_FIELDS = struct.Struct("<BQQIH")  # Kind, Unix milliseconds, raw offset, lengths of payload and parser state.


class UnreadableTerminal(OSError):
    """The folder holds no whole checkpoint in a format that this version knows."""


class Kind(IntEnum):
    HEADER = 1
    CHECKPOINT = 2
    OUTPUT = 3
    RESIZE = 4


class Record(NamedTuple):
    kind: int
    at_ms: int
    raw_offset: int
    payload: bytes
    parser_state: bytes


@dataclass(frozen=True)
class Header:
    cols: int
    rows: int
    limit_bytes: int
    follows_gap: bool  # Output before this segment was lost, so a player needs its checkpoint.


def encode(kind: Kind, payload: bytes, raw_offset: int = 0, parser_state: bytes = b"") -> bytes:
    fields = _FIELDS.pack(kind, time.time_ns() // 1_000_000, raw_offset, len(payload), len(parser_state))
    body = fields + payload + parser_state
    return _CHECKSUM.pack(zlib.crc32(body)) + body


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number:010}.segment"


def segment_numbers(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob("[0-9]" * 10 + ".segment"))


class Segment:
    """One segment as it stood when it was read."""

    def __init__(self, folder: Path, number: int) -> None:
        path = segment_path(folder, number)
        self.number = number
        self._data = path.read_bytes()
        self.whole_bytes = len(MAGIC)
        header, checkpoint = self._next(), self._next()
        if not (self._data.startswith(MAGIC) and header and checkpoint):
            raise UnreadableTerminal(f"{path} is damaged or was written by a newer version.")
        self.header = Header(**json.loads(header.payload))
        self.checkpoint = checkpoint
        self.checkpoint_bytes = self.whole_bytes

    def tail(self) -> Iterator[Record]:
        """The records after the checkpoint, up to the first torn one."""
        return iter(self._next, None)

    @property
    def read_to_end(self) -> bool:
        return self.whole_bytes == len(self._data)

    def _next(self) -> Record | None:
        data, fields_at = self._data, self.whole_bytes + _CHECKSUM.size
        payload_at = fields_at + _FIELDS.size
        if payload_at > len(data):
            return None
        kind, at_ms, raw_offset, payload_bytes, state_bytes = _FIELDS.unpack_from(data, fields_at)
        state_at = payload_at + payload_bytes
        end = state_at + state_bytes
        if end > len(data) or _CHECKSUM.unpack_from(data, self.whole_bytes)[0] != zlib.crc32(
            data[fields_at:end]
        ):
            return None
        self.whole_bytes = end
        return Record(kind, at_ms, raw_offset, data[payload_at:state_at], data[state_at:end])


def newest_segment(folder: Path) -> Segment:
    for number in reversed(segment_numbers(folder)):
        with suppress(UnreadableTerminal):
            return Segment(folder, number)
    raise UnreadableTerminal(f"{folder} holds no terminal that this version can read.")


class SegmentWriter:
    """Appends to the newest segment, and deletes the oldest to stay within the limit."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder, self.limit_bytes = folder, limit_bytes
        numbers = segment_numbers(folder)
        self._number = numbers[-1] if numbers else 0
        self._sizes = deque((number, segment_path(folder, number).stat().st_size) for number in numbers)
        self._total_bytes = sum(size for _, size in self._sizes)
        self._file: BinaryIO | None = None

    @property
    def is_open(self) -> bool:
        """False after a failed write, until the next checkpoint: a record behind a torn one is lost."""
        return self._file is not None

    def resume(self, segment: Segment) -> None:
        """Go on with a segment that was read to its end, if it is the newest and undamaged."""
        if segment.number == self._number and segment.read_to_end:
            self._file = segment_path(self.folder, segment.number).open("ab", buffering=0)

    def start_segment(self, cols: int, rows: int, records: bytes) -> None:
        """`records` begin with a checkpoint."""
        header = Header(cols, rows, self.limit_bytes, follows_gap=not self.is_open)
        data = MAGIC + encode(Kind.HEADER, json.dumps(asdict(header)).encode()) + records
        self.close()
        # Renamed into place so that neither a reader nor a restart meets half a checkpoint.
        unfinished = self.folder / "segment.new"
        self._file = open(unfinished, "wb", buffering=0, opener=_open_private)  # noqa: SIM115
        try:
            self._write(data)
            unfinished.rename(segment_path(self.folder, self._number + 1))
        except OSError:
            self.close()
            raise
        self._number += 1
        self._sizes.append((self._number, 0))
        self._account(len(data))

    def append(self, record: bytes) -> None:
        try:
            self._write(record)
        except OSError:
            self.close()
            raise
        self._account(len(record))

    def sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with suppress(OSError):
                file.close()

    def _write(self, data: bytes) -> None:
        assert self._file
        disk_space.require_room(self.folder, len(data))
        while data:
            data = data[self._file.write(data) :]

    def _account(self, added_bytes: int) -> None:
        self._sizes[-1] = (self._number, self._sizes[-1][1] + added_bytes)
        self._total_bytes += added_bytes
        while self._total_bytes > self.limit_bytes and len(self._sizes) > 1:
            number, size = self._sizes[0]
            segment_path(self.folder, number).unlink(missing_ok=True)
            self._sizes.popleft()
            self._total_bytes -= size


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
