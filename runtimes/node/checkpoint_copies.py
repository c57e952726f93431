"""Storing a checkpoint in the bucket, and fetching it. It never changes, so it is read in place."""

import asyncio
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from runtimes.base.durable import sync_path
from runtimes.base.waiting import uninterruptible
from runtimes.bucket import storing
from runtimes.bucket.packs import Check
from runtimes.bucket.sealing import damaged
from runtimes.bucket.sources import Source, walk
from runtimes.node.disk_guard import DiskGuard
from runtimes.node.state_files import INPUT, VOLUME, fetched, require_storable
from runtimes.node.transfers import Transfers
from runtimes.protocol.bucket import StateRef, StoreCheckpoint, Stored
from runtimes.protocol.errors import NodeError
from runtimes.protocol.specs import has_lasting_root
from runtimes.storage.checkpoints import MANIFEST, StoredCheckpoint
from runtimes.storage.snapshots import Damaged
from runtimes.storage.volumes import Volume


async def store(transfers: Transfers, node_folder: Path, request: StoreCheckpoint) -> Stored:
    checkpoint = StoredCheckpoint(node_folder, request.checkpoint.hex)
    volume, gone = Volume(transfers.pool, checkpoint.folder), "The checkpoint is not on this node."
    if not checkpoint.is_whole:
        raise NodeError("not_on_node", gone)
    try:
        taken, manifest = checkpoint.read(), (checkpoint.folder / MANIFEST).stat()
    except Damaged as error:
        raise NodeError("not_storable", str(error)) from None
    require_storable(taken.spec.driver)

    def upload(check_cancelled: Check) -> tuple[int, list[UUID]]:
        def check() -> None:
            """Its manifest is erased first, so while that is there no file has gone."""
            check_cancelled()
            with suppress(FileNotFoundError):
                if (checkpoint.folder / MANIFEST).stat().st_ctime_ns == manifest.st_ctime_ns:
                    return
            raise NodeError("not_on_node", gone)

        paths = [path for path in sorted(checkpoint.folder.iterdir()) if path != volume.mount_point]
        sources = [source for path in paths for source in walk(path, settled=path.name == INPUT)]
        if volume.file.pooled.exists():
            sources.append(Source(VOLUME.encode(), bytes(volume.file.pooled), volume.file.pooled.stat()))
        return storing.store(request.target, sources, request.base, check)

    size_bytes, needs = await transfers.upload(upload)
    return Stored(
        taken_at=manifest.st_mtime,
        size_bytes=size_bytes,
        needs=needs,
        memory=taken.memory,
        origin=taken.origin,
        root_is_in_memory=taken.memory and not has_lasting_root(taken.origin),
    )


async def fetch(
    transfers: Transfers, disk: DiskGuard, source: StateRef, checkpoint: StoredCheckpoint
) -> None:
    """Fill its empty folder."""
    async with fetched(transfers, disk, source, None, lambda: None) as files:
        if MANIFEST not in files.names:
            raise damaged("it is not a checkpoint's")

        def move_in() -> None:
            files.move_volume(Volume(transfers.pool, checkpoint.folder).file)
            for names in (files.names - {VOLUME, MANIFEST}, [MANIFEST]):
                for name in names:
                    (files.folder / name).rename(checkpoint.folder / name)
                sync_path(checkpoint.folder)

        await uninterruptible(asyncio.to_thread(move_in))
