"""Keeps a full host disk from harming volumes, and from locking the operator out.

Volumes are sparse files, so a write that the host has no room for reaches them as an I/O error.
"""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runtimes.contract import MIB

LOW_BYTES = 32 * MIB
# Given up when the disk is full, so that the database can still record a deletion.
BALLAST_BYTES = 64 * MIB
CHECK_SECONDS = 0.25

log = logging.getLogger(__name__)


class DiskGuard:
    def __init__(self, folder: Path) -> None:
        self._folder, self._ballast = folder, folder / "ballast"
        self.full = False

    async def watch(self, on_change: Callable[[], None]) -> None:
        while True:
            free = shutil.disk_usage(self._folder).free
            if free < LOW_BYTES and not self.full:
                self.full = True
                on_change()
                self._ballast.unlink(missing_ok=True)
                log.warning("The disk is full, so every sandbox is frozen until there is room again")
            # Well above what the ballast alone gives back, or it would thaw them at once.
            elif free > 2 * (LOW_BYTES + BALLAST_BYTES) and (self.full or not self._ballast.exists()):
                with suppress(OSError), open(self._ballast, "wb") as ballast:
                    await asyncio.to_thread(os.posix_fallocate, ballast.fileno(), 0, BALLAST_BYTES)
                self.full = False
                on_change()
            await asyncio.sleep(CHECK_SECONDS)
