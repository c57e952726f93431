"""The files that a state is made from, and cutting them into chunks."""

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from runtimes.base.extents import data_extents, written_extents
from runtimes.bucket.manifests import MAX_CHUNK_BYTES, Entry, Piece
from runtimes.bucket.packs import Check

# A file is cut at multiples of its cell size, which doubles until the file has few enough cells.
MIN_CELL_BYTES, MAX_CELLS = 256 * 1024, 65_536
ZERO_BLOCK = bytes(4096)


@dataclass(frozen=True, slots=True)
class Source:
    """A file's first `status.st_size` bytes must stay as they are until the state is stored."""

    name: bytes
    # A path, or the descriptor of a file.
    location: bytes | int
    status: os.stat_result
    # It is never rewritten, so its size and time tell whether the base has it.
    settled: bool = False
    # For a clone in the pool: the descriptor of the one that the base was made from.
    earlier_clone: int | None = None

    @contextmanager
    def opened(self) -> Iterator[int]:
        location = self.location
        descriptor = os.dup(location) if isinstance(location, int) else os.open(location, os.O_NOFOLLOW)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def walk(path: Path, *, settled: bool = False) -> Iterator[Source]:
    """A file, a link or a whole folder, under its own name. No link is followed."""
    waiting = [(os.fsencode(path.name), bytes(path))]
    while waiting:
        name, location = waiting.pop()
        status = os.lstat(location)
        yield Source(name, location, status, settled)
        if stat.S_ISDIR(status.st_mode):
            children = sorted(os.listdir(location), reverse=True)
            waiting += [(name + b"/" + child, location + b"/" + child) for child in children]


def entry_of(source: Source, earlier: Entry | None, check: Check) -> Entry:
    """`earlier` is the base's entry of that name."""
    status = source.status
    entry = Entry(source.name, "folder", status.st_mode & 0o777, status.st_mtime_ns)
    if stat.S_ISLNK(status.st_mode):
        assert isinstance(source.location, bytes)
        entry.kind, entry.target = "link", os.readlink(source.location)
    elif not stat.S_ISDIR(status.st_mode):
        entry.kind, entry.size = "file", status.st_size
        earlier = earlier if earlier and (earlier.kind, earlier.size) == ("file", entry.size) else None
        if earlier and source.settled and earlier.mtime_ns == entry.mtime_ns:
            entry.pieces = earlier.pieces
        elif entry.size:
            with source.opened() as file:
                entry.pieces = list(_pieces(source, file, earlier, check))
    return entry


def read(file: int, offset: int, size: int) -> bytes:
    if len(data := os.pread(file, size, offset)) != size:
        raise OSError("A file was cut short while it was read.")
    return data


def _pieces(source: Source, file: int, earlier: Entry | None, check: Check) -> Iterator[Piece]:
    size, cell_bytes = source.status.st_size, MIN_CELL_BYTES
    while size > cell_bytes * MAX_CELLS and cell_bytes < MAX_CHUNK_BYTES:
        cell_bytes *= 2
    known: dict[int, Piece] = {}
    if earlier and source.earlier_clone is not None:
        # While both clones are open, a block that they have in the same place holds the same bytes.
        then, now = _blocks(source.earlier_clone, cell_bytes), _blocks(file, cell_bytes)
        known = {
            cell: each for each in earlier.pieces if then[cell := each.offset // cell_bytes] == now[cell]
        }
    for cell in _cells_with_data(file, size, cell_bytes):
        check()
        start = cell * cell_bytes
        if piece := known.get(cell) or _piece(start, read(file, start, min(cell_bytes, size - start))):
            yield piece


def _cells_with_data(file: int, size: int, cell_bytes: int) -> Iterator[int]:
    first = 0
    for offset, length in data_extents(file):
        end = -(-min(offset + length, size) // cell_bytes)
        yield from range(max(first, offset // cell_bytes), end)
        first = end


def _blocks(file: int, cell_bytes: int) -> defaultdict[int, list[tuple[int, int, int]]]:
    """For each cell: where its runs of blocks begin and end in the file, and how far off on the device."""
    cells: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for offset, on_device, length in written_extents(file):
        for cell in range(offset // cell_bytes, -(-(offset + length) // cell_bytes)):
            start, end = max(offset, cell * cell_bytes), min(offset + length, (cell + 1) * cell_bytes)
            cells[cell].append((start, end, on_device - offset))
    return cells


def data_runs(data: bytes) -> list[tuple[int, int]]:
    """Where each run of blocks that are not all zeros begins and ends."""
    runs: list[tuple[int, int]] = []
    for start in range(0, len(data), len(ZERO_BLOCK)):
        end = min(start + len(ZERO_BLOCK), len(data))
        if not data.startswith(ZERO_BLOCK[: end - start], start):
            runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
    return runs


def _piece(offset: int, cell: bytes) -> Piece | None:
    if not (runs := data_runs(cell)):
        return None
    start, end = runs[0][0], runs[-1][1]
    return Piece(offset + start, end - start, hashlib.sha256(cell[start:end]).digest())
