"""A sandbox's control group, on cgroup v1 or v2: its limits, its use, its processes and the freezer."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from runtimes.base.errors import RuntimeFailure, Unsupported
from runtimes.drivers.systemd_scope import cpu_weight_v2, systemd_owns_cgroups

FREEZE_SECONDS = 10

ROOT = Path("/sys/fs/cgroup")
# It must never change: the kernel's timer runs out the old period, with only the new one's quota.
CPU_PERIOD_MICROSECONDS = 100_000
# On cgroup v1. The default is what one process weighs.
DEFAULT_SHARES, MAX_SHARES = 1024, 262_144
_V1_CONTROLLERS = ("cpu", "cpuacct", "memory", "pids", "freezer")
_V2_CONTROLLERS = ("cpu", "memory", "pids")


def _numbers_in(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in map(str.split, path.read_text().splitlines())}


def _number_in(path: Path, key: str) -> int:
    return _numbers_in(path).get(key, 0)


def _require_no_swap() -> None:
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        raise Unsupported(
            "This host has swap but does not account for it, so a session could swap past its memory limit. "
            "Boot with swapaccount=1, or turn swap off."
        )


class Cgroup(ABC):
    """`path` is absolute within the hierarchy, with one parent for the whole installation."""

    _BURST_FILE: str

    def __init__(self, root: Path, path: str) -> None:
        self._root, self.path = root, path

    @abstractmethod
    def create(self, *, cpus: float, memory_bytes: int, tasks: int) -> None: ...

    @abstractmethod
    def _set_quota(self, quota: int) -> None: ...

    @abstractmethod
    def set_cpu_weight(self, weight: float) -> None:
        """Against its siblings, as a multiple of the default."""

    @abstractmethod
    def set_memory(self, memory_bytes: int) -> None: ...

    @abstractmethod
    def memory_limit(self) -> int: ...

    @abstractmethod
    def limits(self) -> tuple[float, float]:
        """Its CPUs and its bytes of memory. Either may be infinite."""

    @abstractmethod
    def held_bytes(self) -> tuple[int, int]:
        """The memory that cannot be reclaimed: private, and shared."""

    @abstractmethod
    def set_frozen(self, frozen: bool) -> None: ...

    @abstractmethod
    def is_frozen(self) -> bool:
        """True only once every task has stopped, which is some time after `set_frozen`."""

    @abstractmethod
    def cpu_seconds(self) -> float: ...

    @abstractmethod
    def memory_bytes(self) -> int: ...

    @abstractmethod
    def oom_kills(self) -> int: ...

    @abstractmethod
    def _folder(self, controller: str) -> Path: ...

    @abstractmethod
    def _all_folders(self) -> list[Path]: ...

    def set_cpus(self, cpus: float) -> None:
        """Up to one period's unused quota is saved, so that a short command is throttled less."""
        # Since Linux 5.14. It refuses a quota that is below the burst.
        if has_burst := self._file(self._BURST_FILE).exists():
            self._write(self._BURST_FILE, 0)
        self._set_quota(quota := int(cpus * CPU_PERIOD_MICROSECONDS))
        if has_burst:
            self._write(self._BURST_FILE, quota)

    def add(self, pid: int) -> None:
        for folder in {self._folder(controller) for controller in _V1_CONTROLLERS}:
            (folder / "cgroup.procs").write_text(str(pid))

    def pids(self) -> list[int]:
        try:
            return [int(pid) for pid in (self._folder("pids") / "cgroup.procs").read_text().split()]
        except FileNotFoundError:
            return []

    def remove(self) -> None:
        """Raises OSError while a process is still in it."""
        for folder in self._all_folders():
            with suppress(FileNotFoundError):
                folder.rmdir()

    def remove_if_childless(self) -> None:
        # Another driver's runtime may be half way through the other hierarchies.
        if any(self._folder("pids").glob("*/cgroup.procs")):
            return
        for folder in self._all_folders():
            with suppress(OSError):
                folder.rmdir()

    def _file(self, name: str) -> Path:
        return self._folder(name.partition(".")[0]) / name

    def _write(self, name: str, value: object) -> None:
        self._file(name).write_text(str(value))


class CgroupV1(Cgroup):
    _BURST_FILE = "cpu.cfs_burst_us"

    def create(self, *, cpus: float, memory_bytes: int, tasks: int) -> None:
        for controller in _V1_CONTROLLERS:
            self._folder(controller).mkdir(parents=True, exist_ok=True)
        self._write("cpu.cfs_period_us", CPU_PERIOD_MICROSECONDS)
        self.set_cpus(cpus)
        self._write("pids.max", tasks)
        self._write("memory.limit_in_bytes", memory_bytes)
        self._write("memory.swappiness", 0)
        if self._file("memory.memsw.limit_in_bytes").exists():
            self._write("memory.memsw.limit_in_bytes", memory_bytes)
        else:
            _require_no_swap()

    def set_cpus(self, cpus: float) -> None:
        # The kernel refuses more than an ancestor has, and in a container the top has a limit.
        super().set_cpus(min(cpus, CgroupV1(self._root, "").limits()[0]))

    def limits(self) -> tuple[float, float]:
        quota, period = (int(self._file(f"cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
        return math.inf if quota < 0 else quota / period, self.memory_limit()

    def _set_quota(self, quota: int) -> None:
        self._write("cpu.cfs_quota_us", quota)

    def set_cpu_weight(self, weight: float) -> None:
        self._write("cpu.shares", min(round(weight * DEFAULT_SHARES), MAX_SHARES))

    def set_memory(self, memory_bytes: int) -> None:
        # The limit with swap may never be below the other.
        names = ["memory.memsw.limit_in_bytes", "memory.limit_in_bytes"]
        lowering = memory_bytes < self.memory_limit()
        for name in reversed(names) if lowering else names:
            if self._file(name).exists():
                self._write(name, memory_bytes)

    def memory_limit(self) -> int:
        return int(self._file("memory.limit_in_bytes").read_text())

    def held_bytes(self) -> tuple[int, int]:
        counts = _numbers_in(self._file("memory.stat"))
        return counts["rss"], counts["shmem"]

    def set_frozen(self, frozen: bool) -> None:
        self._write("freezer.state", "FROZEN" if frozen else "THAWED")

    def is_frozen(self) -> bool:
        return self._file("freezer.state").read_text().strip() == "FROZEN"

    def cpu_seconds(self) -> float:
        return int(self._file("cpuacct.usage").read_text()) / 1e9

    def memory_bytes(self) -> int:
        return int(self._file("memory.usage_in_bytes").read_text())

    def oom_kills(self) -> int:
        return _number_in(self._file("memory.oom_control"), "oom_kill")

    def _folder(self, controller: str) -> Path:
        return self._root / controller / self.path.lstrip("/")

    def _all_folders(self) -> list[Path]:
        # runsc makes the group in the hierarchies that we leave alone, too.
        return [self._folder(hierarchy.name) for hierarchy in self._root.iterdir() if hierarchy.is_dir()]


def enable_controllers(folder: Path) -> None:
    offered = (folder / "cgroup.controllers").read_text().split()
    # runsc reads the group's cpuset to count its CPUs.
    wanted = [*_V2_CONTROLLERS, *(["cpuset"] if "cpuset" in offered else [])]
    (folder / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in wanted))


class CgroupV2(Cgroup):
    _BURST_FILE = "cpu.max.burst"

    def create(self, *, cpus: float, memory_bytes: int, tasks: int) -> None:
        self._prepare_parent()
        enable_controllers(self._folder("").parent)
        self._folder("").mkdir(exist_ok=True)
        self.set_cpus(cpus)
        self._write("pids.max", tasks)
        self._write("memory.max", memory_bytes)
        if self._file("memory.swap.max").exists():
            self._write("memory.swap.max", 0)
        else:
            _require_no_swap()

    def _prepare_parent(self) -> None:
        enable_controllers(self._folder("").parent.parent)
        self._folder("").parent.mkdir(exist_ok=True)

    def _set_quota(self, quota: int) -> None:
        self._write("cpu.max", f"{quota} {CPU_PERIOD_MICROSECONDS}")

    def set_cpu_weight(self, weight: float) -> None:
        self._write("cpu.weight", cpu_weight_v2(weight))

    def set_memory(self, memory_bytes: int) -> None:
        self._write("memory.max", memory_bytes)

    def memory_limit(self) -> int:
        return int(self._file("memory.max").read_text())

    def limits(self) -> tuple[float, float]:
        text = f"{self._file('cpu.max').read_text()} {self._file('memory.max').read_text()}"
        quota, period, memory = map(float, text.replace("max", "inf").split())
        return quota / period, memory

    def held_bytes(self) -> tuple[int, int]:
        counts = _numbers_in(self._file("memory.stat"))
        return counts["anon"], counts["shmem"]

    def set_frozen(self, frozen: bool) -> None:
        self._write("cgroup.freeze", int(frozen))

    def is_frozen(self) -> bool:
        return _number_in(self._file("cgroup.events"), "frozen") == 1

    def cpu_seconds(self) -> float:
        return _number_in(self._file("cpu.stat"), "usage_usec") / 1e6

    def memory_bytes(self) -> int:
        return int(self._file("memory.current").read_text())

    def oom_kills(self) -> int:
        return _number_in(self._file("memory.events"), "oom_kill")

    def _folder(self, controller: str) -> Path:
        return self._root / self.path.lstrip("/")

    def _all_folders(self) -> list[Path]:
        return [self._folder("")]


class DelegatedCgroup(CgroupV2):
    def _prepare_parent(self) -> None:
        """The parent, and all above it, are systemd's to make."""


@dataclass(frozen=True)
class Hierarchy:
    version: int
    root: Path
    under_systemd: bool = False

    def group(self, path: str) -> Cgroup:
        return (CgroupV2 if self.version == 2 else CgroupV1)(self.root, path)


def detect(root: Path = ROOT) -> Hierarchy:
    if (root / "cgroup.controllers").exists():
        version, offered = 2, (root / "cgroup.controllers").read_text().split()
        missing = [name for name in _V2_CONTROLLERS if name not in offered]
    else:
        version = 1
        missing = [name for name in _V1_CONTROLLERS if not (root / name / "cgroup.procs").exists()]
    if missing:
        raise Unsupported(
            f"The cgroup controllers {', '.join(missing)} are not available under {root}, so limits cannot "
            "be enforced. Enable them on the kernel's command line (cgroup_enable=memory), or run Stockade "
            "on the host or in a virtual machine and not in a container."
        )
    return Hierarchy(version, root, version == 2 and systemd_owns_cgroups())


async def confirm_frozen(cgroup: Cgroup) -> None:
    deadline = time.monotonic() + FREEZE_SECONDS
    with suppress(FileNotFoundError):
        while time.monotonic() < deadline:
            # Asked each time: on cgroup v1 a task that was busy in the kernel is not tried again otherwise.
            cgroup.set_frozen(True)
            if cgroup.is_frozen():
                return
            await asyncio.sleep(0.005)
    raise RuntimeFailure("The sandbox could not be seen to freeze.")
