"""The order that a session has under way, which a deletion interrupts."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from runtimes.protocol.wire import Fields, NodeError

Work = Callable[[], Coroutine[Any, Any, Fields]]

LONGEST_BACK_OFF_SECONDS = 60


def stale() -> NodeError:
    return NodeError("stale_order", "The node has already carried out a later order.")


class Orders:
    def __init__(self) -> None:
        # An order before this operation is not carried out, though the later one may still await the lock.
        self.first_wanted = 0
        self._under_way: tuple[int, asyncio.Task[Fields]] | None = None
        self._failures, self._retry_at = 0, 0.0

    def interrupt_before(self, operation: int) -> None:
        if operation > self.first_wanted:
            self.first_wanted, self._retry_at = operation, 0.0
            if self._under_way and self._under_way[0] < operation:
                self._under_way[1].cancel()

    async def run(self, operation: int, work: Work) -> Fields:
        """Callers repeat an order many times a second, so one that breaks is refused for longer each time."""
        if time.monotonic() < self._retry_at:
            raise NodeError("node_error", "The node failed at this a moment ago. Its log has the cause.")
        try:
            self._under_way = operation, asyncio.create_task(work())
            answer = await self._under_way[1]
        except asyncio.CancelledError:
            if operation < self.first_wanted:
                raise stale() from None
            raise
        except Exception:
            self._retry_at = time.monotonic() + min(2**self._failures, LONGEST_BACK_OFF_SECONDS)
            self._failures += 1
            raise
        finally:
            self._under_way = None
        self._failures = 0
        return answer
