"""The bound on each tenant's open requests, kept in this process's memory.

A wait, stream, transfer or websocket holds descriptors, and often a thread. So every request takes a slot
when it authenticates, and keeps it until its answer and all of its threads have ended.
"""

import enum
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from django.conf import settings

from runtimes.base.descriptors import descriptor_limit
from sessions.core.errors import TooMany
from sessions.core.turns import Turns

# The shared pool has this many times one tenant's limit, and each reserve is that much smaller.
POOL_FACTOR = 6
# A slot can hold five descriptors. The rest are for the reserves, and for connections that have no slot.
DESCRIPTORS_PER_SLOT = 12
# What a tenant may take of any pool, however full.
GUARANTEED_SLOTS = 4
RETRY_AFTER_SECONDS = 2
# Beyond this many, a tenant's waits poll more slowly, or together they would take all of the CPU.
FULL_RATE_POLLERS = 8
MAX_PAUSE_SECONDS = 2.0
# When a turn lapses. The first is short, since a request often blocks in it, as on a start or a transfer.
FIRST_TURN_SECONDS, TURN_SECONDS = 0.05, 1.0
# These count like tenants, whose ids start at 1.
OPERATOR, NO_TENANT = 0, -1

_lock = threading.Lock()
_pollers: Counter[int] = Counter()
_turns = Turns()


class Kind(enum.Enum):
    """Reads and stops each have a reserve, so that waits cannot shut them out."""

    WAIT = "waits, streams, transfers and websockets"
    READ = "reads"
    STOP = "cancels, suspensions and deletions"


class Pool:
    """A tenant may hold at most half as many as are free, so that each leaves room for the next."""

    def __init__(self, size: int, per_tenant: int) -> None:
        self._size, self._per_tenant = size, per_tenant
        self.held: Counter[int] = Counter()

    def has_room_for(self, tenant: int, portion: float = 1) -> bool:
        share = (self._size - self.held.total()) / 2
        return self.held[tenant] < portion * min(self._per_tenant, max(GUARANTEED_SLOTS, share))


@cache
def _pools() -> dict[Kind, list[Pool]]:
    limit = settings.MAX_OPEN_REQUESTS
    size = min(POOL_FACTOR * limit, descriptor_limit() // DESCRIPTORS_PER_SLOT)
    shared = Pool(size, limit)
    reserves = {kind: [shared, Pool(size // POOL_FACTOR, limit)] for kind in (Kind.READ, Kind.STOP)}
    return {Kind.WAIT: [shared], **reserves}


class Slot:
    """One request's claim. The server makes it, and it counts for nothing until `take`."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.tenant = self.likely_tenant = NO_TENANT
        self.refused = False
        self.on_taken: Callable[[], object] = lambda: None
        self.abandoned = threading.Event()
        self._outlives_client = False
        self._pool: Pool | None = None
        self._users = 0
        self._interrupts: list[Callable[[], None]] = []

    @property
    def taken(self) -> bool:
        return self._pool is not None

    def take(self, tenants: list[int], portion: float = 1) -> None:
        """Count it against whichever of these has the fewest, if that holds under `portion` of its limit."""
        with _lock:
            pools = _pools()[self.kind]
            self.tenant = min(tenants, key=pools[0].held.__getitem__)
            self._pool = next((pool for pool in pools if pool.has_room_for(self.tenant, portion)), None)
            if self._pool is None:
                self.refused = True
                raise TooMany(
                    "rate_limited",
                    f"The tenant has too many {self.kind.value} open at once. Close some, or try again.",
                    retry_after_seconds=RETRY_AFTER_SECONDS,
                )
            self._pool.held[self.tenant] += 1
        self.on_taken()

    def take_first_turn(self) -> None:
        """Before it authenticates, for the tenant that its credentials had last time."""
        if self.likely_tenant != NO_TENANT and self.kind is not Kind.STOP:
            _turns.take(self, self.likely_tenant, FIRST_TURN_SECONDS, only_if_heavy=True)

    def take_turn(self) -> None:
        if self.taken and self.kind is Kind.WAIT:
            _turns.take(self, self.tenant, TURN_SECONDS)

    def end_turn(self) -> None:
        _turns.end(self)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The last user gives it back. A thread can outlive the request that started it."""
        with _lock:
            self._users += 1
        try:
            yield
        finally:
            self.end_turn()
            with _lock:
                self._users -= 1
                if self._pool and not self._users:
                    self._pool.held[self.tenant] -= 1
                    self._pool = None

    def outlive_client(self) -> None:
        """Let its waits run their course even if the client goes, or has gone."""
        with _lock:
            self._outlives_client = True
            self.abandoned.clear()

    def abandon(self) -> None:
        """Its client has gone."""
        with _lock:
            if self._outlives_client:
                return
            self.abandoned.set()
            for interrupt in self._interrupts:
                interrupt()

    def on_abandoned(self, interrupt: Callable[[], None]) -> None:
        with _lock:
            self._interrupts.append(interrupt)
            if self.abandoned.is_set():
                interrupt()

    @contextmanager
    def when_abandoned(self, interrupt: Callable[[], None]) -> Iterator[None]:
        self.on_abandoned(interrupt)
        try:
            yield
        finally:
            with _lock:
                self._interrupts.remove(interrupt)


# None outside the web server.
current: ContextVar[Slot | None] = ContextVar("slot", default=None)


def client_gone() -> bool:
    """If so, a wait must end as if its time were up."""
    slot = current.get()
    return slot is not None and slot.abandoned.is_set()


def take_turn() -> None:
    """Before work that many waits may begin at the same moment."""
    if slot := current.get():
        slot.take_turn()


def pause(seconds: float) -> None:
    """Sleep between two polls of a wait. It ends early if the client goes."""
    if not (slot := current.get()):
        time.sleep(seconds)
        return
    with _lock:
        _pollers[slot.tenant] += 1
        slowdown = max(1.0, _pollers[slot.tenant] / FULL_RATE_POLLERS)
    slot.end_turn()
    slot.abandoned.wait(min(seconds * slowdown, MAX_PAUSE_SECONDS))
    with _lock:
        _pollers[slot.tenant] -= 1
    slot.take_turn()
