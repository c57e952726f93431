"""A small event loop. asyncio would add megabytes to every sandbox and snapshot, and slow each start."""

import heapq
import itertools
import select
import time
from collections.abc import Callable

Callback = Callable[[], object]


class Loop:
    def __init__(self) -> None:
        self.readers: dict[int, Callback] = {}
        self.writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()

    def later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def run_once(self) -> None:
        # poll keeps no state in the kernel, so nothing goes stale when a restore replaces the channel.
        events = dict.fromkeys(self.readers, select.POLLIN)
        for fd in self.writers:
            events[fd] = events.get(fd, 0) | select.POLLOUT
        poller = select.poll()
        for fd, mask in events.items():
            poller.register(fd, mask)
        wait_ms = max(0.0, self._timers[0][0] - time.monotonic()) * 1000 if self._timers else None
        for fd, mask in poller.poll(wait_ms):
            if mask & ~select.POLLOUT and fd in self.readers:
                self.readers[fd]()
            if mask & ~select.POLLIN and fd in self.writers:
                self.writers[fd]()
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            heapq.heappop(self._timers)[2]()


loop = Loop()
