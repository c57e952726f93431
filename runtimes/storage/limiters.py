"""Holds a running volume to its allowance. The sizes here are those at the last `measure`."""

import os
from pathlib import Path

from runtimes.base import syscalls
from runtimes.base.durable import sync_filesystem
from runtimes.base.extents import device_extents
from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.storage import writers
from runtimes.storage.volumes import Volume

BALLOON = "balloon"
BLOCK_BYTES = 4096
# What a virtual machine can write between two checks.
OVERSHOOT_BYTES = 256 * MIB


class Limiter:
    is_mounted = False
    # What its tenant is charged for.
    size = 0
    allowance = 0
    most = 0
    owed = 0
    # False while nothing but holding the sandbox can stop its writes.
    refuses_writes = False

    def __init__(self, file: Path) -> None:
        self.file = file

    def measure(self) -> None:
        raise NotImplementedError

    def change(self, by_bytes: int) -> None:
        """Raise or lower the allowance. It may block."""
        raise NotImplementedError

    def tmp_bytes(self) -> int:
        """What a snapshot copies out of the volume."""
        return 0

    def hold(self, held: bool) -> None:
        """Stop it at once, where freezing would first ask the guest."""

    def write_back(self) -> None:
        """Write out what the host caches of it."""


class MountedLimiter(Limiter):
    """A file that no sandbox sees, the balloon, takes the blocks that the volume may not write to.

    ext4's `reserved_clusters` would only limit how many are in use. A loop that writes and deletes would
    still touch new blocks faster than the old ones are discarded.
    """

    is_mounted = True

    def __init__(self, volume: Volume) -> None:
        super().__init__(volume.file.path)
        self._mount_point, self._balloon = volume.mount_point, volume.mount_point / BALLOON
        self.change(0)

    def measure(self) -> None:
        balloon = self._balloon.stat().st_size if self.refuses_writes else 0
        inside, status = os.statvfs(self._mount_point), self.file.stat()
        allocated = status.st_blocks * 512
        self.size = max(allocated, (inside.f_blocks - inside.f_bfree) * inside.f_frsize - balloon)
        self.allowance = inside.f_bavail * inside.f_frsize
        self.most = self.allowance + balloon
        self.owed = max(0, status.st_size - self.most - allocated)

    def change(self, by_bytes: int) -> None:
        try:
            balloon = os.open(self._balloon, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError:
            # A volume from an earlier release may have no inode left for it.
            return
        try:
            self.refuses_writes, size = True, os.fstat(balloon).st_size
            wanted = max(0, size - by_bytes) // BLOCK_BYTES * BLOCK_BYTES
            if wanted < size:
                os.ftruncate(balloon, wanted)
            elif wanted > size:
                self._inflate(balloon, size, wanted - size)
        finally:
            os.close(balloon)

    def tmp_bytes(self) -> int:
        return allocated_bytes(self._mount_point / "tmp")

    def write_back(self) -> None:
        sync_filesystem(self._mount_point)

    def _inflate(self, balloon: int, start: int, size_bytes: int) -> None:
        try:
            syscalls.allocate(balloon, start, size_bytes)
        finally:
            # ext4 skips discards when it is short of space, and these blocks would stay taken in the pool.
            with open(self.file, "r+b") as file:
                for offset, length in device_extents(balloon, start):
                    syscalls.punch_hole(file.fileno(), offset, length)


class DirectLimiter(Limiter):
    """A virtual machine's kernel can write anywhere in the file, so the host measures it and stops it."""

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self._limit = file.stat().st_blocks * 512

    def measure(self) -> None:
        status = self.file.stat()
        self.size = status.st_blocks * 512
        self.most = max(0, status.st_size - self.size)
        self.allowance = min(self.most, max(0, self._limit - self.size))
        self.owed = min(OVERSHOOT_BYTES, self.most - self.allowance)
        self.refuses_writes = self.allowance == self.most
        writers.stop_with_node(self.file, not self.refuses_writes)

    def change(self, by_bytes: int) -> None:
        self._limit = self.size + self.allowance + by_bytes

    def hold(self, held: bool) -> None:
        writers.hold(self.file, held)


def limiter_for(volume: Volume) -> Limiter | None:
    """None for a driver that keeps its files elsewhere."""
    if os.path.ismount(volume.mount_point):
        return MountedLimiter(volume)
    return DirectLimiter(volume.file.path) if volume.file.path.exists() else None
