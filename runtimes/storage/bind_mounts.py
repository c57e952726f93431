"""Bind mounts that the host's own kernel keeps read-only.

runsc 20240729 guards an `ro` bind only inside the sandbox, where root can still empty a file by opening it
with O_TRUNC. The agent's folder is shared by every tenant, so that is not enough.
"""

from pathlib import Path

from runtimes.base import syscalls
from runtimes.base.syscalls import BIND, NO_DEVICES, NO_SUID, READ_ONLY, REMOUNT


def mount_read_only(source: Path, target: Path) -> None:
    target.mkdir(parents=True)
    # A new bind ignores every flag, so it takes a second call.
    for flags in (BIND, BIND | REMOUNT | READ_ONLY | NO_SUID | NO_DEVICES):
        syscalls.mount(source, target, flags)


def remove_all(folder: Path) -> None:
    """Unmount everything in a folder, so that deleting the folder cannot reach the sources."""
    for target in folder.glob("*"):
        syscalls.unmount(target, lazily=True)
        target.rmdir()
