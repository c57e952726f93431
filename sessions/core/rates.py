"""Rate limits, kept in this process's memory so that a request costs no database write."""

from functools import cache

from throttled import MemoryStore, Throttled, per_min

MAX_KEYS = 50_000


@cache
def _limiter(per_minute: int) -> Throttled:
    # The library's token bucket counts whole seconds and drops fractions of a token. GCRA refills evenly.
    return Throttled(
        using="gcra", quota=per_min(per_minute), store=MemoryStore(options={"MAX_SIZE": MAX_KEYS})
    )


def spend(key: str, per_minute: int) -> float:
    """Count one request and return 0, or return the seconds to wait. A burst may use a whole minute's."""
    return _limiter(per_minute).limit(key).state.retry_after
