"""Confines the calling process. Run as a script, it then becomes the program that its input describes."""

import ctypes
import json
import os
import resource
import stat
import sys
from typing import Any

# Above the ranges of accounts and of containers. With a pid added, no two living processes share a user.
FIRST_USER_ID = 0x7000_0000

_NEW_MOUNTS, _NEW_HOSTNAME, _NEW_IPC, _NEW_NETWORK = 0x20000, 0x4000000, 0x8000000, 0x40000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT = 0x1, 0x2, 0x4, 0x8, 0x20
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_DETACH, _NO_NEW_PRIVILEGES = 0x2, 38

_libc = ctypes.CDLL(None, use_errno=True)


def _check(status: int, what: str) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def _mount(source: str, target: str, flags: int, kind: bytes = b"", options: bytes = b"") -> None:
    _check(
        _libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options), source
    )


def _bind_mount(source: str, name: str, flags: int) -> None:
    if os.path.isdir(source):
        os.mkdir(name)
    else:
        os.mknod(name)
    _mount(source, name, _BIND)
    _mount(source, name, _BIND | _REMOUNT | _NO_SUID | _NO_DEVICES | flags)


def enter(
    place: str, *, readable: dict[str, str], writable: dict[str, str], devices: list[str], file_bytes: int
) -> None:
    """Have no network, no privilege, and no file but those named. `place` is any empty folder."""
    user = FIRST_USER_ID + os.getpid()
    os.umask(0o022)
    _check(_libc.unshare(_NEW_MOUNTS | _NEW_HOSTNAME | _NEW_IPC | _NEW_NETWORK), "unshare")
    _mount("", "/", _RECURSIVE | _PRIVATE)
    _mount("jail", place, _NO_SUID, b"tmpfs", b"mode=755,size=64k")
    os.chdir(place)
    os.mkdir("dev")
    for name, source in readable.items():
        _bind_mount(source, name, _READ_ONLY)
    for name, source in writable.items():
        os.chown(source, user, user)
        _bind_mount(source, name, _NO_EXEC)
    for device in devices:
        os.mknod(f".{device}", stat.S_IFCHR | 0o600, os.stat(device).st_rdev)
        os.chown(f".{device}", user, user)
    # Not chroot: this namespace would keep every other sandbox's volume mounted.
    _check(_libc.pivot_root(b".", b"."), "pivot_root")
    _check(_libc.umount2(b".", _DETACH), "umount")
    os.chdir("/")
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    _check(_libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))), "prctl")


def _exec_in_jail(argv: list[str], env: dict[str, str], **jail: Any) -> None:
    enter(**jail)
    os.execve(argv[0], argv, env)


if __name__ == "__main__":
    try:
        # The node sends this only once the process is in its cgroup.
        _exec_in_jail(**json.load(sys.stdin))
    except OSError as error:
        sys.exit(f"QEMU could not be confined: {error}")
