"""Lends a sandbox memory beyond its limit, for moments in which passing it would kill the whole sandbox.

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

MOST_BYTES = 3072 * MIB
# The limit is kept this far ahead of a sandbox that has come near it.
LEAD_BYTES = 512 * MIB
# No sandbox fills memory faster, so one that is far from its limit is seldom looked at.
FASTEST_BYTES_PER_SECOND, TICK_SECONDS = 4096 * MIB, 0.03
# A hog's use keeps moving until the agent has killed it. One that rests has nobody to kill it.
RESTING_SECONDS = 10
# Time over the limit is earned back slowly, or a dip under it each minute would keep the loan for good.
GUEST_SECONDS, EARNED_BACK_PER_SECOND = 60, 0.1
# Go takes minutes to give its heap back.
HEAP_SECONDS = 1200


def spare_host_bytes() -> int:
    """What may be lent. It is negative once the host has less than a tenth of its memory left."""
    text = Path("/proc/meminfo").read_text()
    total, available = map(int, re.findall(r"^Mem(?:Total|Available):\s+(\d+)", text, re.MULTILINE))
    return (available - total // 10) * 1024


@dataclass
class _Account:
    cgroup: Cgroup
    own_bytes: int
    # What the guest may use. Up to there, it is not about to be killed.
    guest_bytes: int
    limit_bytes: int
    promised_bytes: int = 0
    look_at: float = 0.0
    seen_at: float = field(default_factory=time.monotonic)
    heap_within_at: float = field(default_factory=time.monotonic)
    moved_at: float = field(default_factory=time.monotonic)
    moved_to_bytes: int = 0
    guest_over_seconds: float = 0.0
    overdue: bool = False

    def note(self, heap: int, guest: int, now: float) -> None:
        if heap + guest <= self.own_bytes or self.promised_bytes:
            self.heap_within_at = now
        over = guest > self.own_bytes
        if not over or abs(guest - self.moved_to_bytes) > MIB:
            self.moved_at, self.moved_to_bytes = now, guest
        spent = (now - self.seen_at) * (1 if over else -EARNED_BACK_PER_SECOND)
        self.guest_over_seconds, self.seen_at = max(0.0, self.guest_over_seconds + spent), now
        self.overdue |= (
            now - self.moved_at > RESTING_SECONDS
            or self.guest_over_seconds > GUEST_SECONDS
            or now - self.heap_within_at > HEAP_SECONDS
        )


class Loans:
    """A thread watches the accounts, since the event loop may be busy for longer than a hog takes."""

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._lock = threading.Lock()
        self._watching = False

    def open(self, session: str, cgroup: Cgroup, *, own_bytes: int, guest_bytes: int) -> None:
        account = _Account(cgroup, own_bytes, guest_bytes, cgroup.memory_limit())
        with self._lock:
            self._review(account)
            self._accounts[session] = account
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="loans", daemon=True).start()

    def close(self, session: str) -> None:
        with self._lock:
            self._accounts.pop(session, None)

    def is_overdue(self, session: str) -> bool:
        """It has stayed past its limit, and is to be stopped as if the host had killed it."""
        return bool((account := self._accounts.get(session)) and account.overdue)

    @contextmanager
    def promised(self, session: str, size_bytes: int) -> Iterator[None]:
        """Lends it beforehand, so that nothing rests on this process being quick, or alive."""
        account = self._accounts[session]
        with self._lock:
            account.promised_bytes = size_bytes
            self._review(account)
        try:
            yield
        finally:
            account.promised_bytes, account.look_at = 0, 0.0

    def _watch(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with self._lock:
                if not self._accounts:
                    self._watching = False
                    return
                now = time.monotonic()
                for account in self._accounts.values():
                    if account.look_at <= now:
                        # Its cgroup has gone, or its use has just risen past the limit that it was to get.
                        with suppress(OSError):
                            self._review(account)

    def _review(self, account: _Account) -> None:
        (heap, guest), now = account.cgroup.held_bytes(), time.monotonic()
        held, wanted = heap + guest, account.own_bytes + account.promised_bytes
        if held > account.guest_bytes:
            spare = spare_host_bytes()
            reach = min(held + min(LEAD_BYTES, max(0, spare)), account.own_bytes + MOST_BYTES)
            # Never down onto what it holds, which would kill it at once.
            wanted = max(wanted, reach, min(account.limit_bytes, held + LEAD_BYTES))
            account.overdue |= guest > account.own_bytes and spare < 0
        account.note(heap, guest, now)
        account.look_at = now + (wanted - held - LEAD_BYTES // 4) / FASTEST_BYTES_PER_SECOND
        if wanted != account.limit_bytes:
            account.cgroup.set_memory(wanted)
            account.limit_bytes = wanted
