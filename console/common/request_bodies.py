"""Request bodies that a view reads as they arrive. Django would store each one whole before any check."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from asgiref.sync import async_to_sync
from django.http import HttpRequest

from sessions.core.errors import Conflict

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Application = Callable[[Message, Receive, Any], Awaitable[None]]

RECHECK_SECONDS = 0.5

_UPLOAD = re.compile(
    r"PUT (/api/v1)?/sessions/[^/]+/files|PUT /tenants/[^/]+/uploads|POST /api/v1/uploads"
    r"|POST /files|POST /process\.Process/StreamInput|PUT /templates/[^/]+/files/[^/]+"
)


def is_upload(method: str, path: str) -> bool:
    return _UPLOAD.fullmatch(f"{method} {path}") is not None


def leave_uploads_unread(application: Application) -> Application:
    """Give Django an empty body, and keep the real one for `body_chunks`."""

    async def with_uploads(scope: Message, receive: Receive, send: Any) -> None:
        if not is_upload(scope["method"], scope["path"]):
            await application(scope, receive, send)
            return
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request"})
        await application(scope | {"receive_upload": receive}, messages.get, send)

    return with_uploads


def body_chunks(request: HttpRequest, still_allowed: Callable[[], object]) -> Iterator[bytes]:
    """The body of a request for which `is_upload` holds. Raises if the client leaves or loses access."""
    receive: Receive = request.scope["receive_upload"]  # type: ignore[attr-defined]

    @async_to_sync
    async def next_message() -> Message:
        return await receive()

    checked_at = time.monotonic()
    while (message := next_message())["type"] == "http.request":
        if time.monotonic() - checked_at > RECHECK_SECONDS:
            still_allowed()
            checked_at = time.monotonic()
        if message.get("body"):
            yield message["body"]
        if not message.get("more_body"):
            return
    raise Conflict("upload_cut_off", "The upload was interrupted, so nothing was written.")
