"""When to try again, and for how long to wait."""

import math
import random
import time

import httpx

from stockade.errors import StockadeError, WaitTimedOut

POLL_SECONDS = 60
# With these the request was not carried out, so even one that is not safe to repeat may be.
_NOT_BEGUN = ("unreachable", "rate_limited", "session_queued", "session_not_ready")
_LASTING = ("start_failed", "runtime_class_unavailable")


class Retries:
    """Counts from the first failure."""

    def __init__(self, seconds: float, *, repeatable: bool = True) -> None:
        self._seconds, self._repeatable = seconds, repeatable
        self._deadline: float | None = None
        self._pause = 0.05

    def pause_after(self, error: StockadeError, response: httpx.Response | None = None) -> float:
        """The seconds until the next try. Raises the error if there is to be none."""
        passing = error.status in (502, 503, 504) or error.code in ("interrupted", "session_busy")
        if not (error.code in _NOT_BEGUN or (self._repeatable and passing and error.code not in _LASTING)):
            raise error
        self._deadline = self._deadline or time.monotonic() + self._seconds
        asked = response.headers.get("Retry-After", "") if response else ""
        self._pause = min(self._pause * 2, 4)
        pause = float(asked) if asked.isdecimal() else self._pause * random.uniform(0.5, 1)
        if time.monotonic() + pause > self._deadline:
            raise error
        return pause


class Wait:
    def __init__(self, seconds: float | None, what: str) -> None:
        self._seconds, self._what = seconds, what
        self._deadline = time.monotonic() + (math.inf if seconds is None else seconds)

    def next_poll(self, most: float = POLL_SECONDS) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise WaitTimedOut("wait_timed_out", f"{self._what} after {self._seconds} s.")
        return min(left, most)
