"""Reports that a guest can cause at any rate. Each is counted, but a flood makes few entries."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

ONE_BY_ONE_PER_MINUTE = 60
BATCH_SECONDS = 5
MAX_KINDS_IN_A_BATCH = 20

Key = tuple[tuple[str, Any], ...]


class Tally:
    def __init__(self, report: Callable[..., None], overflow: dict[str, Any] | None = None) -> None:
        """`overflow` replaces the fields that a guest can vary without end, once a batch is full."""
        self._report, self._overflow = report, overflow or {}
        self._recent: deque[float] = deque(maxlen=ONE_BY_ONE_PER_MINUTE)
        self._batch: Counter[Key] = Counter()

    def add(self, fields: dict[str, Any], **particulars: Any) -> None:
        """`particulars` are left out when reports are batched."""
        now = time.monotonic()
        if len(self._recent) < ONE_BY_ONE_PER_MINUTE or now - self._recent[0] > 60:
            self._recent.append(now)
            self._report(**fields, **particulars, count=1)
            return
        if not self._batch:
            asyncio.get_running_loop().call_later(BATCH_SECONDS, self.flush)
        if len(self._batch) >= MAX_KINDS_IN_A_BATCH and tuple(fields.items()) not in self._batch:
            fields = fields | self._overflow
        self._batch[tuple(fields.items())] += 1

    def flush(self) -> None:
        while self._batch:
            fields, count = self._batch.popitem()
            self._report(**dict(fields), count=count)
