"""A session's volume: ext4 of a hard size, in a sparse file in the pool."""

import asyncio
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from runtimes.base import programs
from runtimes.base.durable import sync_filesystem, sync_path
from runtimes.base.errors import RuntimeFailure
from runtimes.base.extents import data_pieces
from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.base.waiting import uninterruptible
from runtimes.storage import loop
from runtimes.storage.pool import Pool

USER_ID = 1000
REPAIR_SECONDS = 600
# The folders at the top of a volume that a sandbox sees as they are, and where.
DURABLE_FOLDERS = {"workspace": "/workspace", "home": "/home/user", "output": "/output"}
# In the session's folder: a volume that is yet to enter the pool. Version 1 had no root filesystem in it.
VERSION_1, VERSION_2 = "volume-v1.ext4", "volume-v2.ext4"
_FICLONE = 0x40049409
_INCOMPATIBLE_FEATURES_AT, _NEEDS_RECOVERY = 1024 + 0x60, 0x4
_COPY_BYTES, _COPY_HEADROOM_BYTES = 16 * MIB, 512 * MIB


class VolumeFile:
    """A volume's file. One from an earlier release or a backup is moved into the pool on first use."""

    def __init__(self, pool: Pool, folder: Path) -> None:
        self._pool, self._folder = pool, folder
        self.pooled = pool.volumes / f"{folder.name}.ext4"
        self._draft = self.pooled.with_suffix(".new")

    @property
    def _unpooled(self) -> Path | None:
        return next(filter(Path.exists, (self._folder / VERSION_2, self._folder / VERSION_1)), None)

    @property
    def path(self) -> Path:
        return self.pooled if self.pooled.exists() else self._unpooled or self.pooled

    async def ensure(self, size_mb: int, *, features: str = "", host_mounts: bool) -> None:
        """The host's tools never read a filesystem that a guest's kernel wrote, so that guest grows it."""
        if not self._pool.is_attached:
            await asyncio.to_thread(self._pool.attach)
        unpooled = self._unpooled
        if not self.pooled.exists():
            with self._drafting():
                await (self._import(unpooled, host_mounts) if unpooled else self._format(size_mb, features))
            await asyncio.to_thread(sync_path, self._pool.volumes)
        if unpooled:
            await asyncio.to_thread(unpooled.unlink)

    async def replace_with(self, source: "VolumeFile", *, host_mounts: bool) -> None:
        """Become a copy, in one step. It shares the blocks of a source that is in the pool."""
        if not self._pool.is_attached:
            await asyncio.to_thread(self._pool.attach)
        if not source.path.exists():
            raise RuntimeFailure("There is no volume to copy.")
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._drafting():
            if source.pooled.exists():
                await uninterruptible(asyncio.to_thread(self._reflink, source.pooled))
            else:
                # It stays where it is, since a sandbox from an earlier release may be running on it.
                await self._import(source.path, host_mounts)

    def extend(self, size_mb: int) -> None:
        """For a guest that grows the filesystem as it boots."""
        if self.pooled.stat().st_size < size_mb * MIB:
            os.truncate(self.pooled, size_mb * MIB)
            sync_path(self.pooled)

    async def grow(self, size_mb: int) -> None:
        """While it is not mounted: growing it online takes CAP_SYS_RESOURCE, which root may lack."""
        if self.pooled.stat().st_size >= size_mb * MIB:
            return
        # On a clone, since a crash in resize2fs can leave a filesystem that nothing repairs.
        with self._drafting():
            await uninterruptible(asyncio.to_thread(self._reflink, self.pooled))
            os.truncate(self._draft, size_mb * MIB)
            await _fill_file(self._draft)
            await asyncio.to_thread(sync_path, self._draft)
        await asyncio.to_thread(sync_path, self._pool.volumes)

    @contextmanager
    def _drafting(self) -> Iterator[None]:
        """Under another name until it is whole, or a crash would leave a volume that never mounts."""
        try:
            yield
            self._draft.replace(self.pooled)
        finally:
            self._draft.unlink(missing_ok=True)

    def _reflink(self, source: Path) -> None:
        # It needs no sync of its own: XFS logs it before the rename that follows.
        with open(source, "rb") as original, open(self._draft, "wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())

    async def _import(self, source: Path, host_mounts: bool) -> None:
        await self._copy_in(source)
        if self._enlarge(source) and host_mounts:
            await _fill_file(self._draft)
        await asyncio.to_thread(sync_path, self._draft)

    async def _format(self, size_mb: int, features: str) -> None:
        with open(self._draft, "wb") as file:
            file.truncate(size_mb * MIB)
        lazy_init = "lazy_itable_init=1,lazy_journal_init=1,nodiscard"
        options = [
            "-qF",
            "-m0",
            "-b4096",
            "-i8192",
            "-I256",
            "-E",
            lazy_init,
            *(["-O", features] if features else []),
        ]
        with tempfile.TemporaryDirectory() as skeleton:
            for name in DURABLE_FOLDERS:
                (folder := Path(skeleton, name)).mkdir()
                folder.chmod(0o755)
                os.chown(folder, USER_ID, USER_ID)
            await programs.run(["mkfs.ext4", *options, "-d", skeleton, self._draft])

    async def _copy_in(self, source: Path) -> None:
        if (needed := allocated_bytes(source) + _COPY_HEADROOM_BYTES) > self._pool.available_bytes():
            raise RuntimeFailure(
                f"Moving its volume into the pool needs {needed // MIB} MB free on the host."
            )
        with open(source, "rb") as original, open(self._draft, "wb") as copy:
            copy.truncate(source.stat().st_size)
            pieces = data_pieces(original.fileno(), _COPY_BYTES)
            covered_bytes = 0

            def copy_chunk() -> bool:
                nonlocal covered_bytes
                # Ahead of the copy, since the pool's own free space is promised to running volumes.
                if covered_bytes < _COPY_BYTES:
                    covered_bytes += _COPY_HEADROOM_BYTES // 2
                    self._pool.balance(self._pool.free_bytes() + covered_bytes)
                if piece := next(pieces, None):
                    copy.seek(piece[0])
                    covered_bytes -= copy.write(piece[1])
                return piece is not None

            while await uninterruptible(asyncio.to_thread(copy_chunk)):
                pass

    def _enlarge(self, source: Path) -> bool:
        """Beside a version 1 volume, the root filesystem had as much room again."""
        if source.name == VERSION_1:
            os.truncate(self._draft, 2 * source.stat().st_size)
        return source.name == VERSION_1

    @contextmanager
    def clone(self) -> Iterator[IO[bytes]]:
        """An unnamed point-in-time copy, which shares the volume's blocks."""
        with open(self.pooled, "rb") as original, tempfile.TemporaryFile(dir=self._pool.volumes) as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
            yield copy

    def needs_recovery(self) -> bool:
        """Whether it was copied, or its host stopped, while it was mounted."""
        with open(self.path, "rb") as file:
            return bool(os.pread(file.fileno(), 1, _INCOMPATIBLE_FEATURES_AT)[0] & _NEEDS_RECOVERY)

    def erase(self) -> None:
        if self._pool.exists:
            self._pool.attach()
            for path in (self.pooled, self._draft):
                path.unlink(missing_ok=True)
            # Otherwise a power cut could bring back the volume of a session that is recorded as deleted.
            sync_path(self._pool.volumes)


async def repair(image: Path) -> None:
    # e2fsck also exits non-zero after a successful repair, so the next step is the real check.
    with suppress(RuntimeFailure):
        await programs.run(["e2fsck", "-fy", image], seconds=REPAIR_SECONDS)


async def _fill_file(image: Path) -> None:
    """Grow the filesystem to the size of its file."""
    await repair(image)
    await programs.run(["resize2fs", "-f", image], seconds=REPAIR_SECONDS)


class Volume:
    """A volume as the host mounts it, which it does only while a sandbox runs or its files are read."""

    def __init__(self, pool: Pool, folder: Path) -> None:
        self.file, self.mount_point = VolumeFile(pool, folder), folder / "volume"

    async def attach(self, size_mb: int) -> None:
        await self.file.ensure(size_mb, host_mounts=True)
        await self.file.grow(size_mb)
        await self._mount()
        if self.has_failed():
            await self.unmount()
            await repair(self.file.path)
            await self._mount()
            if self.has_failed():
                raise RuntimeFailure("The session's volume has errors that could not be repaired.")

    async def attach_read_only(self) -> None:
        try:
            await self._mount("ro")
        except RuntimeFailure:
            # After a power cut its journal must be replayed first, and a read-only device cannot do that.
            await self._mount()

    async def recover(self, scratch: str) -> None:
        """Replay its journal, which each of its copies would otherwise do, and remove a folder of it."""
        if self.file.needs_recovery():
            await self._mount()
            try:
                await asyncio.to_thread(shutil.rmtree, self.mount_point / scratch, ignore_errors=True)
            finally:
                await self.unmount()

    async def _mount(self, access: str = "rw") -> None:
        self.mount_point.mkdir(exist_ok=True)
        # `discard` gives the space of deleted files back to the pool.
        options = f"{access},discard,noinit_itable,errors=remount-ro"
        await programs.run(loop.mount_argv(self.file.path, self.mount_point, "ext4", options))

    async def flush(self) -> None:
        try:
            await asyncio.to_thread(sync_filesystem, self.mount_point)
        except OSError as error:
            raise RuntimeFailure(
                "The session's files could not be flushed. Is the host's disk full?"
            ) from error

    async def unmount(self) -> None:
        try:
            await asyncio.to_thread(loop.unmount, self.mount_point)
        except OSError as error:
            raise RuntimeFailure("The session's disk is still in use on the host.") from error

    def has_failed(self) -> bool:
        """Whether the kernel has counted an error in it since it was last checked."""
        with suppress(OSError):
            if os.path.ismount(self.mount_point):
                return int(self._setting("errors_count").read_text()) > 0
        return False

    @contextmanager
    def using_reserved_blocks(self) -> Iterator[None]:
        """Frees ext4's reserved blocks for a moment, so that a full volume can still start."""
        setting = self._setting("reserved_clusters")
        reserved = setting.read_text()
        setting.write_text("0")
        try:
            yield
        finally:
            with suppress(OSError):
                setting.write_text(reserved)

    def _setting(self, name: str) -> Path:
        return Path("/sys/fs/ext4", loop.device_name(self.mount_point), name)
