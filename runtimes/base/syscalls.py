"""Linux calls and constants that Python lacks, or that conda's Python was built without."""

import ctypes
import errno
import os
import struct
from pathlib import Path

READ_ONLY, NO_SUID, NO_DEVICES, REMOUNT, NO_ATIME, BIND = 0x1, 0x2, 0x4, 0x20, 0x400, 0x1000
O_PATH, SEEK_DATA, SEEK_HOLE, F_SETPIPE_SZ = 0o10000000, 3, 4, 1031
CLOCK_BOOTTIME = 7
_DETACH = 0x2
_KEEP_SIZE, _PUNCH_HOLE = 0x1, 0x2
_SET_CHILD_SUBREAPER = 36
_CAPABILITY_VERSION = 0x20080522
# The same on x86-64 and ARM64.
_FSOPEN, _PIDFD_OPEN = 430, 434

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(status: int, path: Path | str | None = None) -> int:
    if status < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), *([str(path)] if path else []))
    return status


def mount(source: Path | str, target: Path, flags: int, kind: str = "", options: str = "") -> None:
    arguments = (os.fsencode(source), bytes(target), kind.encode(), ctypes.c_ulong(flags))
    _checked(_libc.mount(*arguments, os.fsencode(options)), target)


def unmount(target: Path, *, lazily: bool = False) -> None:
    """Succeeds if nothing is mounted there."""
    status = _libc.umount2(bytes(target), _DETACH if lazily else 0)
    if status and ctypes.get_errno() not in (errno.EINVAL, errno.ENOENT):
        _checked(status, target)


def load_filesystem(kind: str) -> None:
    """Has the kernel load its module, as a mount would. Raises OSError, with ENODEV if it has none."""
    close_on_exec = ctypes.c_long(0x1)
    os.close(_checked(_libc.syscall(ctypes.c_long(_FSOPEN), kind.encode(), close_on_exec)))


def allocate(descriptor: int, offset: int, length: int) -> None:
    """Not posix_fallocate, which writes zeros where the filesystem lacks the call, and races with writers."""
    _checked(_libc.fallocate(descriptor, 0, ctypes.c_int64(offset), ctypes.c_int64(length)))


def preallocate(descriptor: int, length: int) -> None:
    """Takes blocks for a file to grow into, and leaves its size as it is."""
    _checked(_libc.fallocate(descriptor, _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(length)))


def punch_hole(descriptor: int, offset: int, length: int) -> None:
    mode = _KEEP_SIZE | _PUNCH_HOLE
    _checked(_libc.fallocate(descriptor, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def memfd_create(name: str) -> int:
    close_on_exec = 0x1
    return _checked(_libc.memfd_create(name.encode(), close_on_exec))


def prctl(option: int, first: int, second: int = 0) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))), f"prctl {option}")


def become_subreaper() -> None:
    prctl(_SET_CHILD_SUBREAPER, 1)


def drop_capabilities() -> None:
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    _checked(_libc.capset(header, bytes(24)), "capset")
