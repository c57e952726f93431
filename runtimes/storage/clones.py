"""Checkpoints' volumes in the pool. Each shares its blocks with the volumes that it is copied from and to."""

import asyncio
from pathlib import Path

from runtimes.base.durable import sync_path
from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import allocated_bytes
from runtimes.base.waiting import KeyedLock, uninterruptible
from runtimes.storage.checkpoints import FOLDER
from runtimes.storage.pool import Pool
from runtimes.storage.volumes import Volume, VolumeFile


class Clones:
    def __init__(self, node_folder: Path, *, host_mounts: bool) -> None:
        self._pool, self._folder, self._host_mounts = Pool(node_folder), node_folder / FOLDER, host_mounts
        self._moving = KeyedLock()

    def volume(self, checkpoint: str) -> Volume:
        return Volume(self._pool, self._folder / checkpoint)

    async def copy(self, source: VolumeFile, checkpoint: str) -> None:
        await self._require_pooled(source)
        await uninterruptible(
            asyncio.to_thread(self.volume(checkpoint).file.replace_with, source, sync=False)
        )

    async def seal(self, checkpoint: str) -> None:
        for path in (self.volume(checkpoint).file.pooled, self._pool.volumes):
            await asyncio.to_thread(sync_path, path)

    async def restore(self, checkpoint: str, target: VolumeFile) -> None:
        source = self.volume(checkpoint).file
        await self._require_pooled(source)
        await uninterruptible(asyncio.to_thread(target.replace_with, source, sync=True))

    async def erase(self, checkpoint: str) -> None:
        volume = self.volume(checkpoint)
        await volume.unmount()
        await asyncio.to_thread(volume.file.erase)

    def size(self, checkpoint: str) -> int:
        return allocated_bytes(self.volume(checkpoint).file.path)

    async def _require_pooled(self, file: VolumeFile) -> None:
        async with self._moving(file.pooled.name):
            if not self._pool.is_attached:
                await asyncio.to_thread(self._pool.attach)
            if not file.path.exists():
                raise RuntimeFailure("There is no volume to copy.")
            await file.ensure(0, host_mounts=self._host_mounts)
