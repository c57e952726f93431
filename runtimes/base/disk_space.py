"""The rules that everything which writes for a tenant keeps, so that the host's disk never fills."""

import errno
import shutil
from pathlib import Path

from runtimes.base.sizes import MIB

# Left for the database, the journal and the sessions' records.
DATABASE_RESERVE_BYTES = 128 * MIB
# The pool leaves this much, so that commands' output and small snapshots still fit.
HOST_RESERVE_BYTES = 256 * MIB
# A tenant stops growing when it stores this many times the space that is left, so the largest stops first.
STORED_PER_FREE_BYTE = 16
# Beyond the first amount it leaves as much as it stores, up to the second, or on a small disk no other
# tenant's session could start.
FIRST_BYTES, NEWCOMER_BYTES = 1024 * MIB, 2048 * MIB
# Whatever it stores, a tenant may write this part of the last free space in each window.
LIGHT_WRITER_SHARE, LIGHT_WRITER_WINDOW_SECONDS = 16, 3600


def require_room(folder: Path, size_bytes: int) -> None:
    """Fails as a write to a full disk does, but while the database still has room."""
    if shutil.disk_usage(folder).free - size_bytes < DATABASE_RESERVE_BYTES:
        raise OSError(errno.ENOSPC, "The host's disk is full")


def tenant_room(free_bytes: int, stored_bytes: int) -> int:
    """How much of the free space a tenant may add to what it stores. Negative if it has too much."""
    share = (STORED_PER_FREE_BYTE * free_bytes - stored_bytes) // (STORED_PER_FREE_BYTE + 1)
    return min(share, max(free_bytes - NEWCOMER_BYTES, (free_bytes - stored_bytes + FIRST_BYTES) // 2))
