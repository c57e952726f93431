"""Prepares the root filesystem at boot. These writes go to the session's own layer."""

import os
import shutil
import socket
import stat
from contextlib import suppress

from runtimes.guest.accounts import UNPRIVILEGED
from runtimes.guest.image import HOSTS
from runtimes.guest.root_layer import REMOVED

# In memory, so that the agent works on when the disk is full.
RUN_FOLDER = "/run/stockade"
_SUDO = "/usr/local/bin/sudo"
_PR_SET_DUMPABLE = 4


def prepare_system() -> None:
    os.umask(0o022)
    if UNPRIVILEGED:
        _hide_from_workload()
        return
    os.setgroups([])
    for step in (_make_shared_folders, _write_hosts_file, _finish_rescued_layer):
        # Whatever the session has done to its files, it must start, or nobody could reach them.
        with suppress(OSError, RecursionError):
            step()


def _make_shared_folders() -> None:
    os.makedirs("/run/lock", exist_ok=True)
    for folder in ("/tmp", "/run/lock"):
        os.chmod(folder, 0o777 | stat.S_ISVTX)


def _write_hosts_file() -> None:
    """Rewrite /etc/hosts, unless the session has edited it."""
    with open("/etc/hosts", "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as hosts:
        unedited = hosts.read(4096) == HOSTS.encode()
    if unedited:
        with open("/etc/hosts", "w") as hosts:
            hosts.write(f"127.0.0.1 localhost {socket.gethostname()}\n::1 ip6-localhost ip6-loopback\n")


def _finish_rescued_layer() -> None:
    if not os.path.isfile(f"/{REMOVED}"):
        return
    with open(f"/{REMOVED}", "rb") as listing:
        paths = listing.read().split(b"\0")[:-1]
    for path in paths:
        with suppress(FileNotFoundError):
            (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
    os.unlink(f"/{REMOVED}")


def _hide_from_workload() -> None:
    """The workload has the agent's user, and could otherwise trace it or open its channel through /proc."""
    # Here, since it would add to every sandbox's memory.
    import ctypes

    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *[ctypes.c_ulong(0)] * 4):
        raise OSError("The agent could not be closed to tracing.")


def install_sudo_shim() -> None:
    with suppress(OSError):
        os.symlink(os.path.join(os.path.dirname(__file__), "sudo"), _SUDO)
