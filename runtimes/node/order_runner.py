"""Runs a session's current order, which a deletion interrupts."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from runtimes.protocol.errors import NodeError

T = TypeVar("T")

MAX_BACKOFF_SECONDS = 60


def stale() -> NodeError:
    return NodeError("stale_order", "The node has already carried out a later order.")


class OrderRunner:
    def __init__(self) -> None:
        # An order before this operation is not carried out, though the later one may still await the lock.
        self.min_operation = 0
        self._current: tuple[int, asyncio.Task[object]] | None = None
        self._failures, self._retry_at = 0, 0.0

    def interrupt_before(self, operation: int) -> None:
        if operation > self.min_operation:
            self.min_operation, self._retry_at = operation, 0.0
            if self._current and self._current[0] < operation:
                self._current[1].cancel()

    async def run(self, operation: int, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Callers repeat an order many times a second, so one that breaks is refused for longer each time."""
        if time.monotonic() < self._retry_at:
            raise NodeError("node_error", "The node failed at this a moment ago. Its log has the cause.")
        try:
            self._current = operation, (task := asyncio.create_task(work()))
            outcome = await task
        except asyncio.CancelledError:
            if operation < self.min_operation:
                raise stale() from None
            raise
        except Exception:
            self._retry_at = time.monotonic() + min(2**self._failures, MAX_BACKOFF_SECONDS)
            self._failures += 1
            raise
        finally:
            self._current = None
        self._failures = 0
        return outcome
