"""Disks with a hard size: ext4 in a sparse file, mounted only while a sandbox runs."""

import asyncio
import ctypes
import os
import shutil
from contextlib import suppress
from pathlib import Path

from runtimes import programs
from runtimes.contract import MIB, RuntimeFailure
from runtimes.storage.durable import sync_filesystem, sync_path

USER_ID = 1000
REPAIR_SECONDS = 600
# The folders at the top of a version 1 volume, and where a sandbox sees each.
DURABLE_FOLDERS = {"workspace": "/workspace", "home": "/home/user", "output": "/output"}

_libc = ctypes.CDLL(None, use_errno=True)


class Disk:
    def __init__(self, image: Path, mount_point: Path) -> None:
        self.image, self.mount_point = image, mount_point

    async def format(self, size_mb: int, *options: str | Path) -> None:
        # Under another name until it is whole, or a crash would leave a disk that never mounts.
        draft = self.image.with_suffix(".new")
        with open(draft, "wb") as file:
            file.truncate(size_mb * MIB)
        lazily = "lazy_itable_init=1,lazy_journal_init=1,nodiscard"
        await programs.run(["mkfs.ext4", "-qF", "-m0", "-b4096", "-i8192", "-E", lazily, *options, draft])
        draft.replace(self.image)

    async def mount(self, access: str = "rw") -> None:
        self.mount_point.mkdir(exist_ok=True)
        # `discard` gives the space of deleted files back to the host.
        options = f"{access},loop,nosuid,nodev,noatime,discard,noinit_itable,errors=remount-ro"
        await programs.run(["mount", "-t", "ext4", "-o", options, self.image, self.mount_point])

    async def flush(self) -> None:
        try:
            await asyncio.to_thread(sync_filesystem, self.mount_point)
        except OSError as error:
            raise RuntimeFailure(
                "The session's files could not be flushed. Is the host's disk full?"
            ) from error

    async def unmount(self) -> None:
        # The kernel lets go of a killed process's files a moment after the process has gone.
        for _ in range(500):
            if not os.path.ismount(self.mount_point):
                # A program that has made a mount namespace since holds a copy, and only this removes it.
                with suppress(OSError):
                    await asyncio.to_thread(self.mount_point.rmdir)
                return
            if await asyncio.to_thread(_libc.umount2, bytes(self.mount_point), 0):
                await asyncio.sleep(0.02)
        raise RuntimeFailure("The session's disk is still in use on the host.")


class Volume(Disk):
    """A session's durable files. The host fills it when it is made, and never writes into it again."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "volume-v1.ext4", folder / "volume")

    async def attach(self, size_mb: int) -> None:
        if not self.image.exists():
            await self._make(size_mb)
        await self.mount()
        if self.has_failed():
            await self.unmount()
            # Its status also tells of repairs that went well, so the mount after it is the test.
            with suppress(RuntimeFailure):
                await programs.run(["e2fsck", "-fy", self.image], seconds=REPAIR_SECONDS)
            await self.mount()
            if self.has_failed():
                raise RuntimeFailure("The session's volume has errors that could not be repaired.")

    def has_failed(self) -> bool:
        """Whether the kernel has counted an error in it since it was last checked."""
        with suppress(OSError):
            if os.path.ismount(self.mount_point):
                device = self.mount_point.stat().st_dev
                name = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve().name
                return int(Path(f"/sys/fs/ext4/{name}/errors_count").read_text()) > 0
        return False

    async def attach_to_read(self) -> None:
        try:
            await self.mount("ro")
        except RuntimeFailure:
            # After a power cut its journal must be replayed first, and a read-only device cannot do that.
            await self.mount()

    async def _make(self, size_mb: int) -> None:
        skeleton = self.image.with_name("skeleton")
        for name in DURABLE_FOLDERS:
            (skeleton / name).mkdir(parents=True, exist_ok=True)
            os.chmod(skeleton / name, 0o755)
            os.chown(skeleton / name, USER_ID, USER_ID)
        await self.format(size_mb, "-d", skeleton)
        shutil.rmtree(skeleton)
        await asyncio.to_thread(sync_path, self.image.parent)


class Scratch(Disk):
    """Bounds what a sandbox writes outside its volume. A snapshot copies that, so each run gets a new one."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "scratch.ext4", folder / "scratch")

    async def attach(self, size_mb: int) -> None:
        await self.format(size_mb, "-O", "^has_journal,^resize_inode", "-N", "16")
        await self.mount()
