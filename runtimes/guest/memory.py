"""Kills the largest process before the host's memory limit kills the whole sandbox."""

import signal
from contextlib import suppress

from runtimes.guest import processes
from runtimes.guest.accounts import UNPRIVILEGED
from runtimes.guest.loop import loop
from runtimes.guest.streams import Stream, uplink

# What gVisor spends on the host for each process. /proc/meminfo does not show it.
PROCESS_COST_BYTES = 1024 * 1024
# Each check costs CPU in a sandbox that is never frozen, so it waits as long as filling memory would take.
FASTEST_BYTES_PER_SECOND, MIN_SECONDS, MAX_SECONDS = 1536 * 1024 * 1024, 0.02, 1.0


def _counters(*paths: str) -> dict[str, int]:
    """From a container's own cgroup, v2 or v1. gVisor and a microVM have none."""
    for path in paths if UNPRIVILEGED else ():
        with suppress(OSError), open(f"/sys/fs/cgroup/{path}", "rb") as file:
            return {name.decode(): int(count) for name, count in map(bytes.split, file)}
    return {}


def kills_by_kernel() -> int:
    return _counters("memory.events", "memory/memory.oom_control").get("oom_kill", 0)


def used_bytes() -> int:
    # On the host's kernel, /proc/meminfo tells of the whole host.
    if used := _counters("memory.stat", "memory/memory.stat"):
        return used.get("anon", used.get("rss", 0)) + used.get("shmem", 0)
    with open("/proc/meminfo", "rb") as file:
        anonymous_kib = int(file.read().partition(b"AnonPages:")[2].split()[0])
    return anonymous_kib * 1024 + len(processes.process_ids()) * PROCESS_COST_BYTES


class MemoryGuard:
    def __init__(self) -> None:
        self.limit_bytes = 0
        self.killed_marks: set[int] = set()
        self._victim = 0
        self._kills_reported = 0

    def start(self, limit_bytes: int) -> None:
        if not self.limit_bytes:
            loop.later(MIN_SECONDS, self._check)
        self.limit_bytes = limit_bytes

    def _check(self) -> None:
        used = 0
        try:
            used = used_bytes()
            # At native speed a process can reach the container's limit between two checks.
            if (kills := kills_by_kernel()) > self._kills_reported:
                self._kills_reported = kills
                uplink.notify(notice="out_of_memory", process="a process")
            if used > self.limit_bytes:
                self._kill_largest()
        finally:
            seconds = (self.limit_bytes - used) / FASTEST_BYTES_PER_SECOND
            loop.later(min(max(seconds, MIN_SECONDS), MAX_SECONDS), self._check)

    def _kill_largest(self) -> None:
        # The last victim's memory takes a moment to come back. Killing again now would hit a bystander.
        dying = processes.read_process(self._victim)
        if dying and dying.state != "Z":
            return
        running = processes.living()
        if not running or used_bytes() <= self.limit_bytes:
            return
        largest = max(running, key=lambda process: process.resident_pages)
        self._victim = largest.pid
        processes.send_signal([largest.pid], signal.SIGKILL)
        self.killed_marks.add(largest.mark)
        uplink.notify(notice="out_of_memory", process=largest.name)


guard = MemoryGuard()


class SetMemory(Stream):
    def start(self) -> None:
        guard.start(self.request["memory_bytes"])
        self.finish()
