"""Space that is set aside, so that deletions can be recorded when another program has filled the disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from runtimes.base import syscalls
from runtimes.base.disk_space import DATABASE_RESERVE_BYTES
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB, allocated_bytes

SIZE_BYTES, STEP_BYTES = 32 * MIB, MIB
# SQLite's files, and how much each can grow on a full disk. No other program can take this space.
GROWTH_BYTES = {"": 16 * MIB, "-wal": 16 * MIB, "-shm": MIB}


class Ballast:
    def __init__(self, layout: Layout) -> None:
        self._folder, self._file, self._database = layout.node, layout.node / "ballast", layout.database

    def release(self) -> None:
        """For the node's own records. One step at a time, since what filled the disk may take that too."""
        if shutil.disk_usage(self._folder).free < STEP_BYTES and (size := allocated_bytes(self._file)):
            os.truncate(self._file, max(0, size - STEP_BYTES))

    def refill(self) -> None:
        """Not for a process that uses the database: closing one of its files would drop SQLite's locks."""
        for suffix, growth_bytes in GROWTH_BYTES.items():
            with suppress(OSError):
                _keep_ahead(Path(f"{self._database}{suffix}"), growth_bytes)
        has_room = shutil.disk_usage(self._folder).free > DATABASE_RESERVE_BYTES + SIZE_BYTES
        if has_room and allocated_bytes(self._file) < SIZE_BYTES:
            with suppress(OSError), open(self._file, "ab") as file:
                syscalls.allocate(file.fileno(), 0, SIZE_BYTES)


def _keep_ahead(path: Path, growth_bytes: int) -> None:
    status = path.lstat()
    if status.st_blocks * 512 < status.st_size + growth_bytes // 2:
        # The file is not root's.
        descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            syscalls.preallocate(descriptor, status.st_size + growth_bytes)
        finally:
            os.close(descriptor)
