"""Processes, networks and cgroups that leave no trace on the host."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests import host_programs
from tests.client import eventually

_CLONE_NEWNET = 0x40000000
DIES_WITH_US = ("setpriv", "--pdeathsig=KILL")
# Killing its first process ends every other, and drops their mounts.
OWN_PROCESSES = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")


class Process:
    def __init__(self, log, *command):
        self.log = log
        with open(log, "a") as file:
            self._process = subprocess.Popen(
                [*DIES_WITH_US, *map(str, command)],
                env=host_programs.environment(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self.pid = self._process.pid

    def child(self):
        return int(eventually(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


class Network(ExitStack):
    """It has no link to the host's, and no default route. A process holds it, so no mount is left either."""

    def __init__(self):
        super().__init__()
        self.pid = self.enter_context(Process(os.devnull, "unshare", "--net", "sleep", "infinity")).pid
        self.path = f"/proc/{self.pid}/ns/net"
        eventually(lambda: os.readlink(self.path) != os.readlink("/proc/thread-self/ns/net"))
        self.enter = ("nsenter", f"--net={self.path}")
        self.ip("link set lo up")

    def run(self, *command, given=None):
        done = subprocess.run(
            [*self.enter, *map(str, command)],
            env=host_programs.environment(),
            input=given,
            text=True,
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ip(self, *lines):
        self.run("ip", "-batch", "-", given="\n".join(lines) + "\n")

    @contextmanager
    def entered(self):
        """For this thread, and the threads and processes that it starts meanwhile."""

        def enter(file):
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")

        with open("/proc/thread-self/ns/net") as before, open(self.path) as inside:
            enter(inside)
            try:
                yield
            finally:
                enter(before)


@contextmanager
def cgroup_root(name):
    """In every hierarchy, since the kubelet wants it there before it starts."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [Path(mount[1], name) for mount in mounts if mount[2] in ("cgroup", "cgroup2")]

    def removed():
        with suppress(OSError):
            # A frozen process does not die until it is thawed.
            for state in (state for root in roots for state in root.glob("*/**/freezer.state")):
                state.write_text("THAWED")
            for root in roots:
                for folder, _, _ in os.walk(root, topdown=False):
                    os.rmdir(folder)
        return not any(root.exists() for root in roots)

    try:
        for root in roots:
            root.mkdir(exist_ok=True)
            for setting in ("cpuset.cpus", "cpuset.mems"):
                if (root.parent / setting).exists():
                    (root / setting).write_text((root.parent / setting).read_text())
        yield f"/{name}"
    finally:
        eventually(removed, 60)
