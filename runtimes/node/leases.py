"""The leases that the node holds, in memory only."""

import time
import uuid

from runtimes.protocol.errors import NodeError
from runtimes.protocol.leases import GrantLeases, Lease


class Leases:
    def __init__(self) -> None:
        # A new node knows no revisions. So a lease names the run that it is for, which its issuer learnt
        # before reading the database, and one that was read before this node began is refused.
        self.run = uuid.uuid4().hex
        self._held: dict[str, Lease] = {}

    def offer(self, request: GrantLeases) -> list[str]:
        """Take those that are newer than what is held, and return their sessions."""
        if request.run != self.run:
            raise NodeError("wrong_run", "These leases are for an earlier run of the node.")
        now, taken = time.time(), []
        # Any older lease has run out too, so nothing can undo a revocation that is forgotten here.
        self._held = {session: lease for session, lease in self._held.items() if lease.expires_at > now}
        for key, lease in request.leases.items():
            if (held := self._held.get(key.hex)) is None or lease.revision > held.revision:
                self._held[key.hex] = lease
                taken.append(key.hex)
        return taken

    def of(self, session: str, generation: int) -> Lease | None:
        lease = self._held.get(session)
        if lease and lease.admitted and lease.generation == generation and lease.expires_at > time.time():
            return lease
        return None
