"""Raises a sandbox's memory limit for short bursts that would otherwise get the whole sandbox killed.

gVisor cannot end a process in the middle of a system call, and one `read` can fill 2 GiB. It also copies a
sandbox's state through its own heap, for a checkpoint and for a restore.
"""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from runtimes.base.sizes import MIB
from runtimes.drivers.cgroups import Cgroup

MAX_BURST_BYTES = 3072 * MIB
# The limit is kept this far ahead of a sandbox that has come near it.
HEADROOM_BYTES = 512 * MIB
# No sandbox fills memory faster, so one that is far from its limit is seldom checked.
FASTEST_BYTES_PER_SECOND, TICK_SECONDS = 4096 * MIB, 0.03
# Usage keeps changing until the agent kills the process. Steady usage means that the agent is not acting.
STEADY_SECONDS = 10
# Time over the limit decays slowly, or a dip under it each minute would allow a permanent burst.
GUEST_SECONDS, DECAY_PER_SECOND = 60, 0.1
# Go takes minutes to give its heap back.
HEAP_SECONDS = 1200


def spare_host_bytes() -> int:
    """Memory available for bursts. Negative once the host has less than a tenth of its memory left."""
    text = Path("/proc/meminfo").read_text()
    total, available = map(int, re.findall(r"^Mem(?:Total|Available):\s+(\d+)", text, re.MULTILINE))
    return (available - total // 10) * 1024


@dataclass
class _Usage:
    cgroup: Cgroup
    base_bytes: int
    # What the guest may use. Up to there, it is not about to be killed.
    guest_bytes: int
    limit_bytes: int
    reserved_bytes: int = 0
    check_at: float = 0.0
    seen_at: float = field(default_factory=time.monotonic)
    heap_within_at: float = field(default_factory=time.monotonic)
    changed_at: float = field(default_factory=time.monotonic)
    changed_to_bytes: int = 0
    guest_over_seconds: float = 0.0
    exceeded: bool = False

    def record(self, heap: int, guest: int, now: float) -> None:
        if heap + guest <= self.base_bytes or self.reserved_bytes:
            self.heap_within_at = now
        over = guest > self.base_bytes
        if not over or abs(guest - self.changed_to_bytes) > MIB:
            self.changed_at, self.changed_to_bytes = now, guest
        spent = (now - self.seen_at) * (1 if over else -DECAY_PER_SECOND)
        self.guest_over_seconds, self.seen_at = max(0.0, self.guest_over_seconds + spent), now
        self.exceeded |= (
            now - self.changed_at > STEADY_SECONDS
            or self.guest_over_seconds > GUEST_SECONDS
            or now - self.heap_within_at > HEAP_SECONDS
        )


class MemoryBursts:
    """A thread watches usage, since the event loop may be busy for longer than it takes to fill memory."""

    def __init__(self) -> None:
        self._usages: dict[str, _Usage] = {}
        self._lock = threading.Lock()
        self._watching = False

    def open(self, session: str, cgroup: Cgroup, *, base_bytes: int, guest_bytes: int) -> None:
        usage = _Usage(cgroup, base_bytes, guest_bytes, cgroup.memory_limit())
        with self._lock:
            self._adjust(usage)
            self._usages[session] = usage
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="memory-bursts", daemon=True).start()

    def close(self, session: str) -> None:
        with self._lock:
            self._usages.pop(session, None)

    def is_exceeded(self, session: str) -> bool:
        """It has stayed past its limit, and is to be stopped as if the host had killed it."""
        return bool((usage := self._usages.get(session)) and usage.exceeded)

    @contextmanager
    def reserved(self, session: str, size_bytes: int) -> Iterator[None]:
        """Raise the limit in advance, so that nothing depends on this process being fast, or alive."""
        usage = self._usages[session]
        with self._lock:
            usage.reserved_bytes = size_bytes
            self._adjust(usage)
        try:
            yield
        finally:
            usage.reserved_bytes, usage.check_at = 0, 0.0

    def _watch(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with self._lock:
                if not self._usages:
                    self._watching = False
                    return
                now = time.monotonic()
                for usage in self._usages.values():
                    if usage.check_at <= now:
                        # Its cgroup has gone, or its use has just risen past the limit that it was to get.
                        with suppress(OSError):
                            self._adjust(usage)

    def _adjust(self, usage: _Usage) -> None:
        (heap, guest), now = usage.cgroup.held_bytes(), time.monotonic()
        used, wanted = heap + guest, usage.base_bytes + usage.reserved_bytes
        if used > usage.guest_bytes:
            spare = spare_host_bytes()
            burst = min(used + min(HEADROOM_BYTES, max(0, spare)), usage.base_bytes + MAX_BURST_BYTES)
            # Never lowered to its current usage, which would kill it at once.
            wanted = max(wanted, burst, min(usage.limit_bytes, used + HEADROOM_BYTES))
            usage.exceeded |= guest > usage.base_bytes and spare < 0
        usage.record(heap, guest, now)
        usage.check_at = now + (wanted - used - HEADROOM_BYTES // 4) / FASTEST_BYTES_PER_SECOND
        if wanted != usage.limit_bytes:
            usage.cgroup.set_memory(wanted)
            usage.limit_bytes = wanted
