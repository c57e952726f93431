"""The files of a session or a checkpoint as a state names them, and bringing them onto the node."""

import asyncio
import os
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from runtimes.base.durable import sync_path
from runtimes.bucket import fetching, manifests
from runtimes.bucket.manifests import Entry
from runtimes.bucket.packs import Check
from runtimes.bucket.sealing import damaged
from runtimes.drivers import DRIVERS
from runtimes.node.disk_guard import DiskGuard
from runtimes.node.session import Session
from runtimes.node.transfers import Transfers
from runtimes.protocol.bucket import StateRef
from runtimes.protocol.errors import NodeError
from runtimes.storage.volumes import VolumeFile

# The volume in the pool, and the files in the driver's own folder. The others have their names on the node.
VOLUME, DRIVER = "volume.ext4", "driver"
INPUT, SNAPSHOT = "input", ("snapshot", "snapshot.json")


def require_storable(driver: str) -> None:
    if driver not in DRIVERS or not DRIVERS[driver].has_local_volumes:
        raise NodeError("not_storable", "Its runtime class keeps its files where they cannot be stored.")


def require_files(session: Session, *, generation: int = 0) -> None:
    """Refuse a partial or evicted copy and, given a generation, one that is missing or older."""
    record = session.record
    older = generation and not (
        session.exists and (record.copy.generation or record.generation) >= generation
    )
    if record.phase != "ended" and (older or record.copy.has != "all"):
        raise NodeError("not_on_node", "The node does not have the session's latest files.")


@dataclass(frozen=True)
class Fetched:
    folder: Path
    volume: Path
    # The names at the top of the state, fetched or not.
    names: frozenset[str]

    def move_volume(self, file: VolumeFile) -> None:
        if self.volume.exists():
            self.volume.rename(file.pooled)
            sync_path(file.pooled.parent)


def _top(entry: Entry) -> str:
    return os.fsdecode(entry.path.partition(b"/")[0])


def _is_allowed(entry: Entry) -> bool:
    """The node opens its own files by name, as root, and takes a driver's subfolders for a sandbox's."""
    inside = _top(entry) if b"/" in entry.path else None
    return inside == INPUT or entry.kind == "file" or (entry.kind == "folder" and inside != DRIVER)


@asynccontextmanager
async def fetched(
    transfers: Transfers, disk: DiskGuard, ref: StateRef, names: Collection[str] | None, check: Check
) -> AsyncIterator[Fetched]:
    """These names of the state, or all, durably in scratch folders. What is not moved out is erased."""
    manifest = await transfers.download(lambda _: manifests.read(ref))
    tops = frozenset(map(_top, manifest.entries))
    if not all(map(_is_allowed, manifest.entries)):
        raise damaged("it has a link or a folder where a node keeps none")
    wanted = [each for each in manifest.entries if names is None or _top(each) in names]
    pooled = [each for each in wanted if each.path == VOLUME.encode() and each.kind == "file"]
    others = [each for each in wanted if _top(each) != VOLUME]
    async with AsyncExitStack() as scratch:
        folder = await scratch.enter_async_context(transfers.scratch())
        volume = (
            await scratch.enter_async_context(transfers.scratch(in_pool=True)) if pooled else folder
        ) / VOLUME

        def write(check_cancelled: Check) -> None:
            def check_all() -> None:
                check_cancelled()
                check()

            targets = [(each, folder / os.fsdecode(each.path)) for each in others]
            fetching.write_files(
                ref, manifest.places, targets + [(each, volume) for each in pooled], check_all
            )

        pool_bytes, host_bytes = await asyncio.to_thread(
            lambda: list(map(fetching.disk_bytes, (pooled, others)))
        )
        async with disk.writing(host_bytes), disk.filling(volume, pool_bytes):
            await transfers.download(write)
        yield Fetched(folder, volume, tops)
