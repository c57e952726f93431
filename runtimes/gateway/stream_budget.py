"""The limits that all the HTTP/2 connections of one session share."""

import time
from dataclasses import dataclass

MAX_STREAMS = 256
# Those with a window that is large enough for a fast download from far away.
MAX_WIDE_STREAMS = 8
# A request that is cancelled at once costs the sandbox little, and the server as much as any other.
MAX_RESETS, RESET_SECONDS = 1000, 10


@dataclass
class StreamBudget:
    streams: int = 0
    wide_streams: int = 0
    _resets: int = 0
    _resets_since: float = 0

    def allows_reset(self) -> bool:
        if (now := time.monotonic()) > self._resets_since + RESET_SECONDS:
            self._resets, self._resets_since = 0, now
        self._resets += 1
        return self._resets <= MAX_RESETS
