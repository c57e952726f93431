"""The activity of a sandbox that the node can neither freeze nor measure. Only its agent knows its usage.

A false figure gains a guest nothing that real work would not: its limits are its machine's to enforce.
"""

import asyncio
from contextlib import suppress

from runtimes.drivers.contract import Inspection
from runtimes.drivers.streams import GuestMessage
from runtimes.node.activity import TICK_SECONDS, Activity

# Every question goes through the API server, so a sandbox is asked less often the longer it is quiet.
SLOWEST_TICK_SECONDS = 15
# Multiplies the agent's timeout. With no cgroup to look at, a busy one looks like a dead one.
TIMEOUT_FACTOR = 3
_MAX_FIGURE = 2.0**60


class RemoteActivity(Activity):
    _reported = Inspection(alive=True)

    @property
    def writes_nothing(self) -> bool:
        return self.quiet_seconds >= self._settings.freeze_seconds

    def touch(self, reason: str | None = None) -> None:
        super().touch(reason)
        self.sizes = None

    async def inspect(self) -> Inspection:
        return self._reported

    async def _ping(self) -> GuestMessage | None:
        seconds = TIMEOUT_FACTOR * self._settings.agent_seconds
        answer = await self._link.ping(seconds, busy=not any(self._awake_reasons()), usage=True)
        if answer is None and not self._link.closed:
            # It may be the way there that has failed, so the node tries another connection.
            self._on_failure(None)
        with suppress(TypeError, LookupError, ValueError, OverflowError):
            cpu, memory = (float((answer or {})[name]) for name in ("cpu_seconds", "memory_bytes"))
            if 0 <= cpu < _MAX_FIGURE and 0 <= memory < _MAX_FIGURE:
                self._reported = Inspection(True, max(cpu, self._reported.cpu_seconds), int(memory))
        return answer

    async def _next_tick(self) -> None:
        await asyncio.sleep(min(max(TICK_SECONDS, self.quiet_seconds / 2), SLOWEST_TICK_SECONDS))

    async def _freeze_if_quiet(self) -> None:
        """Without a lease it runs on, with no way in or out."""
