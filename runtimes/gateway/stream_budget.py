"""The limits that all the HTTP/2 connections of one session share."""

import time
from dataclasses import dataclass

from runtimes.protocol.leases import Denied

MAX_STREAMS = 256
# Those with a window that is large enough for a fast download from far away.
MAX_WIDE_STREAMS = 8
# A request that is cancelled at once costs the sandbox little, and the server as much as any other.
MAX_RESETS, RESET_SECONDS = 2000, 60


@dataclass
class StreamBudget:
    streams: int = 0
    wide_streams: int = 0
    _resets: int = 0
    _resets_since: float = -RESET_SECONDS

    def count_reset(self) -> None:
        if (now := time.monotonic()) > self._resets_since + RESET_SECONDS:
            self._resets, self._resets_since = 0, now
        self._resets += 1

    def denial(self) -> Denied | None:
        """Why no further stream may begin just now."""
        if self.streams >= MAX_STREAMS:
            detail = f"A session may have {MAX_STREAMS} HTTP/2 requests under way."
        elif self._resets >= MAX_RESETS and time.monotonic() <= self._resets_since + RESET_SECONDS:
            detail = f"A session may cancel {MAX_RESETS} HTTP/2 requests in {RESET_SECONDS} s. Wait a while."
        else:
            return None
        return Denied("too_many_streams", detail, status=429)
