"""A directory's names in byte order. A scan is kept for the next page, which would otherwise scan again.

As with readdir, a listing has each name that was there throughout, once, and may lack one made meanwhile.
Every first page replaces the scan, so no listing is served from one that is older than itself.
"""

import os
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from runtimes.guest.loop import loop
from runtimes.guest.memory import guard

# For all scans together. They count as the session's memory, so a small session keeps less.
MAX_BYTES, MAX_PART_OF_MEMORY, MAX_SCANS = 16 * 1024 * 1024, 16, 16
# What Python adds to each name in a list.
NAME_OVERHEAD_BYTES = 56
KEPT_SECONDS = 60

# A device and an inode.
Directory = tuple[int, int]


class Scan(NamedTuple):
    """The first names that come after `after`."""

    after: bytes
    names: list[bytes]
    reaches_end: bool
    size_bytes: int

    def covers(self, after: bytes) -> bool:
        return self.after <= after and (self.reaches_end or after < self.names[-1])


# The one that was used last is last.
_scans: dict[Directory, Scan] = {}
_used: set[Directory] = set()
_expiry_is_due = False


def _size_of(name: bytes) -> int:
    return len(name) + NAME_OVERHEAD_BYTES


def _scan(path: bytes, after: bytes, max_bytes: int) -> Scan:
    names: list[bytes] = []
    size_bytes, first_left_out = 0, None

    def sort_and_trim() -> None:
        nonlocal size_bytes, first_left_out
        names.sort()
        while size_bytes > max_bytes:
            first_left_out = names.pop()
            size_bytes -= _size_of(first_left_out)

    with os.scandir(path) as found:
        for entry in found:
            if entry.name > after and (first_left_out is None or entry.name < first_left_out):
                names.append(entry.name)
                size_bytes += _size_of(entry.name)
                if size_bytes > max_bytes * 5 // 4:
                    sort_and_trim()
    sort_and_trim()
    return Scan(after, names, first_left_out is None, size_bytes)


def _keep(directory: Directory, scan: Scan, max_bytes: int) -> None:
    global _expiry_is_due
    _scans[directory] = scan
    _used.add(directory)
    while len(_scans) > MAX_SCANS or sum(each.size_bytes for each in _scans.values()) > max_bytes:
        del _scans[next(iter(_scans))]
    if not _expiry_is_due:
        _expiry_is_due = True
        loop.later(KEPT_SECONDS, _expire)


def _expire() -> None:
    global _expiry_is_due
    for directory in _scans.keys() - _used:
        del _scans[directory]
    _used.clear()
    if _expiry_is_due := bool(_scans):
        loop.later(KEPT_SECONDS, _expire)


def names_after(path: bytes, after: bytes) -> Iterator[bytes]:
    # Opened for each page, so that a kept scan is of no use to an account that may not read the directory.
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    status = os.fstat(descriptor)
    os.close(descriptor)
    directory = status.st_dev, status.st_ino
    max_bytes = min(MAX_BYTES, guard.limit_bytes // MAX_PART_OF_MEMORY)
    while True:
        scan = _scans.pop(directory, None)
        if not (after and scan and scan.covers(after)):
            scan = _scan(path, after, max_bytes)
        _keep(directory, scan, max_bytes)
        for index in range(bisect_right(scan.names, after), len(scan.names)):
            # A scan can meet a name twice, if it is removed and made again.
            if scan.names[index] > after:
                yield (after := scan.names[index])
        if scan.reaches_end:
            del _scans[directory]
            return
