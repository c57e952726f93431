"""Which parts of a file hold data, and where they lie."""

import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from runtimes.base import syscalls

_FIEMAP, _BATCH, _UNWRITTEN, _SHARED = 0xC020660B, 256, 0x800, 0x2000
_CLONE_RANGE = 0x4020940D
_HEADER, _EXTENT = struct.Struct("=QQIIII"), struct.Struct("=QQQ16xI12x")


def data_extents(descriptor: int) -> Iterator[tuple[int, int]]:
    """The offset and length of each part that is not a hole."""
    end, size = 0, os.fstat(descriptor).st_size
    while end < size:
        try:
            start = os.lseek(descriptor, end, syscalls.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = min(os.lseek(descriptor, start, syscalls.SEEK_HOLE), size)
        if start < end:
            yield start, end - start


def data_pieces(descriptor: int, max_bytes: int) -> Iterator[tuple[int, bytes]]:
    """The offset and content of everything that is not a hole."""
    for offset, length in data_extents(descriptor):
        for start in range(offset, offset + length, max_bytes):
            yield start, os.pread(descriptor, min(max_bytes, offset + length - start), start)


def device_extents(descriptor: int, start: int = 0) -> Iterator[tuple[int, int]]:
    """The offset and length, on its filesystem's device, of each part of a file from `start` on."""
    return ((offset, length) for _, offset, length, _ in _mapped_extents(descriptor, start))


def written_extents(descriptor: int) -> Iterator[tuple[int, int, int]]:
    """For each part of a flushed file that holds data: its offset, that on the device, and its length."""
    return (extent[:3] for extent in _mapped_extents(descriptor, 0) if not extent[3] & _UNWRITTEN)


def clone_range(source: int, source_offset: int, target: int, offset: int, length: int) -> None:
    """Have the target share these blocks of the source."""
    fcntl.ioctl(target, _CLONE_RANGE, struct.pack("=qQQQ", source, source_offset, length, offset))


def shared_bytes(path: Path) -> int:
    """How much of a file is in blocks that another file has too."""
    with open(path, "rb") as file:
        return sum(length for *_, length, flags in _mapped_extents(file.fileno(), 0) if flags & _SHARED)


def _mapped_extents(descriptor: int, start: int) -> Iterator[tuple[int, int, int, int]]:
    while True:
        buffer = bytearray(_HEADER.pack(start, 2**62, 0, 0, _BATCH, 0)) + bytes(_BATCH * _EXTENT.size)
        fcntl.ioctl(descriptor, _FIEMAP, buffer)
        count = _HEADER.unpack_from(buffer)[3]
        if not count:
            return
        found = buffer[_HEADER.size :][: count * _EXTENT.size]
        for in_file, on_device, length, flags in _EXTENT.iter_unpack(found):
            before = max(0, start - in_file)
            yield in_file + before, on_device + before, length - before, flags
            start = in_file + length
