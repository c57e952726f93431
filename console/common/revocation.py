"""Ending a stream when its caller loses access."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from django.conf import settings
from django.contrib import auth
from django.http import HttpRequest

from console.common.threads import in_thread
from runtimes.base.waiting import Changes, in_background
from sessions.core import access, audit
from sessions.core.actors import Actor
from sessions.core.errors import Unauthenticated
from sessions.models import User
from sessions.people import tokens

# Says who the caller is now, or raises a refusal.
Identify = Callable[[], Actor]

POLL_SECONDS = 0.25
# Tokens and sign-ins also expire, which no event announces.
RECHECK_SECONDS = 15

_polling_thread = ThreadPoolExecutor(1, thread_name_prefix="revocations")


def bearer_secret(authorization: str | None) -> str:
    scheme, _, secret = (authorization or "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def admit(authorization: str | None, cookies: dict[str, str]) -> Actor:
    """Authenticate outside a view, as in a handshake. It counts against the caller's limits."""
    if authorization:
        return tokens.authenticate(bearer_secret(authorization))
    access.take_slot(actor := identify_by(None, cookies)())
    return actor


def identify_by(authorization: str | None, cookies: dict[str, str]) -> Identify:
    def by_token() -> Actor:
        return tokens.recognise(bearer_secret(authorization))

    def by_cookie() -> Actor:
        request = HttpRequest()
        store = import_module(settings.SESSION_ENGINE).SessionStore
        request.session = store(cookies.get(settings.SESSION_COOKIE_NAME))
        if isinstance(user := auth.get_user(request), User):
            return Actor(user)
        raise Unauthenticated("signed_out", "Sign in, or send a bearer token.")

    return by_token if authorization else by_cookie


def identify(request: HttpRequest) -> Identify:
    """For an authenticated request. Pages use their cookie, whatever a proxy puts in the header."""
    authorization = request.headers.get("Authorization") if request.path.startswith("/api/") else None
    return identify_by(authorization, request.COOKIES)


class _Revocations:
    """One poll of the audit trail for the whole process, however many streams are open."""

    def __init__(self) -> None:
        self._latest = 0
        self._changes = Changes()
        self._watchers = 0
        self._polling: asyncio.Task[None] | None = None
        self._announced = asyncio.Event()
        self._listening: asyncio.Task[NoReturn] | None = None

    async def watch(self, check: Callable[[], object]) -> NoReturn:
        """Call `check` now and whenever someone may have lost access, until it raises."""
        self._watchers += 1
        try:
            while True:
                if self._polling is None or self._polling.done():
                    self._polling = in_background(self._poll())
                seen = self._latest
                await in_thread(check)
                await self._changes.until(lambda seen=seen: self._latest != seen, RECHECK_SECONDS)  # type: ignore[misc]
        finally:
            self._watchers -= 1

    async def _poll(self) -> None:
        loop = asyncio.get_running_loop()
        if settings.CHANNEL_LAYERS and not self._listening:
            self._listening = in_background(
                import_module("console.common.announcements").listen(self._announced)
            )
        while self._watchers:
            self._announced.clear()
            self._latest = await loop.run_in_executor(_polling_thread, audit.latest_revocation)
            self._changes.notify()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._announced.wait(), POLL_SECONDS)


until_refused = _Revocations().watch
