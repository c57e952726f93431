"""How much of the host's disk something takes."""

import os
import stat
from contextlib import suppress
from pathlib import Path

MIB = 1024 * 1024


def allocated_bytes(path: Path | str) -> int:
    """Disk usage of a file or a tree. Holes and missing files count as zero."""
    with suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            return sum(allocated_bytes(os.path.join(path, name)) for name in os.listdir(path))
        return status.st_blocks * 512
    return 0
