"""HTTP whose application starts when the headers arrive, and reads the body straight off the socket."""

import asyncio
import io
import json
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from daphne.http_protocol import HTTPFactory, WebRequest
from twisted.web import http

from console.server.flow import Inbox, Message, WriteFlow

# Closing on unread input sends a reset, which can destroy the answer before the client has read it.
LINGER_SECONDS = 5
ACCEPTS_AT_ONCE = 16
ERROR_CODES = {400: "bad_request", 413: "body_too_large", 500: "internal_error", 503: "shutting_down"}


class StreamingRequest(WebRequest):
    def __init__(self, channel: "StreamingChannel", *args: Any, **kwargs: Any) -> None:
        super().__init__(channel, *args, **kwargs)
        self.inbox = Inbox(channel.transport)
        self.write_flow = channel.write_flow
        self.body_complete = False
        self.awaits_body = False
        self.started = False
        self._needs_continue = False
        self._limit = 0
        self._received = 0

    @property
    def is_done(self) -> bool:
        return bool(self.finished or self._disconnected)

    def gotLength(self, length: int | None) -> None:
        # Twisted would spool the body here, and parse it if it is a form.
        self.content = io.BytesIO()

    def begin(self, method: bytes, uri: bytes, version: bytes, length: int | None) -> None:
        self.method, self.uri, self.clientproto = method, uri, version
        self.path = uri.partition(b"?")[0]
        self.started = True
        # Daphne would let any client choose the prefix under which Django resolves the path.
        self.requestHeaders.removeHeader(b"daphne-root-path")
        expectation = (self.getHeader(b"expect") or b"").lower()
        self._needs_continue = expectation == b"100-continue" and version == b"HTTP/1.1" and length != 0
        host, path = (self.getHeader(b"host") or b"").decode("latin-1"), unquote(self.path.decode("latin-1"))
        self._limit = self.server.body_limit_at(host) or self.server.body_limit(
            method.decode("latin-1"), path
        )
        if length is not None and length > self._limit:
            self._refuse_body()
        elif length != 0 and (self.getHeader(b"upgrade") or b"").lower() == b"websocket":
            self.fail(400, "A websocket handshake cannot have a body.")
        else:
            self.process()

    def handleContentChunk(self, data: bytes) -> None:
        if self.is_done:
            return
        self._received += len(data)
        if self._received > self._limit:
            self._refuse_body()
        else:
            self.server.transports.body_received(self.transport, len(data))
            self.inbox.put_nowait({"type": "http.request", "body": data, "more_body": True})

    def requestReceived(self, command: bytes, path: bytes, version: bytes) -> None:
        self.body_complete = True
        self.inbox.put_nowait({"type": "http.request", "body": b"", "more_body": False})

    async def receive(self) -> Message:
        if not self.body_complete and not self.is_done:
            self.channel.resetTimeout()
            if self._needs_continue and not self.startedWriting:
                self.channel.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._needs_continue = False
        self.awaits_body = True
        try:
            return await self.inbox.get()
        finally:
            self.awaits_body = False

    async def send(self, message: Message) -> None:
        await self.write_flow.drain()
        if self.is_done:
            # A loop of sends that never suspends would stall every other connection.
            await asyncio.sleep(0)
            return
        self.server.check_headers_type(message)
        self.handle_reply(message)

    def handle_reply(self, message: Message) -> None:
        if message["type"] == "http.response.start" and not self.body_complete:
            self._close_afterwards()
        if message["type"] == "http.response.body" and self.method == b"HEAD":
            message = {**message, "body": b""}
        super().handle_reply(message)

    def application_ended(self, *, failed: bool) -> None:
        self.fail(500, "The server failed to answer. Its log has the cause.")

    def going_away(self) -> None:
        self.fail(503, "Stockade is stopping. Try again once it is back.")

    def basic_error(self, status: int, status_text: bytes, body: str) -> None:
        self.fail(status, body)

    def fail(self, status: int, detail: str) -> None:
        """Answer in place of the application, and close."""
        if self.is_done:
            return
        if self._response_started:
            # Ending the response in good order would pass a part of it off as the whole.
            self.finished = 1
            self.inbox.put_nowait({"type": "http.disconnect"})
            self.channel.linger_close()
            return
        problem = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status}
        body = json.dumps(problem | {"code": ERROR_CODES[status], "detail": detail}).encode()
        headers = [(b"content-type", b"application/problem+json"), (b"content-length", b"%d" % len(body))]
        self._close_afterwards()
        self.handle_reply({"type": "http.response.start", "status": status, "headers": headers})
        self.handle_reply({"type": "http.response.body", "body": body})

    def finish(self) -> None:
        self.server.transports.forget_body(self.transport)
        self.inbox.put_nowait({"type": "http.disconnect"})
        super().finish()

    def connectionLost(self, reason: Any) -> None:
        self.inbox.put_nowait({"type": "http.disconnect"})
        self.write_flow.stopProducing()
        super().connectionLost(reason)

    def _refuse_body(self) -> None:
        self.fail(413, f"This route takes a body of at most {self._limit} bytes.")

    def _close_afterwards(self) -> None:
        self.setHeader(b"connection", b"close")
        self.channel.persistent = False


class StreamingChannel(http.HTTPChannel):
    """One connection. Its timeout runs only while the server is waiting for the client."""

    requestFactory: Any = StreamingRequest
    factory: Any
    transport: Any
    _lingering = False

    def connectionMade(self) -> None:
        super().connectionMade()
        self.transport.setTcpNoDelay(True)
        # Streams have no timeout, so only this finds a peer that vanished from a silent one.
        self.transport.setTcpKeepAlive(True)
        self.write_flow = WriteFlow(self.transport)
        self.factory.server.transports.opened(self.transport)

    def connectionLost(self, reason: Any = None) -> None:
        self.factory.server.transports.closed(self.transport)
        super().connectionLost(reason)

    def allHeadersReceived(self) -> None:
        super().allHeadersReceived()
        self.requests[-1].begin(self._command, self._path, self._version, self.length)

    def _send100Continue(self) -> None:
        """The request sends it, once the application wants the body."""

    def lineReceived(self, line: bytes) -> None:
        if not self._lingering:
            super().lineReceived(line)

    def rawDataReceived(self, data: bytes) -> None:
        if not self._lingering:
            super().rawDataReceived(data)

    def allContentReceived(self) -> None:
        if not self._lingering:
            super().allContentReceived()

    def dataReceived(self, data: bytes) -> None:
        if not self._lingering:
            super().dataReceived(data)

    def requestDone(self, request: Any) -> None:
        if request.body_complete:
            super().requestDone(request)
        else:
            self.requests.remove(request)
            self.linger_close()

    def linger_close(self) -> None:
        """Send what is queued, then discard input until the client closes or has had time to read."""
        self._lingering = True
        self.transport.unregisterProducer()
        self.write_flow.stopProducing()
        self.transport.loseWriteConnection()
        self.transport.resumeProducing()
        self.setTimeout(LINGER_SECONDS)

    def timeoutConnection(self) -> None:
        request = self.requests[-1] if self.requests and not self._lingering else None
        if request and request.started and not request.awaits_body:
            # The application is the slow one: an upload may be waiting for its session to wake.
            self.setTimeout(self.timeOut)
        else:
            super().timeoutConnection()


class StreamingFactory(HTTPFactory):
    def buildProtocol(self, addr: Any) -> StreamingChannel:
        # Twisted would accept ever more at a time, before those that made way for them have been closed.
        self.server.port.numberAccepts = ACCEPTS_AT_ONCE
        channel: Any = StreamingChannel()
        channel.factory = self
        channel.timeOut = self.server.client_timeout_seconds
        return channel

    def log(self, request: StreamingRequest) -> None:
        """There is no access log: some paths are secrets."""
