"""Runs each Django request, middleware and all, on one thread of a pool.

Django's own handler starts a thread and a database connection for every request, and hops to the thread and
back for each middleware. That would double the time of a trivial call.
"""

import asyncio
import threading
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.db import close_old_connections, connections
from django.http import HttpRequest, HttpResponseBase

from console.common.threads import REQUEST_THREADS
from sessions.core import slots

MAX_KEPT_CONNECTIONS = 64
# Threads for requests that have not yet authenticated, which takes one query.
MAX_ANONYMOUS_THREADS = 32
# These do slow work for anyone. Each has threads of its own, so a flood of one delays only itself.
PUBLIC_PATHS = ("/login", "/invitations", "/healthz", "/metrics", "/api/v1/docs", "/api/v1/openapi.json")
MAX_THREADS_PER_PUBLIC_PATH = 8


class PooledHandler(ASGIHandler):
    def __init__(self) -> None:
        self.load_middleware(is_async=False)
        self._respond_in_thread: Any = sync_to_async(
            self._respond, thread_sensitive=False, executor=REQUEST_THREADS
        )
        self._anonymous = asyncio.Semaphore(MAX_ANONYMOUS_THREADS)
        self._public = {path: asyncio.Semaphore(MAX_THREADS_PER_PUBLIC_PATH) for path in PUBLIC_PATHS}

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        await self.handle(scope, receive, send)

    async def run_get_response(self, request: HttpRequest) -> HttpResponseBase:
        slot = slots.current.get()
        assert slot
        public = (each for path, each in self._public.items() if request.path.startswith(path))
        semaphore = next(public, self._anonymous)
        await semaphore.acquire()
        unreleased = [semaphore]

        def release(_: object = None) -> None:
            if unreleased:
                unreleased.pop().release()

        slot.on_taken = partial(asyncio.get_running_loop().call_soon_threadsafe, release)
        responding = asyncio.create_task(self._respond_in_thread(request, slot))
        responding.add_done_callback(release)
        # A client that leaves cancels this, but not the thread, which must go on being counted.
        return await asyncio.shield(responding)

    def _respond(self, request: HttpRequest, slot: slots.Slot) -> HttpResponseBase:
        close_old_connections()
        try:
            with slot.in_use():
                response = self.get_response(request)
        finally:
            if threading.active_count() > MAX_KEPT_CONNECTIONS:
                connections.close_all()
        if slot.refused:
            response["Retry-After"] = slots.RETRY_AFTER_SECONDS
        return response
