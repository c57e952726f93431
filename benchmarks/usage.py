"""The CPU, memory and other host resources that processes use."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def stat_fields(pid: int | str) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()


def descendants(pids: set[int]) -> set[int]:
    parents = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            parents[int(name)] = int(stat_fields(name)[1])
    found = pids & parents.keys()
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return found


def cpu_seconds(pids: Iterable[int]) -> float:
    """To the nanosecond: counting by clock ticks would miss what runs for less than one."""
    total = 0
    for pid in pids:
        for task in Path(f"/proc/{pid}/task").glob("*/schedstat"):
            with suppress(OSError):
                total += int(task.read_text().split()[0])
    return total / 1e9


def memory_mib(pids: Iterable[int]) -> float:
    """Their proportional set size, which counts a shared page once."""
    total = 0
    for pid in pids:
        with suppress(OSError):
            found = re.search(r"Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
            total += int(found[1]) if found else 0
    return total / 1024


def peak_mib(pid: int) -> float:
    """The most that it has had resident."""
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def reset_peak_mib(pid: int) -> float:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_mib(pid)


def count_host_resources(sessions: set[str]) -> int:
    """The processes, mounts and loop devices that name one of these sessions."""
    texts = Path("/proc/mounts").read_text().splitlines()
    for path in (*Path("/proc").glob("[0-9]*/cgroup"), *Path("/sys/block").glob("loop*/loop/backing_file")):
        with suppress(OSError):
            texts.append(path.read_text())
    return sum(not sessions.isdisjoint(re.findall(r"[0-9a-f]{32}", text)) for text in texts)
