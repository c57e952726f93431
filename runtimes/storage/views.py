"""Views of a host folder that the host's own kernel keeps read-only.

runsc 20240729 guards an `ro` bind only inside the sandbox, where root can still empty a file by opening it
with O_TRUNC. The agent's folder is shared by every tenant, so that is not enough.
"""

import ctypes
import errno
import os
from pathlib import Path

_READ_ONLY, _NO_SUID, _NO_DEVICES, _REMOUNT, _BIND = 0x1, 0x2, 0x4, 0x20, 0x1000
_DETACH = 0x2

_libc = ctypes.CDLL(None, use_errno=True)


def mount_read_only(source: Path, target: Path) -> Path:
    target.mkdir(parents=True)
    # A new bind ignores every flag, so it takes a second call.
    for flags in (_BIND, _BIND | _REMOUNT | _READ_ONLY | _NO_SUID | _NO_DEVICES):
        if _libc.mount(bytes(source), bytes(target), None, ctypes.c_ulong(flags), None):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))
    return target


def remove_all(folder: Path) -> None:
    """Unmount every view in a folder, before erasing it would reach what they show."""
    for target in folder.glob("*"):
        if _libc.umount2(bytes(target), _DETACH) and ctypes.get_errno() != errno.EINVAL:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))
        target.rmdir()
