"""A node in a privileged container, whose sandboxes share its limits and end with it."""

import errno
import math
import os
import signal
from contextlib import suppress
from pathlib import Path

from runtimes.base.errors import Unsupported
from runtimes.base.tools import run_tool
from runtimes.drivers import cgroups

# The container's cgroup, as `stockade node --in-container` passes it to the node.
CGROUP_VARIABLE = "STOCKADE_CONTAINER_CGROUP"
MAX_LOOP_DEVICES = 8192
LOOP_MAJOR = 7
# As under systemd, the node is ahead of its sandboxes, which together weigh 1 on each core.
NODE_CPU_WEIGHT = 4 * (os.cpu_count() or 1)


def cgroup() -> str | None:
    """Its path in the hierarchy that this process sees, which is empty for the top."""
    return os.environ.get(CGROUP_VARIABLE)


def take_cgroup(hierarchy: cgroups.Hierarchy, membership: str) -> str:
    """Make the container's cgroup ready for children, and give its path. Pass /proc/self/cgroup's text."""
    if hierarchy.version == 1:
        if str(os.getpid()) not in (hierarchy.root / "memory/cgroup.procs").read_text().split():
            raise Unsupported(f"{hierarchy.root} is not this container's own. Do not mount the host's there.")
        return ""
    # A privileged container may see the host's whole hierarchy.
    path = membership.strip().removeprefix("0::").rstrip("/")
    folder = hierarchy.root / path.lstrip("/")
    if not (folder / "cgroup.type").exists():
        raise Unsupported("This process is in the host's top cgroup, so it is not in a container.")
    (leaf := folder / "node").mkdir(exist_ok=True)
    # A cgroup with processes of its own cannot give controllers to its children. A probe may join meanwhile.
    while True:
        for pid in (folder / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (leaf / "cgroup.procs").write_text(pid)
        try:
            cgroups.enable_controllers(folder)
            break
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
    hierarchy.group(f"{path}/{leaf.name}").set_cpu_weight(NODE_CPU_WEIGHT)
    return path


def add_loop_devices() -> None:
    """A container's /dev has only those that existed as it started, and the kernel makes more on demand."""
    with suppress(FileNotFoundError):
        shift = int(Path("/sys/module/loop/parameters/max_part").read_text()).bit_length()
        for number in range(MAX_LOOP_DEVICES):
            with suppress(FileExistsError):
                os.mknod(f"/dev/loop{number}", 0o060600, os.makedev(LOOP_MAJOR, number << shift))


def make_sys_writable() -> None:
    """A volume's allowance is set there. containerd leaves it read-only, even in a privileged container."""
    if os.statvfs("/sys").f_flag & os.ST_RDONLY:
        run_tool(["mount", "-o", "remount,rw", "/sys"], purpose="make the container's /sys writable")


def allowance() -> tuple[float, float]:
    """The CPUs and the bytes of memory that the node and its sandboxes may use together."""
    if (path := cgroup()) is None:
        return math.inf, math.inf
    return cgroups.detect().group(path).limits()


def kill_sandboxes(hierarchy: cgroups.Hierarchy, path: str) -> None:
    """On cgroup v1 a frozen process does not die, so the container could never stop."""
    top = hierarchy.root / ("freezer" if hierarchy.version == 1 else path.lstrip("/"))
    for found in top.glob("stockade-*/*/cgroup.procs"):
        group = hierarchy.group(f"{path}/{found.parent.relative_to(top)}")
        for pid in group.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        group.set_frozen(False)
