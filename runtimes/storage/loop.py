"""Filesystems in files, mounted through loop devices."""

import errno
import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from runtimes.base import syscalls

_SET_CAPACITY, _SET_DIRECT_IO = 0x4C07, 0x4C08
UNMOUNT_SECONDS = 10


def mount_argv(image: Path, mount_point: Path, kind: str, options: str) -> list[str | Path]:
    """`mount` takes the loop device that a file already has, so one filesystem is never live twice."""
    return ["mount", "-t", kind, "-o", f"loop,nosuid,nodev,noatime,{options}", image, mount_point]


def device_name(mount_point: Path) -> str:
    device = mount_point.stat().st_dev
    return Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").readlink().name


def _control(mount_point: Path, request: int, argument: int) -> None:
    with open(f"/dev/{device_name(mount_point)}", "rb", buffering=0) as device:
        fcntl.ioctl(device, request, argument)


def bypass_cache(mount_point: Path) -> None:
    """Otherwise each write would be cached twice, and the second copy could fill its sandbox's memory."""
    # Not every filesystem has direct I/O.
    with suppress(OSError):
        _control(mount_point, _SET_DIRECT_IO, 1)


def refresh_capacity(mount_point: Path) -> None:
    _control(mount_point, _SET_CAPACITY, 0)


def unmount(mount_point: Path, seconds: float = UNMOUNT_SECONDS) -> None:
    """Raises OSError if it is still in use."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            syscalls.unmount(mount_point)
            break
        except OSError as error:
            # The kernel lets go of a killed process's files a moment after the process has gone.
            if error.errno != errno.EBUSY or time.monotonic() >= deadline:
                raise
            time.sleep(0.02)
    # A program that has made a mount namespace since holds a copy, and only this removes it.
    with suppress(OSError):
        mount_point.rmdir()
