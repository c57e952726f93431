"""Finishing the image's root filesystem. These writes go to the sandbox's own overlay."""

import os
import socket
from contextlib import suppress

from runtimes.guest.accounts import UNPRIVILEGED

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
    with suppress(OSError), open("/etc/hosts", "w") as hosts:
        hosts.write(f"127.0.0.1 localhost {socket.gethostname()}\n::1 ip6-localhost ip6-loopback\n")


def _hide_from_workload() -> None:
    """The workload has the agent's user, and could otherwise trace it or open its channel through /proc."""
    # Here, since it would add to every sandbox's memory.
    import ctypes

    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *[ctypes.c_ulong(0)] * 4):
        raise OSError("The agent could not be closed to tracing.")


def install_sudo_shim() -> None:
    with suppress(OSError):
        os.symlink(os.path.join(os.path.dirname(__file__), "sudo"), _SUDO)
