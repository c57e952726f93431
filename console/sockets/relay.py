"""The base of the websockets: authentication, and relaying a call to the node."""

import asyncio
import time
from contextlib import suppress
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlsplit

from channels.consumer import get_handler_name
from channels.generic.websocket import AsyncWebsocketConsumer
from django.conf import settings
from django.http.cookie import parse_cookie
from django.http.request import split_domain_port, validate_host

from console.common import problems, revocation, threads, traffic
from console.common.streaming import Check, Guarded
from runtimes.protocol.client import Call
from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden, NotFound, Refusal, TooMany, Unauthenticated

Sent = TypeVar("Sent")
Received = TypeVar("Received")

DENIED, GONE, TRY_AGAIN = 4403, 4404, 1013
# Percent-encoded, it still fits the 4 KiB of headers that nginx takes.
MAX_DETAIL_LENGTH = 300


def _require_own_origin(headers: dict[str, str]) -> None:
    """A browser sends its cookie with a handshake that any site starts, even one on another port here."""
    origin, host = headers.get("origin", ""), headers.get("host", "")
    known_host = validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS)
    same_origin = origin == f"{urlsplit(settings.PUBLIC_URL).scheme}://{host}"
    if origin != settings.PUBLIC_URL and not (known_host and same_origin):
        raise Forbidden("wrong_origin", "Open it from Stockade's own pages, or send a bearer token.")


class RelaySocket(AsyncWebsocketConsumer, Generic[Sent, Received]):
    relay: Guarded[Sent, Received]
    _opened_by: Actor | None = None
    _pump_task: asyncio.Task[None] | None = None

    def __init__(self, route: str = traffic.NO_ROUTE) -> None:
        super().__init__()
        self.route = route

    def open_call(
        self, identify: revocation.Identify, **arguments: Any
    ) -> tuple[Call[Sent, Received], Check]:
        """In a thread: authorise, and return the call with the check that keeps it open."""
        raise access.not_found("websocket")

    async def next_from_node(self) -> Received:
        return await self.relay.receive()

    async def from_node(self, message: Received) -> bool:
        """Pass a message on. False ends the socket."""
        if isinstance(message, bytes):
            await self.send(bytes_data=message)
        return isinstance(message, bytes)

    async def __call__(self, *arguments: Any) -> None:
        try:
            await super().__call__(*arguments)
        finally:
            if self._pump_task:
                self._pump_task.cancel()
                self.relay.close()

    async def dispatch(self, message: dict[str, Any]) -> None:
        # Channels would first wait for its one database thread, so any slow query would stall every key.
        await getattr(self, get_handler_name(message))(message)

    async def connect(self) -> None:
        began = time.monotonic()
        try:
            identify = await threads.in_thread(self._authenticate)
            arguments = self.scope["url_route"]["kwargs"]
            call, check = await threads.in_own_thread(lambda: self.open_call(identify, **arguments))
        except Refusal as refusal:
            status = problems.status_of(refusal)
            traffic.record("GET", self.route, status, began, self._opened_by)
            # A refused handshake has no body.
            detail = quote(refusal.detail[:MAX_DETAIL_LENGTH], safe=" ,.:'", errors="replace")
            headers = [("Stockade-Detail", detail)]
            if isinstance(refusal, TooMany):
                headers.append(("Retry-After", str(refusal.retry_after_seconds)))
            await self.base_send(
                {"type": "websocket.close", "status": status, "reason": refusal.code, "headers": headers}
            )
            return
        traffic.record("GET", self.route, 101, began, self._opened_by)
        self.relay = Guarded(await call.to_async(), check)
        self._pump_task = asyncio.create_task(self._pump())

    def _authenticate(self) -> revocation.Identify:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in self.scope["headers"]}
        # A TLS proxy's own Basic authentication is none of ours.
        bearer = headers.get("authorization", "").lower().startswith("bearer ")
        cookies = parse_cookie(headers.get("cookie", ""))
        if not bearer and cookies:
            _require_own_origin(headers)
        authorization = headers["authorization"] if bearer else None
        self._opened_by = revocation.admit(authorization, cookies)
        return revocation.identify_by(authorization, cookies)

    async def _pump(self) -> None:
        await self.accept()
        code = TRY_AGAIN
        try:
            while await self.from_node(await self.next_from_node()):
                pass
            code = 1000
        except (Unauthenticated, Forbidden):
            code = DENIED
        except NotFound:
            code = GONE
        except Refusal:
            pass
        finally:
            with suppress(Exception):
                await self.close(code)


class UnknownSocket(RelaySocket[None, None]):
    """Any other path."""
