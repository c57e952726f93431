"""A sandbox's processes on the host: ending them, and seeing what they hold."""

import asyncio
import os
import signal
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runtimes.base.errors import RuntimeFailure
from runtimes.drivers.cgroups import Cgroup

STOP_SECONDS = 30
# runsc starts its processes as /proc/self/exe, or from a helper program.
_NAMES = ("exe\n", "gvisor_sentry\n")


async def kill(cgroup: Cgroup, recorded: Iterable[int]) -> None:
    """Not `runsc kill`, which refuses a paused sandbox. Dead ones are in no cgroup, but must be reaped."""
    killed, deadline = set(filter(_is_runsc, recorded)), time.monotonic() + STOP_SECONDS
    while time.monotonic() < deadline:
        pids = cgroup.pids()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with suppress(FileNotFoundError):
            # Only after the kill, so that a frozen guest runs no further.
            cgroup.set_frozen(False)
        killed = {pid for pid in killed.union(pids) if _is_unreaped_child(pid)}
        if not pids and not killed and not _reap_stubs():
            with suppress(OSError):
                cgroup.remove()
                return
        await asyncio.sleep(0.003)
    raise RuntimeFailure(f"The sandbox's processes were still there {STOP_SECONDS} s after the kill.")


def deleted_bytes(pids: Iterable[int]) -> int:
    """The size of the session's deleted files that these processes have open."""
    sizes = {}
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            name = os.readlink(link)
            if name.endswith(" (deleted)") and not _is_gvisors_own(name):
                status = link.stat()
                sizes[status.st_dev, status.st_ino] = status.st_size * stat.S_ISREG(status.st_mode)
    return sum(sizes.values())


def _is_gvisors_own(name: str) -> bool:
    return name.startswith("/memfd:") or "/runsc-filestore-" in name


def _is_runsc(pid: int) -> bool:
    """After a reboot a recorded pid may be anyone's."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text() in _NAMES
    return False


def _is_unreaped_child(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == 0
    except ChildProcessError:
        return False


def _reap_stubs() -> bool:
    """A sandbox's stubs become our children only as it dies, and by then no cgroup lists them."""
    found = False
    for children in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):
            for pid in map(int, children.read_text().split()):
                found |= _is_runsc(pid) and not _is_unreaped_child(pid)
    return found
