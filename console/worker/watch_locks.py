"""Spreads the watch on the nodes, and so their leases, over the workers, with a short lock in Redis for each.

The leader offers each node that nobody holds as a task, and watches it meanwhile. So a long queue of tasks
stops no lease. Like the leader's lock these only save work: two workers may watch a node for a moment.
"""

import logging
import time
from contextlib import suppress
from typing import NamedTuple, NoReturn

from django.conf import settings
from kombu.exceptions import OperationalError
from redis import RedisError
from redis.exceptions import LockError
from redis.lock import Lock

from console.worker.application import app
from console.worker.leader_election import LOCK_SECONDS, RENEW_SECONDS, LeaderElection, election

# A node is declared lost only after half a lease of one worker's own tries, so a term must be far longer.
LEASES_PER_TERM = 10

log = logging.getLogger(__name__)


class _Held(NamedTuple):
    lock: Lock
    until: float


def _key(name: str) -> str:
    return f"stockade:watch:{name}"


class WatchLocks:
    def __init__(self, election: LeaderElection, term_seconds: float) -> None:
        """After its term a node is offered again, or a worker that starts later would never get one."""
        self._redis, self._election, self._term_seconds = election.redis, election, term_seconds
        self._names, self._taken, self._held = list[str](), set[str](), dict[str, _Held]()
        self._asked_at = 0.0

    def own(self, names: list[str]) -> list[str]:
        """Which of these nodes this worker must watch now. It never waits for Redis."""
        self._names, self._asked_at = names, time.monotonic()
        if not self._election.redis_up:
            return names
        unheld = set(names) - self._taken if self._election.is_leader else set()
        return [name for name in names if name in self._held or name in unheld]

    def take(self, name: str) -> None:
        lock = self._redis.lock(_key(name), timeout=LOCK_SECONDS, blocking=False, thread_local=False)
        with suppress(RedisError):
            if lock.acquire():
                self._held[name] = _Held(lock, time.monotonic() + self._term_seconds)
                log.debug("This worker now watches the node %s", name)

    def keep(self) -> NoReturn:
        while True:
            try:
                for name in self.renew():
                    watch_node.apply_async((name,), expires=LOCK_SECONDS)
            except (RedisError, OperationalError):
                # The election logs the outage.
                self._taken = set()
            time.sleep(RENEW_SECONDS)

    def renew(self) -> list[str]:
        """Returns the nodes that this worker must offer."""
        # A worker whose watch has stalled, as without its database, must not keep nodes from the others.
        names = self._names if time.monotonic() < self._asked_at + LOCK_SECONDS else []
        for name, held in list(self._held.items()):
            with suppress(LockError):
                if name in names and time.monotonic() < held.until:
                    held.lock.reacquire()
                    continue
                held.lock.release()
            self._taken.discard(name)
            del self._held[name]
        if not (names and self._election.is_leader):
            self._taken = set()
            return []
        holders = self._redis.mget(list(map(_key, names)))
        self._taken = {name for name, holder in zip(names, holders, strict=True) if holder}
        return [name for name in names if name not in self._taken]


watch_locks = WatchLocks(election, LEASES_PER_TERM * settings.LEASE_SECONDS)


@app.task
def watch_node(name: str) -> None:
    watch_locks.take(name)
