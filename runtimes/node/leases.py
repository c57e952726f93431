"""The leases that the node holds, in memory only."""

import itertools
import time
import uuid

from runtimes.base.syscalls import CLOCK_BOOTTIME
from runtimes.base.waiting import Changes
from runtimes.protocol.errors import NodeError
from runtimes.protocol.leases import GrantLeases, Lease

# By then any older lease has run out too, so nothing can undo a revocation that is forgotten.
KEPT_AFTER_EXPIRY_SECONDS = 60


def clock() -> float:
    """Nobody can set it, and it goes on while the machine sleeps."""
    return time.clock_gettime(CLOCK_BOOTTIME)


class Leases:
    def __init__(self) -> None:
        # A new node numbers its revisions afresh, and its clock may have begun again.
        self.run = uuid.uuid4().hex
        self.revisions = itertools.count(1)
        # When the node's own lease ends. It has one only in an installation with a bucket.
        self.until = 0.0
        self._held: dict[str, Lease] = {}
        self._complete, self._offers = False, Changes()

    def require_run(self, request: GrantLeases) -> None:
        if request.run != self.run:
            raise NodeError("wrong_run", "These leases are for an earlier run of the node.")

    def offer(self, request: GrantLeases) -> list[str]:
        """Take those that are newer than what is held, and return their sessions."""
        self.until, taken = max(self.until, request.until), []
        long_ago = clock() - KEPT_AFTER_EXPIRY_SECONDS
        self._held = {session: lease for session, lease in self._held.items() if lease.expires_at > long_ago}
        for key, lease in request.leases.items():
            if (held := self._held.get(key.hex)) is None or lease.revision > held.revision:
                self._held[key.hex] = lease
                taken.append(key.hex)
        self._complete |= request.complete
        self._offers.notify()
        return taken

    async def names(self, session: str, generation: int) -> bool:
        """Wait to learn whether that sandbox is still this node's to run, with a lease or without."""
        await self._offers.until(lambda: self._complete or session in self._held)
        return session in self._held and self._held[session].generation == generation

    def of(self, session: str, generation: int) -> Lease | None:
        lease = self._held.get(session)
        if lease and lease.admitted and lease.generation == generation and lease.expires_at > clock():
            return lease
        return None
