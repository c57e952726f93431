"""Runs the node's uploads to the bucket and its fetches from it, a few of each at a time."""

import asyncio
import errno
import os
import shutil
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.base.waiting import in_background, uninterruptible
from runtimes.bucket.packs import Check
from runtimes.protocol.errors import NodeError
from runtimes.storage.pool import Pool

T = TypeVar("T")

UPLOADS_AT_ONCE, DOWNLOADS_AT_ONCE = 4, 12
# A failure waits this long for a caller that polls.
FAILURE_KEPT_SECONDS = 5
# In the node's folder and in the pool.
SCRATCH = "transfers.new"


@asynccontextmanager
async def failures_explained() -> AsyncIterator[None]:
    try:
        yield
    except (RuntimeFailure, SetupError, OSError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise NodeError("host_disk_full", "The node's disk has no room for it.") from None
        cause = getattr(error, "strerror", None) or error
        raise NodeError("node_error", f"The node could not copy its files: {cause}") from None


class Transfers:
    def __init__(self, layout: Layout) -> None:
        self._folder, self.pool = layout.node, Pool(layout.node)
        # Apart, so that no wake waits behind an upload, and neither takes the threads that orders need.
        self._uploads = ThreadPoolExecutor(UPLOADS_AT_ONCE, "upload")
        self._downloads = ThreadPoolExecutor(DOWNLOADS_AT_ONCE, "download")
        # For an upload that holds a clone of a volume from before its turn.
        self.capturing = asyncio.Semaphore(UPLOADS_AT_ONCE)
        self._joined: dict[Hashable, asyncio.Task[Any]] = {}
        self._failed: dict[Hashable, tuple[float, NodeError]] = {}

    async def upload(self, work: Callable[[Check], T]) -> T:
        return await _in_thread(self._uploads, work)

    async def download(self, work: Callable[[Check], T]) -> T:
        return await _in_thread(self._downloads, work)

    async def join(self, key: Hashable, work: Callable[[], Awaitable[None]]) -> None:
        """Wait for the work under this key, which is started if need be, and outlasts those who wait."""

        async def run() -> NodeError | None:
            try:
                async with failures_explained():
                    await work()
            except NodeError as error:
                self._failed[key] = time.monotonic() + FAILURE_KEPT_SECONDS, error
                return error
            finally:
                del self._joined[key]
            return None

        self._failed = {name: each for name, each in self._failed.items() if each[0] > time.monotonic()}
        if key in self._failed:
            raise self._failed.pop(key)[1]
        if key not in self._joined:
            self._joined[key] = in_background(run())
        if error := await asyncio.shield(self._joined[key]):
            self._failed.pop(key, None)
            raise error

    @asynccontextmanager
    async def scratch(self, *, in_pool: bool = False) -> AsyncIterator[Path]:
        """An empty folder, which is erased afterwards."""
        if in_pool and not self.pool.is_attached:
            await asyncio.to_thread(self.pool.attach)
        folder = (self.pool.mount_point if in_pool else self._folder) / SCRATCH / os.urandom(8).hex()
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            await uninterruptible(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))

    def erase_scratch(self) -> None:
        """What a killed node left."""
        for folder in (self._folder, self.pool.mount_point):
            shutil.rmtree(folder / SCRATCH, ignore_errors=True)


async def _in_thread(threads: ThreadPoolExecutor, work: Callable[[Check], T]) -> T:
    """When it is cancelled, the thread's next check fails, and it waits for that."""
    cancelled = threading.Event()

    def check() -> None:
        if cancelled.is_set():
            raise NodeError("interrupted", "The transfer was given up.")

    job = threads.submit(work, check)
    outcome = asyncio.wrap_future(job)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        cancelled.set()
        job.cancel()
        await asyncio.gather(outcome, return_exceptions=True)
        raise
