"""Rate limits, kept in this process's memory so that a request costs no database write."""

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from throttled import Throttled

MAX_KEYS = 50_000


@cache
def _limiter(per_minute: int) -> "Throttled":
    import throttled  # Imported late: it loads Redis's client, which adds 0.1 s to every start.

    store = throttled.MemoryStore(options={"MAX_SIZE": MAX_KEYS})
    # The library's token bucket counts whole seconds and drops fractions of a token. GCRA refills evenly.
    return throttled.Throttled(using="gcra", quota=throttled.per_min(per_minute), store=store)


def spend(key: str, per_minute: int) -> float:
    """Count one request and return 0, or return the seconds to wait. A burst may use a whole minute's."""
    return _limiter(per_minute).limit(key).state.retry_after
