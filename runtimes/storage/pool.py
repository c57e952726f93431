"""The pool that holds the volumes: XFS in one file, so that a copy of a volume shares its blocks.

XFS shuts down if its device fails a write, and would take every tenant's volume with it. So each block that
it can write to is really allocated on the host. It cannot shrink, so to give space back a file inside it, the
balloon, takes that space, and only the balloon's blocks are holes in the pool's file.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtimes.base import syscalls
from runtimes.base.disk_space import HOST_RESERVE_BYTES
from runtimes.base.durable import sync_path
from runtimes.base.extents import device_extents
from runtimes.base.sizes import MIB
from runtimes.base.tools import run_tool
from runtimes.storage import loop

FILE, FOLDER = "pool-v1.xfs", "pool"
# Free space kept in the pool even with nothing running, so that a start need not wait for it to grow.
HEADROOM_BYTES = 4096 * MIB
STEP_BYTES = 32 * MIB
# XFS grows by groups of the size that it was made with, and thousands of them would slow it.
GROUPS_IN_HOST_DISK, MIN_GROUP_BYTES = 64, 256 * MIB


def _free_bytes(path: Path) -> int:
    return shutil.disk_usage(path).free


class Pool:
    """Its calls block. They raise OSError or SetupError, and may be made from several processes."""

    def __init__(self, node_folder: Path) -> None:
        self._host, self._file = node_folder, node_folder / FILE
        self.mount_point = node_folder / FOLDER
        self.volumes, self._balloon = self.mount_point / "volumes", self.mount_point / "balloon"

    @property
    def exists(self) -> bool:
        return self._file.exists()

    @property
    def is_attached(self) -> bool:
        """False too once it has shut down."""
        return os.path.isdir(self.volumes)

    def free_bytes(self) -> int:
        return _free_bytes(self.mount_point)

    def available_bytes(self) -> int:
        """Its own free space, plus what it may still take from the host."""
        return self.free_bytes() + max(0, _free_bytes(self._host) - HOST_RESERVE_BYTES)

    def attach(self, headroom_bytes: int = HEADROOM_BYTES) -> None:
        self._host.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            if self.is_attached:
                return
            if not self.exists:
                self._create()
            # One that has shut down replays its log when it is mounted again.
            loop.unmount(self.mount_point)
            self._mount(self._file)
            self._punch_balloon_holes()
        self.balance(min(headroom_bytes, self.available_bytes() // 2))

    def detach(self, seconds: float = loop.UNMOUNT_SECONDS) -> None:
        """Raises OSError while a volume is in use."""
        if self._host.exists():
            with self._locked():
                loop.unmount(self.mount_point, seconds)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """For a process beside the node, or in place of it. The pool is left as it was found."""
        ours = self.exists and not self.is_attached
        if ours:
            self.attach(headroom_bytes=0)
        try:
            yield
        finally:
            if ours:
                self.detach()

    def reallocate(self) -> None:
        """`fstrim` makes holes of its free space."""
        with self._locked():
            status = self._file.stat()
            if (status.st_blocks + self._balloon.stat().st_blocks) * 512 < status.st_size:
                self._punch_balloon_holes()

    def balance(self, headroom_bytes: int) -> None:
        """Have about this much free, if the host has it. Allowances may rest on what it gives back."""
        shortfall = min(headroom_bytes, self.available_bytes()) - self.free_bytes()
        self.resize(int(shortfall / STEP_BYTES) * STEP_BYTES)

    def resize(self, by_bytes: int) -> None:
        """Take this much from the host or, if negative, give it back."""
        with self._locked():
            if by_bytes < 0:
                self._inflate(-by_bytes, self._file)
            elif by_bytes:
                self._extend(by_bytes - self._deflate(by_bytes))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with open(self._host / "pool.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _create(self) -> None:
        # Under another name until it is whole, or a crash would leave a pool that never mounts.
        draft = self._file.with_suffix(".new")
        loop.unmount(self.mount_point)
        draft.unlink(missing_ok=True)
        group_bytes = max(MIN_GROUP_BYTES, shutil.disk_usage(self._host).total // GROUPS_IN_HOST_DISK)
        draft.touch(0o600)
        os.truncate(draft, 2 * group_bytes // MIB * MIB)
        shape = ["-qK", "-m", "reflink=1,rmapbt=0", "-d", "agcount=2", "-l", "size=64m"]
        run_tool(["mkfs.xfs", *shape, draft], purpose="make the pool for volumes")
        self._mount(draft)
        try:
            self._balloon.touch()
            self._inflate((self.free_bytes() - STEP_BYTES) // MIB * MIB, draft)
            self.volumes.mkdir()
        finally:
            loop.unmount(self.mount_point)
        sync_path(draft)
        draft.rename(self._file)
        sync_path(self._host)

    def _mount(self, file: Path) -> None:
        self.mount_point.mkdir(exist_ok=True)
        # A copy of the data folder has the same UUID.
        run_tool(
            loop.mount_argv(file, self.mount_point, "xfs", "nouuid"), purpose="mount the pool of volumes"
        )
        loop.bypass_cache(self.mount_point)

    def _punch_balloon_holes(self) -> None:
        with open(self._file, "r+b") as file, open(self._balloon, "rb") as balloon:
            os.fsync(balloon.fileno())
            holes, end = sorted(device_extents(balloon.fileno())), 0
            for offset, length in holes:
                syscalls.punch_hole(file.fileno(), offset, length)
            for offset, length in [*holes, (self._file.stat().st_size, 0)]:
                if offset > end:
                    syscalls.allocate(file.fileno(), end, offset - end)
                end = offset + length
            os.fsync(file.fileno())

    def _inflate(self, size_bytes: int, path: Path) -> None:
        with open(path, "r+b") as file, open(self._balloon, "r+b") as balloon:
            start = self._balloon.stat().st_size
            syscalls.allocate(balloon.fileno(), start, size_bytes)
            # Otherwise after a power cut XFS would take the holes for free space.
            os.fsync(balloon.fileno())
            for offset, length in device_extents(balloon.fileno(), start):
                syscalls.punch_hole(file.fileno(), offset, length)

    def _deflate(self, max_bytes: int) -> int:
        with open(self._file, "r+b") as file, open(self._balloon, "r+b") as balloon:
            size = self._balloon.stat().st_size
            left = max(0, size - max_bytes)
            for offset, length in device_extents(balloon.fileno(), left):
                syscalls.allocate(file.fileno(), offset, length)
            os.fsync(file.fileno())
            balloon.truncate(left)
        return size - left

    def _extend(self, size_bytes: int) -> None:
        if size_bytes:
            with open(self._file, "r+b") as file:
                syscalls.allocate(file.fileno(), self._file.stat().st_size, size_bytes)
                os.fsync(file.fileno())
            loop.refresh_capacity(self.mount_point)
            run_tool(["xfs_growfs", "-d", self.mount_point], purpose="grow the pool of volumes")
