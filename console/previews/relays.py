"""Passing an HTTP exchange or a websocket between a visitor and an app, with back-pressure both ways."""

import asyncio
from collections.abc import Awaitable, Callable

from console.common.request_bodies import Message, Receive
from console.previews import headers
from console.previews.requests import Request
from console.previews.upstream import Upstream, bad_response
from runtimes.base.waiting import first_of
from sessions.core.errors import Conflict

Send = Callable[[Message], Awaitable[None]]

# From the last byte that the app took, until its response begins. After that it may stream for ever.
ANSWER_SECONDS = 300


async def relay_http(request: Request, app: Upstream, receive: Receive, send: Send) -> None:
    loop = asyncio.get_running_loop()

    async def inward() -> None:
        while (message := await receive())["type"] == "http.request":
            await app.send_body(message["body"], more=message["more_body"])
            if deadline.when() is not None:
                deadline.reschedule(loop.time() + ANSWER_SECONDS)

    async def outward() -> None:
        status, from_app = await app.receive_head()
        deadline.reschedule(None)
        shown = headers.for_visitor(request, from_app)
        if request.link_secret:
            shown.append(headers.set_cookie(request.link_secret))
        await send({"type": "http.response.start", "status": status, "headers": headers.encoded(shown)})
        async for data, more in app.receive_body():
            await send({"type": "http.response.body", "body": data, "more_body": more})

    await app.send_head(request.method, request.target, headers.for_app(request))
    try:
        async with asyncio.timeout(ANSWER_SECONDS) as deadline:
            await first_of(outward(), inward())
    except TimeoutError:
        raise Conflict("app_timeout", f"The app did not answer within {ANSWER_SECONDS} s.") from None


async def relay_websocket(request: Request, app: Upstream, receive: Receive, send: Send) -> None:
    """After the handshake its frames pass as they are, so a message of any size takes no memory here."""

    async def inward() -> None:
        while (message := await receive())["type"] != "websocket.disconnect":
            if message["type"] == "websocket.receive":
                await app.write(message["bytes"])

    async def outward() -> None:
        # The app decides first: vite reloads its page as soon as a ping's socket opens.
        status, from_app = await app.receive_head()
        if status != 101:
            await send({"type": "websocket.close", "status": max(status, 400), "reason": "refused_by_app"})
            return
        chosen = dict(from_app).get("sec-websocket-protocol") or None
        if chosen and chosen not in map(str.strip, request.header("sec-websocket-protocol").split(",")):
            raise bad_response("it chose a subprotocol that was not offered")
        cookies = [value for name, value in headers.for_visitor(request, from_app) if name == "set-cookie"]
        await send({"type": "websocket.accept", "subprotocol": chosen, "cookies": cookies, "tunnel": True})
        await send({"type": "websocket.send", "bytes": app.after_upgrade})
        while data := await app.read():
            await send({"type": "websocket.send", "bytes": data})

    await app.send_head("GET", request.target, headers.for_app(request))
    await first_of(outward(), inward())
