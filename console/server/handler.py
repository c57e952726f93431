"""Runs each Django request, middleware and all, on one thread of a pool.

Django's own handler starts a thread and a database connection for every request, and hops to the thread and
back for each middleware. That would double the time of a trivial call.
"""

import asyncio
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import IO, Any

from asgiref.sync import sync_to_async
from django.core.exceptions import RequestAborted
from django.core.files.utils import FileProxyMixin
from django.core.handlers.asgi import ASGIHandler
from django.db import close_old_connections
from django.http import HttpRequest, HttpResponseBase

from console.common.threads import REQUEST_THREADS
from console.server.anonymous import Queues
from sessions.core import slots


class _Body(FileProxyMixin):
    """Django closes a body once its client has gone, though the view's thread may have yet to read it."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file: IO[bytes] = file
        self.reader: asyncio.Task[HttpResponseBase] | None = None

    def close(self) -> None:
        if self.reader and not self.reader.done():
            self.reader.add_done_callback(lambda _: self.file.close())
        else:
            self.file.close()


class PooledHandler(ASGIHandler):
    def __init__(self) -> None:
        self.load_middleware(is_async=False)
        self._respond_in_thread: Any = sync_to_async(  # type: ignore[call-overload]
            self._respond, thread_sensitive=False, executor=REQUEST_THREADS
        )
        self._queues = Queues()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        """In place of `handle`, whose two signals each wait for a thread that all requests share."""
        try:
            body = await self.read_body(receive)
        except RequestAborted:
            return
        with closing(body):
            answering = asyncio.create_task(self._answer(scope, body, send))
            # After the body, the only message is that the client has gone.
            leaving = asyncio.create_task(receive())
            leaving.add_done_callback(lambda _: answering.cancel())
            try:
                await answering
            except asyncio.CancelledError:
                if not leaving.done():
                    raise
            finally:
                leaving.cancel()

    async def _answer(self, scope: dict[str, Any], body: _Body, send: Any) -> None:
        request, response = self.create_request(scope, body)
        if request is not None:
            response = await self.run_get_response(request)
        try:
            await self.send_response(response, send)
        finally:
            if response.streaming:
                await sync_to_async(response.close)()

    async def read_body(self, receive: Any) -> Any:
        return _Body(await super().read_body(receive))

    def create_request(self, scope: Mapping[str, Any], body_file: Any) -> Any:
        return super().create_request({**scope, "body": body_file}, body_file)

    async def run_get_response(self, request: HttpRequest) -> HttpResponseBase:
        slot = slots.current.get()
        assert slot
        turn = await self._queues.take(request, slot)
        slot.on_taken = partial(asyncio.get_running_loop().call_soon_threadsafe, turn.close)
        responding = asyncio.create_task(self._respond_in_thread(request, slot))
        request.scope["body"].reader = responding  # type: ignore[attr-defined]
        responding.add_done_callback(lambda _: turn.close())
        # A client that leaves cancels this, but not the thread, which must go on being counted.
        return await asyncio.shield(responding)

    def _respond(self, request: HttpRequest, slot: slots.Slot) -> HttpResponseBase:
        close_old_connections()
        with slot.in_use():
            slot.take_first_turn()
            response = self.get_response(request)
        if not response.streaming:
            response.close()
        if slot.refused:
            response["Retry-After"] = slots.RETRY_AFTER_SECONDS
        return response
