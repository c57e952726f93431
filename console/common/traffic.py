"""Counting, timing and logging requests. Each is known by its route's pattern, as a path may be a secret."""

import logging
import time
import uuid
from collections.abc import Callable

from django.http import HttpRequest, HttpResponseBase
from prometheus_client import Counter, Histogram

from console.common import logs
from sessions.core.actors import Actor
from sessions.models import User

logger = logging.getLogger("console.traffic")  # Operators filter by this name.

# A client may make up methods and paths, and each new label would be kept for ever.
METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
NO_ROUTE = "unmatched"

REQUESTS = Counter(
    "stockade_http_requests", "Requests answered.", ["method", "route", "status"], registry=None
)
DURATIONS = Histogram(
    "stockade_http_request_duration_seconds",
    "The time until a response begins, with any wait that the caller asked for.",
    ["method", "route"],
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30, 300),
    registry=None,
)


def record(method: str, route: str, status: int, began: float, actor: Actor | None) -> None:
    seconds = time.monotonic() - began
    REQUESTS.labels(method, route, status).inc()
    DURATIONS.labels(method, route).observe(seconds)
    fields = {
        "method": method,
        "route": route,
        "status": status,
        "duration_ms": round(seconds * 1000, 1),
        "actor": actor.name if actor else None,
        "token_id": str(actor.token.id) if actor and actor.token else None,
    }
    logger.info("request", extra={"fields": fields})


def _actor_of(request: HttpRequest) -> Actor | None:
    """The actor that the API or a page authenticated. Reading `request.user` would cost queries."""
    found = (getattr(request, name, None) for name in ("auth", "actor"))
    user = getattr(request, "_cached_user", None)
    signed_in = Actor(user) if isinstance(user, User) else None
    return next((actor for actor in found if isinstance(actor, Actor)), signed_in)


def observe(
    get_response: Callable[[HttpRequest], HttpResponseBase],
) -> Callable[[HttpRequest], HttpResponseBase]:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        began, request_id = time.monotonic(), uuid.uuid4().hex
        outer = logs.request_id.set(request_id)
        try:
            response = get_response(request)
            response["X-Request-ID"] = request_id
            method = request.method if request.method in METHODS else "OTHER"
            route = f"/{request.resolver_match.route}" if request.resolver_match else NO_ROUTE
            record(str(method), route, response.status_code, began, _actor_of(request))
            return response
        finally:
            logs.request_id.reset(outer)

    return middleware
