"""How much of what sessions and checkpoints store is the same blocks, so that each is charged once."""

import heapq
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from runtimes.base.extents import device_extents
from runtimes.storage.pool import Pool
from runtimes.storage.volumes import VolumeFile


def repeated_bytes(pool: Pool, folders: Sequence[Path]) -> list[int]:
    """For each session's or checkpoint's folder, how much of what it stores an earlier one has too."""
    extents: list[list[tuple[int, int]]] = []
    for folder in folders:
        extents.append([])
        with suppress(FileNotFoundError), open(VolumeFile(pool, folder).pooled, "rb") as file:
            # What is still in the cache has no place on the device yet.
            extents[-1] = [extent for extent in device_extents(file.fileno()) if extent[0]]
    repeated, seen = repeated_in_extents(extents), set()
    for index, folder in enumerate(folders):
        for identity, size_bytes in _linked(folder):
            repeated[index] += size_bytes * (identity in seen)
            seen.add(identity)
    return repeated


def repeated_in_extents(files: Sequence[Sequence[tuple[int, int]]]) -> list[int]:
    """Given each file's offsets and lengths on a device, how much of each an earlier file covers."""
    repeated = [sum(length for _, length in extents) for extents in files]
    first_owners: dict[tuple[int, int], int] = {}
    for index, extents in enumerate(files):
        for offset, length in extents:
            first_owners.setdefault((offset, offset + length), index)
    waiting = sorted(first_owners, reverse=True)
    covering: list[tuple[int, int]] = []
    for start, end in pairwise(sorted({edge for extent in waiting for edge in extent})):
        while waiting and waiting[-1][0] <= start:
            extent = waiting.pop()
            heapq.heappush(covering, (first_owners[extent], extent[1]))
        while covering and covering[0][1] <= start:
            heapq.heappop(covering)
        if covering:
            repeated[covering[0][0]] -= end - start
    return repeated


def _linked(folder: Path) -> list[tuple[object, int]]:
    """What may be hard links, each with its size. An /input counts only as a whole."""
    found: list[tuple[object, int]] = []
    with suppress(FileNotFoundError):
        found.append(input_of(folder))
    with suppress(FileNotFoundError):
        found += [(each.inode(), each.stat().st_blocks * 512) for each in os.scandir(folder / "snapshot")]
    return found


def input_of(folder: Path) -> tuple[tuple[int, int], int]:
    return _survey(folder / "input", (folder / "input").stat().st_ctime_ns)


@lru_cache(4096)
def _survey(tree: Path, changed_at: int) -> tuple[tuple[int, int], int]:
    """An identity and a size. Cached, since each of a hundred copies may have a hundred thousand files."""
    files = [os.lstat(os.path.join(root, name)) for root, _, names in os.walk(tree) for name in names]
    inodes = frozenset(each.st_ino for each in files)
    return (len(inodes), hash(inodes)), sum(each.st_blocks * 512 for each in files)
