"""Turns on a thread, for requests that have not yet authenticated and so have no slot."""

import asyncio
from collections.abc import Hashable
from contextlib import ExitStack
from weakref import WeakValueDictionary

from django.conf import settings
from django.http import HttpRequest

from sessions.core.slots import NO_TENANT, Slot

# Authenticating takes one query, so a few at a time are enough.
THREADS_PER_CALLER = 4
THREADS_FOR_UNKNOWN_CALLERS = 32
MAX_KNOWN_CALLERS = 50_000
# These do slow work for anyone. Each counts as one caller, so a flood of it delays only itself.
PUBLIC_PATHS = (
    "/login/sso",
    "/login",
    "/invitations",
    "/healthz",
    "/metrics",
    "/api/v1/docs",
    "/api/v1/openapi.json",
)
_CREDENTIAL_HEADERS = ("HTTP_AUTHORIZATION", "HTTP_X_API_KEY", "HTTP_X_ACCESS_TOKEN")


def _caller_of(request: HttpRequest) -> int:
    return hash(
        (*map(request.META.get, _CREDENTIAL_HEADERS), request.COOKIES.get(settings.SESSION_COOKIE_NAME))
    )


class Queues:
    """Credentials seen before queue with their tenant. In one queue, a burst would hold up everyone."""

    def __init__(self) -> None:
        self._queues: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
        self._unknown = asyncio.Semaphore(THREADS_FOR_UNKNOWN_CALLERS)
        # This grants nothing: it only chooses a queue.
        self._tenants: dict[int, int] = {}

    async def take(self, request: HttpRequest, slot: Slot) -> ExitStack:
        """Wait for a turn. Closing the result ends it."""
        caller = _caller_of(request)
        # So does a signed URL, which is compared with every sandbox.
        signed = "signed URL" if "signature" in request.GET else None
        if path := next(filter(request.path.startswith, PUBLIC_PATHS), signed):
            queues = [self._queue(path)]
        elif caller in self._tenants:
            slot.likely_tenant = self._tenants[caller]
            # By kind too, or a cancel would queue behind its tenant's waits.
            queues = [self._queue((slot.likely_tenant, slot.kind))]
        else:
            queues = [self._queue(caller), self._unknown]
        with ExitStack() as turn:
            for queue in queues:
                await queue.acquire()
                turn.callback(queue.release)
            if not path:
                turn.callback(self._remember, caller, slot)
            return turn.pop_all()

    def _queue(self, key: Hashable) -> asyncio.Semaphore:
        return self._queues.setdefault(key, asyncio.Semaphore(THREADS_PER_CALLER))

    def _remember(self, caller: int, slot: Slot) -> None:
        self._tenants.pop(caller, None)
        if slot.tenant != NO_TENANT:
            self._tenants[caller] = slot.tenant
        if len(self._tenants) > MAX_KNOWN_CALLERS:
            del self._tenants[next(iter(self._tenants))]
