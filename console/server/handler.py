"""Runs each Django request, middleware and all, on one thread of a pool.

Django's own handler starts a thread and a database connection for every request, and hops to the thread and
back for each middleware. That would double the time of a trivial call.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.db import close_old_connections, connections
from django.http import HttpRequest, HttpResponseBase

# A long poll holds a thread, so there may be many. An idle one is reused before another is started.
MAX_THREADS = 2048
MAX_KEPT_CONNECTIONS = 64


class PooledHandler(ASGIHandler):
    def __init__(self) -> None:
        self.load_middleware(is_async=False)
        pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="request")
        self._respond_in_thread = sync_to_async(self._respond, thread_sensitive=False, executor=pool)

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        await self.handle(scope, receive, send)

    async def run_get_response(self, request: HttpRequest) -> HttpResponseBase:
        return await self._respond_in_thread(request)

    def _respond(self, request: HttpRequest) -> HttpResponseBase:
        close_old_connections()
        try:
            return self.get_response(request)
        finally:
            if threading.active_count() > MAX_KEPT_CONNECTIONS:
                connections.close_all()
