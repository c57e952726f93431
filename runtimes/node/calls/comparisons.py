"""Comparing a checkpoint's files with its session's. It reads a clone, so the session goes on."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from typing import IO
from weakref import WeakValueDictionary

from runtimes.base.errors import RuntimeFailure
from runtimes.base.waiting import uninterruptible
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.registry import Node
from runtimes.node.session import Session
from runtimes.node.state_files import require_files
from runtimes.protocol.comparisons import WAIT_SECONDS, CompareCheckpoint, Comparison
from runtimes.protocol.errors import NodeError
from runtimes.protocol.specs import Origin
from runtimes.storage import comparison
from runtimes.storage.checkpoints import StoredCheckpoint
from runtimes.storage.pool import Pool
from runtimes.storage.snapshots import Damaged
from runtimes.storage.volumes import Volume, VolumeFile

COMPARISONS_AT_ONCE = 2

_slots = asyncio.Semaphore(COMPARISONS_AT_ONCE)
_tenant_locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()


@handles_in_session(CompareCheckpoint, must_exist=False)
async def compare_checkpoint(context: Context, session: Session, request: CompareCheckpoint) -> Comparison:
    try:
        return await context.while_connected(_compare(context.node, session, request))
    except ConnectionError:
        raise
    except (RuntimeFailure, Damaged, OSError) as error:
        raise NodeError("comparison_failed", f"The files could not be compared. {error}") from None


@asynccontextmanager
async def _turn(tenant: int) -> AsyncIterator[None]:
    """A tenant has at most one place among those that hold a slot or wait for one."""
    async with AsyncExitStack() as held:
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await held.enter_async_context(_tenant_locks.setdefault(tenant, asyncio.Lock()))
                await held.enter_async_context(_slots)
        except TimeoutError:
            raise NodeError("too_many_comparisons", "Other comparisons are under way. Try again.") from None
        yield


async def _compare(node: Node, session: Session, request: CompareCheckpoint) -> Comparison:
    def side(volume: IO[bytes], origin: Origin) -> comparison.Side:
        image = node.images.by_digest(origin["image"]) if "image" in origin else None
        return comparison.Side(volume, image.rootfs if image else None)

    pool, stored = Pool(node.layout.node), StoredCheckpoint(node.layout.node, request.checkpoint.hex)
    async with _turn(request.tenant):
        with ExitStack() as files:
            async with session.lock:
                require_files(session)
                if not session.exists:
                    raise NodeError("session_ended", "The session's files are gone.")
                taken = stored.read()
                then = side(
                    files.enter_context(open(VolumeFile(pool, stored.folder).path, "rb")), taken.origin
                )
                volume = Volume(pool, node.layout.node / session.spec.driver / session.id)
                # While the clone lasts, overwriting a block takes a new one, which the pool must have.
                async with session.disk.copying(session.id):
                    now = side(await _present_copy(session, volume, files), session.record.origin)
            return await comparison.compare(then, now)


async def _present_copy(session: Session, volume: Volume, files: ExitStack) -> IO[bytes]:
    if not volume.file.pooled.exists():
        # From a backup. Nothing writes to this file: its first start makes a copy in the pool.
        return files.enter_context(open(volume.file.path, "rb"))
    if os.path.ismount(volume.mount_point):
        await uninterruptible(volume.flush())
    elif (activity := session.activity) and not activity.frozen:
        # The guest's own kernel has the cache. A frozen one wrote it out as it froze.
        await activity.stop()
        try:
            await uninterruptible(session.runtime.flush(session.id))
        finally:
            await uninterruptible(session.runtime.thaw(session.id))
            activity.start()
    return await uninterruptible(asyncio.to_thread(files.enter_context, volume.file.clone()))
