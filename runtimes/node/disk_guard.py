"""Keeps the pool ahead of its writers, and a full disk from harming volumes or locking the operator out.

Volumes are sparse files, so a write that the pool has no room for reaches them as an I/O error.
"""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runtimes.base.sizes import MIB
from runtimes.base.tools import SetupError
from runtimes.storage.pool import Pool

LOW_BYTES = 32 * MIB
# Sandboxes that are frozen still have their caches to write out.
POOL_LOW_BYTES = 128 * MIB
# Given up when the disk is full, so that the database can still record a deletion.
BALLAST_BYTES = 64 * MIB
CHECK_SECONDS = 0.1
REALLOCATE_SECONDS, AFTER_FAILURE_SECONDS = 60, 2

log = logging.getLogger(__name__)


class DiskGuard:
    def __init__(self, folder: Path) -> None:
        self._folder, self._ballast, self._pool = folder, folder / "ballast", Pool(folder)
        self.full = False

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free + (self._pool_free_bytes() or 0)

    def _pool_free_bytes(self) -> int | None:
        with suppress(OSError):
            return self._pool.free_bytes() if self._pool.is_attached else None
        return None

    async def watch(self, on_change: Callable[[], None]) -> None:
        while True:
            free, in_pool = shutil.disk_usage(self._folder).free, self._pool_free_bytes()
            in_pool = 2 * POOL_LOW_BYTES if in_pool is None else in_pool
            if (free < LOW_BYTES or in_pool < POOL_LOW_BYTES) and not self.full:
                self.full = True
                on_change()
                self._ballast.unlink(missing_ok=True)
                log.warning("The disk is full, so every sandbox is frozen until there is room again")
            # Well above what the ballast alone gives back, or it would thaw them at once.
            elif (
                free > 2 * (LOW_BYTES + BALLAST_BYTES)
                and in_pool >= 2 * POOL_LOW_BYTES
                and (self.full or not self._ballast.exists())
            ):
                with suppress(OSError), open(self._ballast, "wb") as ballast:
                    await asyncio.to_thread(os.posix_fallocate, ballast.fileno(), 0, BALLAST_BYTES)
                self.full = False
                on_change()
            await asyncio.sleep(CHECK_SECONDS)

    async def balance_pool(self) -> None:
        reallocate_at = 0.0
        while True:
            try:
                if self._pool.is_attached:
                    if self._pool.shortfall_bytes():
                        await asyncio.to_thread(self._pool.balance)
                    if time.monotonic() >= reallocate_at:
                        reallocate_at = time.monotonic() + REALLOCATE_SECONDS
                        await asyncio.to_thread(self._pool.reallocate)
            except (OSError, SetupError) as error:
                log.warning("The pool of volumes could not be resized: %s", error)
                await asyncio.sleep(AFTER_FAILURE_SECONDS)
            await asyncio.sleep(CHECK_SECONDS)

    def release_pool(self, running_bytes: int) -> None:
        """Nothing grows it while there is no node, so it takes all that running sessions may write."""
        with suppress(OSError, SetupError):
            if self._pool.is_attached:
                self._pool.balance(running_bytes)
                self._pool.detach(seconds=0)
