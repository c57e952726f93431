"""Authenticates the bearer token, and hands the request to the SDK's server."""

import asyncio
import importlib
import json
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

from console.common import body_limits, problems, revocation, threads, traffic
from console.common.request_bodies import Application, Message, Receive
from runtimes.base.waiting import in_background
from sessions.core import slots
from sessions.core.errors import Refusal
from sessions.people import tokens

PATH = "/mcp"
MAX_CANCEL_BYTES = 16 * 1024


class Endpoint:
    def __init__(self, others: Application) -> None:
        self._others = others
        self._starting: asyncio.Task[Any] | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Any) -> None:
        if scope["path"].rstrip("/") != PATH:
            await self._others(scope, receive, send)
            return
        began, actor = time.monotonic(), None

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                traffic.record(
                    "POST" if scope["method"] == "POST" else "OTHER", PATH, message["status"], began, actor
                )
            await send(message)

        # No cookie is taken, so no other site can make a browser call it.
        secret = revocation.bearer_secret(dict(scope["headers"]).get(b"authorization", b"").decode("latin-1"))
        try:
            actor = await threads.in_thread(partial(tokens.recognise, secret))
        except Refusal as refusal:
            await _respond(counted, problems.problem_for(refusal))
            return
        if scope["method"] != "POST":
            # A stream that says nothing would outlive its token.
            response = problems.problem(405, "method_not_allowed", "This route takes POST.")
            response["Allow"] = "POST"
            await _respond(counted, response)
            return
        try:
            body, receive = await _checked_body(receive)
            if _is_cancel(body) and (slot := slots.current.get()):
                slot.kind = slots.Kind.STOP
            tokens.count_request(actor)
        except Refusal as refusal:
            await _respond(counted, problems.problem_for(refusal))
            return
        self._starting = self._starting or in_background(_start())
        await (await asyncio.shield(self._starting)).handle_request(scope, receive, counted)


def _is_cancel(body: bytes) -> bool:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return len(body) <= MAX_CANCEL_BYTES and bool(json.loads(body)["params"]["arguments"]["cancel"])
    return False


async def _checked_body(receive: Receive) -> tuple[bytes, Receive]:
    """The body, which the server has bounded, and a `receive` that gives it again."""
    messages = deque([await receive()])
    while messages[-1].get("more_body"):
        messages.append(await receive())
    body_limits.check(PATH, body := b"".join(message.get("body", b"") for message in messages))

    async def again() -> Message:
        return messages.popleft() if messages else await receive()

    return body, again


async def _respond(send: Any, response: Any) -> None:
    headers = [(name.encode(), value.encode()) for name, value in response.items()]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    await send({"type": "http.response.body", "body": response.content})


async def _start() -> Any:
    """At the first request: the SDK is slow to load, and Daphne sends no event at its own start."""
    tools = await asyncio.to_thread(importlib.import_module, "console.mcp.tools")
    manager, running = tools.session_manager(), asyncio.Event()

    async def keep_running() -> None:
        async with manager.run():
            running.set()
            await asyncio.Future()

    in_background(keep_running())
    await running.wait()
    return manager
