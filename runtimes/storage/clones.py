"""Checkpoints' volumes in the pool. Each shares its blocks with the volumes that it is copied from and to."""

import asyncio
from pathlib import Path

from runtimes.base.durable import sync_path
from runtimes.base.sizes import allocated_bytes
from runtimes.storage.checkpoints import FOLDER
from runtimes.storage.pool import Pool
from runtimes.storage.volumes import Volume, VolumeFile


class Clones:
    def __init__(self, node_folder: Path, *, host_mounts: bool) -> None:
        self._pool, self._folder, self._host_mounts = Pool(node_folder), node_folder / FOLDER, host_mounts

    def volume(self, checkpoint: str) -> Volume:
        return Volume(self._pool, self._folder / checkpoint)

    async def copy(self, source: VolumeFile, checkpoint: str) -> None:
        await self.volume(checkpoint).file.replace_with(source, host_mounts=self._host_mounts)

    async def seal(self, checkpoint: str) -> None:
        for path in (self.volume(checkpoint).file.pooled, self._pool.volumes):
            await asyncio.to_thread(sync_path, path)

    async def restore(self, checkpoint: str, target: VolumeFile) -> None:
        await target.replace_with(self.volume(checkpoint).file, host_mounts=self._host_mounts)
        await asyncio.to_thread(sync_path, self._pool.volumes)

    async def erase(self, checkpoint: str) -> None:
        volume = self.volume(checkpoint)
        await volume.unmount()
        await asyncio.to_thread(volume.file.erase)

    def size(self, checkpoint: str) -> int:
        return allocated_bytes(self.volume(checkpoint).file.path)
