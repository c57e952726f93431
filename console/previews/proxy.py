"""The ASGI application for every host under the preview domain. No route of the console answers there."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar
from urllib.parse import parse_qsl, urlencode
from weakref import WeakValueDictionary

from django.http import HttpResponse
from django.utils import timezone

from console.common import revocation, threads, traffic
from console.common.request_bodies import Application, Message, Receive
from console.previews import replies, visitors
from console.previews.relays import Send, relay_http, relay_websocket
from console.previews.requests import Request, label_of
from console.previews.upstream import Upstream
from runtimes.base.waiting import first_of
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden, Refusal
from sessions.work import preview_visits

Outcome = TypeVar("Outcome")

# Paths that never reach the app.
OWN_PATHS = "/.stockade/"
CHECK_PATH = f"{OWN_PATHS}check"
# In the log and the metrics.
ROUTE = "preview"
# For requests that have yet to authenticate, so that a flood leaves the shared threads to others.
THREADS_PER_HOST, THREADS_FOR_ALL_HOSTS = 2, 16

_turns_by_host: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
_turns = asyncio.Semaphore(THREADS_FOR_ALL_HOSTS)


def before(console: Application) -> Application:
    async def route_by_host(scope: Message, receive: Receive, send: Send) -> None:
        labels = (label_of(value.decode("latin-1")) for name, value in scope["headers"] if name == b"host")
        label = next((each for each in labels if each is not None), None)
        if label is None:
            await console(scope, receive, send)
        else:
            await _Exchange(Request(scope, label), receive, send).run()

    return route_by_host


class _Exchange:
    def __init__(self, request: Request, receive: Receive, send: Send) -> None:
        self._request, self._receive, self._send_on = request, receive, send
        self._began, self._answered = time.monotonic(), False
        self._actor: Actor | None = None

    async def run(self) -> None:
        try:
            reply = await self._answer()
        except Refusal as refusal:
            # Once an answer has begun, leaving it unfinished makes the server drop the connection.
            reply = None if self._answered else replies.refused(self._request, refusal)
        if reply is not None:
            await replies.send_reply(self._request, reply, self._send)

    async def _send(self, message: Message) -> None:
        if not self._answered:
            self._answered = True
            method = self._request.method if self._request.method in traffic.METHODS else "OTHER"
            traffic.record(method, ROUTE, message.get("status", 101), self._began, self._actor)
        await self._send_on(message)

    async def _in_turn(self, work: Callable[[], Outcome]) -> Outcome:
        async with (
            _turns_by_host.setdefault(self._request.label, asyncio.Semaphore(THREADS_PER_HOST)),
            _turns,
        ):
            return await threads.in_thread(work)

    async def _answer(self) -> HttpResponse | None:
        """None if the app has answered."""
        request = self._request
        request.require_acceptable()
        if request.path.startswith(OWN_PATHS):
            return await self._answer_own_path()
        visitor = await self._in_turn(lambda: visitors.admit(request))
        self._actor = visitor.actor
        if request.link_secret and request.is_navigation:
            # The app's scripts could read the secret in the address bar.
            return self._with_cookie(request.link_secret, request.target)
        call = await threads.in_own_thread(lambda: visitors.connect(request, visitor))
        relay = relay_websocket if request.is_websocket else relay_http
        with closing(await call.to_async()) as peer:
            await first_of(
                relay(request, Upstream(peer), self._receive, self._send),
                _until_revoked(visitor),
                _until_expired(visitor),
            )
        return None

    async def _answer_own_path(self) -> HttpResponse:
        request, query = self._request, dict(parse_qsl(self._request.query))
        path = query["next"] if re.fullmatch("/[!-~]*", query.get("next", "")) else "/"
        if request.is_websocket or request.path not in (preview_visits.TICKET_PATH, CHECK_PATH):
            raise preview_visits.no_such_preview()
        if request.path == preview_visits.TICKET_PATH:
            ticket = query.get("ticket", "")
            cookie = await self._in_turn(lambda: preview_visits.redeem_ticket(request.address, ticket))
            return self._with_cookie(cookie, path)
        if not request.cookie:
            # It would otherwise fetch one ticket after another.
            raise Forbidden(
                "cookie_refused",
                "Your browser did not keep the preview's cookie. Allow cookies for this site. "
                "Safari keeps it only over HTTPS, so on localhost use Chrome or Firefox.",
            )
        return replies.redirect(request.address.origin + path)

    def _with_cookie(self, secret: str, path: str) -> HttpResponse:
        return replies.redirect(
            f"{self._request.address.origin}{CHECK_PATH}?{urlencode({'next': path})}", secret
        )


async def _until_revoked(visitor: visitors.Visitor) -> None:
    # Most requests are over by then, and so are checked only once.
    await asyncio.sleep(revocation.POLL_SECONDS)
    await revocation.until_refused(visitor.recheck)


async def _until_expired(visitor: visitors.Visitor) -> None:
    while True:
        expires_at = visitor.preview.expires_at
        await asyncio.sleep((expires_at - timezone.now()).total_seconds() if expires_at else float("inf"))
        await threads.in_thread(visitor.recheck)
