"""Finding the blocks that a volume shares with those that are in the backup already."""

import os
import resource
from bisect import bisect_right
from collections import defaultdict
from contextlib import ExitStack
from typing import NamedTuple

from runtimes.base.extents import written_extents

# For each earlier volume, by its name: the offset, the length, and the offset in that volume.
Shared = dict[str, list[tuple[int, int, int]]]


class _Stored(NamedTuple):
    on_device: int
    length: int
    name: str
    in_file: int


class StoredBlocks(ExitStack):
    """It takes clones in the pool that nothing writes to, and compares where their blocks lie."""

    def __init__(self) -> None:
        super().__init__()
        self._stored: list[_Stored] = []
        # It keeps a file open for each checkpoint.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def split(self, name: str, clone: int, *, remember: bool) -> tuple[list[tuple[int, int]], Shared]:
        """The offset and length of each part that must be stored, and where the rest is."""
        new: list[_Stored] = []
        shared: Shared = defaultdict(list)
        for in_file, start, length in written_extents(clone):
            end, shift = start + length, in_file - start
            index = bisect_right(self._stored, start, key=lambda each: each.on_device + each.length)
            while start < end:
                known = self._stored[index] if index < len(self._stored) else None
                if known and known.on_device <= start:
                    stop = min(end, known.on_device + known.length)
                    there = known.in_file + start - known.on_device
                    shared[known.name].append((start + shift, stop - start, there))
                    index += 1
                else:
                    stop = min(end, known.on_device) if known else end
                    new.append(_Stored(start, stop - start, name, start + shift))
                start = stop
        if remember and new:
            # While it is open, the pool cannot give these blocks to other data.
            self.callback(os.close, os.dup(clone))
            self._stored = sorted(self._stored + new)
        return [(each.in_file, each.length) for each in new], shared
