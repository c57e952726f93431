"""Finishing the image's root filesystem. These writes go to the sandbox's own overlay."""

import os
import socket
from contextlib import suppress

# In memory, so that the agent works on when the disk is full.
RUN_FOLDER = "/run/stockade"
_SUDO = "/usr/local/bin/sudo"


def prepare_system() -> None:
    os.umask(0o022)
    os.setgroups([])
    with suppress(OSError), open("/etc/hosts", "w") as hosts:
        hosts.write(f"127.0.0.1 localhost {socket.gethostname()}\n::1 ip6-localhost ip6-loopback\n")


def install_sudo_shim() -> None:
    with suppress(OSError):
        os.symlink(os.path.join(os.path.dirname(__file__), "sudo"), _SUDO)
