"""Events that a guest can cause at any rate. Each is counted, but a flood makes few journal entries."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable

from msgspec.structs import replace

from runtimes.protocol.events import CredentialUsed, EgressDenied

UNBATCHED_PER_MINUTE = 60
BATCH_SECONDS = 5
MAX_KINDS_IN_A_BATCH = 20

Countable = EgressDenied | CredentialUsed


class Batcher:
    def __init__(self, report: Callable[[Countable], None]) -> None:
        self._report = report
        self._recent: deque[float] = deque(maxlen=UNBATCHED_PER_MINUTE)
        self._batch: Counter[Countable] = Counter()

    def add(self, event: Countable) -> None:
        now = time.monotonic()
        if len(self._recent) < UNBATCHED_PER_MINUTE or now - self._recent[0] > 60:
            self._recent.append(now)
            self._report(event)
            return
        if not self._batch:
            asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)
        # A batch leaves out what a guest can vary without end.
        if isinstance(event, CredentialUsed):
            event = CredentialUsed(event.credential, event.credential_id, event.host)
        elif len(self._batch) >= MAX_KINDS_IN_A_BATCH and event not in self._batch:
            event = EgressDenied("*", 0, event.reason)
        self._batch[event] += 1

    def flush(self) -> None:
        while self._batch:
            event, count = self._batch.popitem()
            self._report(replace(event, count=count))
