"""Rate limits, kept in Redis or in this process's memory, so that a request costs no database write."""

import logging
import time
from functools import cache
from typing import TYPE_CHECKING

from django.conf import settings

if TYPE_CHECKING:
    from throttled import Throttled

MAX_KEYS = 50_000
REDIS_SECONDS = 0.5
# While Redis is away, one request tries it this often, and the others do not wait for it.
RETRY_SECONDS = 5

log = logging.getLogger(__name__)
_retry_at = 0.0


@cache
def _limiter(per_minute: int, redis_url: str | None) -> "Throttled":
    import throttled  # Imported late: it loads Redis's client, which adds 0.1 s to every start.

    options = dict.fromkeys(("SOCKET_TIMEOUT", "SOCKET_CONNECT_TIMEOUT"), REDIS_SECONDS) | {
        "CONNECTION_POOL_KWARGS": {"max_connections": settings.MAX_OPEN_REQUESTS}
    }
    store = (
        throttled.RedisStore(redis_url, options)
        if redis_url
        else throttled.MemoryStore(options={"MAX_SIZE": MAX_KEYS})
    )
    # The library's token bucket counts whole seconds and drops fractions of a token. GCRA refills evenly.
    quota = throttled.per_min(per_minute)
    return throttled.Throttled(using="gcra", quota=quota, store=store, key_prefix="stockade:rates")


def spend(key: str, per_minute: int) -> float:
    """Count one request and return 0, or return the seconds to wait. A burst may use a whole minute's."""
    if settings.REDIS_URL and (wait := _spend_shared(key, per_minute)) is not None:
        return wait
    return _limiter(per_minute, None).limit(key).state.retry_after


def _spend_shared(key: str, per_minute: int) -> float | None:
    """None while Redis is away."""
    global _retry_at
    from throttled.exceptions import StoreUnavailableError

    if was_away := bool(_retry_at):
        if time.monotonic() < _retry_at:
            return None
        _retry_at = time.monotonic() + RETRY_SECONDS
    try:
        wait = _limiter(per_minute, settings.REDIS_URL).limit(key).state.retry_after
    except StoreUnavailableError as error:
        if not _retry_at:
            log.warning("Redis cannot be reached, so each process limits rates alone: %s", error.__cause__)
        _retry_at = time.monotonic() + RETRY_SECONDS
        return None
    if was_away:
        _retry_at = 0.0
    return wait
