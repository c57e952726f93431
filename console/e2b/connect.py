"""Connect RPC, in its JSON form. A frame is a flag, a length of four bytes, and a message."""

import asyncio
import json
import math
import struct
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Any

from django.conf import settings
from django.core.serializers.json import DjangoJSONEncoder
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse, StreamingHttpResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from console.common import body_limits, problems, request_bodies
from console.e2b.callers import INVALID_ARGUMENT_CODES, Caller, SandboxGone, View, refused
from console.e2b.schemas import Schema, parse
from sessions.core.errors import Invalid, Refusal

Json = dict[str, Any]
Messages = AsyncGenerator[Json]

STREAM_TYPE = "application/connect+json"
KEEPALIVE_SECONDS = 20
_HEAD = struct.Struct(">BI")
_MESSAGE, _LAST = 0, 2
_CODES = {
    401: ("unauthenticated", 401),
    403: ("permission_denied", 403),
    404: ("not_found", 404),
    409: ("failed_precondition", 400),
    422: ("invalid_argument", 400),
    429: ("resource_exhausted", 429),
    503: ("unavailable", 503),
}


def _error(refusal: Refusal) -> tuple[Json, int]:
    if refusal.code == "directory_exists":
        code, status = "already_exists", 409
    elif isinstance(refusal, SandboxGone):
        code, status = _CODES[503]
    else:
        code, status = _CODES.get(
            422 if refusal.code in INVALID_ARGUMENT_CODES else problems.status_of(refusal), _CODES[409]
        )
    return {"code": code, "message": problems.message_of(refusal)}, status


def frame(message: Json, flag: int = _MESSAGE) -> bytes:
    data = json.dumps(message, cls=DjangoJSONEncoder).encode()
    return _HEAD.pack(flag, len(data)) + data


def unframe(chunks: Iterable[bytes], max_bytes: int = settings.MAX_BODY_BYTES) -> Iterator[bytes]:
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= _HEAD.size:
            flag, length = _HEAD.unpack_from(buffer)
            if flag != _MESSAGE or length > max_bytes:
                raise Invalid("body", f"A message is not compressed, and has at most {max_bytes} bytes.")
            if len(buffer) < _HEAD.size + length:
                break
            yield bytes(buffer[_HEAD.size : _HEAD.size + length])
            del buffer[: _HEAD.size + length]
    if buffer:
        raise Invalid("body", "It ends in the middle of a message.")


def _rpc(view: View) -> View:
    return csrf_exempt(require_POST(view))


def unary(schema: type[Schema], work: Callable[[Caller, Any], Json | None]) -> View:
    def view(request: HttpRequest) -> HttpResponseBase:
        try:
            return JsonResponse(work(Caller.of(request), parse(schema, request.body)) or {})
        except SandboxGone as gone:
            return refused(gone)
        except Refusal as refusal:
            error, status = _error(refusal)
            return JsonResponse(error, status=status)

    return _rpc(view)


def _error_stream(refusal: Refusal) -> HttpResponse:
    return HttpResponse(frame({"error": _error(refusal)[0]}, _LAST), content_type=STREAM_TYPE)


def server_stream(schema: type[Schema], begin: Callable[[Caller, Any], Messages], keepalive: Json) -> View:
    def view(request: HttpRequest) -> HttpResponseBase:
        try:
            caller = Caller.of(request)
            message = next(unframe([request.body], body_limits.limit_for("POST", request.path)), b"")
            body_limits.check(request.path, message)
            messages = begin(caller, parse(schema, message))
        except Refusal as refusal:
            return _error_stream(refusal)
        limit = request.headers.get("Connect-Timeout-Ms", "")
        seconds = int(limit) / 1000 if limit.isascii() and limit.isdecimal() and len(limit) <= 10 else 0
        body = _frames(messages, keepalive, time.monotonic() + (seconds or math.inf))
        return StreamingHttpResponse(body, content_type=STREAM_TYPE, headers={"X-Accel-Buffering": "no"})

    return _rpc(view)


def client_stream(schema: type[Schema], work: Callable[[Caller, Iterator[Any]], None]) -> View:
    def view(request: HttpRequest) -> HttpResponseBase:
        try:
            caller = Caller.of(request)
            chunks = request_bodies.body_chunks(request, caller.still_allowed())
            work(caller, (parse(schema, message) for message in unframe(chunks)))
        except Refusal as refusal:
            return _error_stream(refusal)
        return HttpResponse(frame({}) + frame({}, _LAST), content_type=STREAM_TYPE)

    return _rpc(view)


async def _frames(messages: Messages, keepalive: Json, deadline: float) -> AsyncIterator[bytes]:
    async with aclosing(messages):
        while True:
            next_message = asyncio.ensure_future(anext(messages, None))
            try:
                while (left := deadline - time.monotonic()) > 0 and not next_message.done():
                    if not (await asyncio.wait([next_message], timeout=min(left, KEEPALIVE_SECONDS)))[0]:
                        yield frame(keepalive)
                if not next_message.done():
                    yield frame(
                        {"error": {"code": "deadline_exceeded", "message": "context deadline exceeded"}},
                        _LAST,
                    )
                    return
                if (message := next_message.result()) is None:
                    yield frame({}, _LAST)
                    return
                yield frame(message)
            except Refusal as refusal:
                yield frame({"error": _error(refusal)[0]}, _LAST)
                return
            finally:
                # A generator cannot be closed while it runs.
                if next_message.cancel():
                    await asyncio.wait([next_message])
