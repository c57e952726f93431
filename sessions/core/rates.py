"""Token buckets, kept in this process's memory so that a request costs no write."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

MAX_BUCKETS = 50_000


class Buckets:
    """Each holds a minute's requests, and refills evenly."""

    def __init__(self, most: int = MAX_BUCKETS) -> None:
        self._most = most
        self._lock = threading.Lock()
        # What was left and when, with the least recently used first.
        self._levels: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def spend(self, key: Hashable, per_minute: int, now: float) -> float:
        """Take one request and return 0, or take nothing and return the seconds until there is one."""
        with self._lock:
            left, then = self._levels.pop(key, (per_minute, now))
            # Threads read the clock before they queue here, so it may seem to go back.
            now = max(now, then)
            left = min(per_minute, left + (now - then) * per_minute / 60)
            self._levels[key] = (left - 1 if left >= 1 else left, now)
            if len(self._levels) > self._most:
                self._levels.popitem(last=False)
        return max(0, (1 - left) * 60 / per_minute)
