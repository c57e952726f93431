"""Mounts, namespaces and kernel settings, for the programs that set up a microVM."""

import ctypes
import os

READ_ONLY, NO_SUID, NO_DEVICES, REMOUNT, NO_ATIME, BIND, MOVE = 0x1, 0x2, 0x4, 0x20, 0x400, 0x1000, 0x2000
PLAIN = NO_SUID | NO_DEVICES
NEW_MOUNTS, NEW_CGROUPS, NEW_PIDS = 0x20000, 0x2000000, 0x20000000

libc = ctypes.CDLL(None, use_errno=True)


def check(status: int, what: str) -> None:
    if status < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    if not os.path.exists(target):
        os.makedirs(target)
    arguments = (source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode())
    check(libc.mount(*arguments), target)


def write(path: str, value: object) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(str(value).encode())


def unmount(target: str) -> None:
    check(libc.umount(target.encode()), target)


def unshare(namespaces: int) -> None:
    check(libc.unshare(namespaces), "unshare")
