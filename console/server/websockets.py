"""Websockets with back-pressure, which stay open for as long as the peer answers pings.

One that is accepted with `tunnel` carries raw bytes, and leaves frames and pings to its ends.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from autobahn.websocket.types import ConnectionDeny
from daphne.ws_protocol import WebSocketProtocol

from console.server.flow import Inbox, Message, WriteFlow

GOING_AWAY = 1001


class FlowControlledWebSocket(WebSocketProtocol):
    _refusal_headers: Sequence[tuple[str, object]] = ()
    _is_tunnel = False

    def connectionMade(self) -> None:
        self.inbox = Inbox(self.transport)
        self.write_flow = WriteFlow(self.transport)
        self._last_received = time.monotonic()
        self._last_pinged = 0.0
        super().connectionMade()

    def connectionLost(self, reason: Any = None) -> None:
        self.factory.server_class.transports.closed(self.transport)
        super().connectionLost(reason)

    def dataReceived(self, data: bytes) -> None:
        self._last_received = time.monotonic()
        if self.state == self.STATE_CONNECTING and hasattr(self, "handshake_deferred"):
            # A client must wait to be accepted. Autobahn would buffer all that it sends until then.
            self.dropConnection(abort=True)
        elif self._is_tunnel:
            self.inbox.put_nowait({"type": "websocket.receive", "bytes": data})
        else:
            super().dataReceived(data)

    async def receive(self) -> Message:
        return await self.inbox.get()

    async def send(self, message: Message) -> None:
        # A close must not wait behind a peer that has stopped reading.
        if message["type"] == "websocket.send":
            await self.write_flow.drain()
        if self._handshake_pending and "status" in message:
            self._refusal_headers = message.get("headers", ())
            self._refuse(message["status"], message["reason"])
        elif self._handshake_pending and message.get("tunnel"):
            self._is_tunnel = True
            self.serverAccept((message["subprotocol"], {"Set-Cookie": message["cookies"]}))
        elif self._is_tunnel and self.state == self.STATE_OPEN:
            self.transport.write(message["bytes"])
        elif self.state == self.STATE_OPEN or self._handshake_pending:
            self.handle_reply(message)
        else:
            # A loop of sends that never suspends would stall every other connection.
            await asyncio.sleep(0)

    def _refuse(self, status: int, reason: str) -> None:
        """Daphne refuses every handshake with a 403, which would tell another tenant's id from no id."""
        self.handshake_deferred.errback(ConnectionDeny(code=status, reason=reason))
        del self.handshake_deferred
        self.server.protocol_disconnected(self)

    def sendHttpErrorResponse(self, code: int, reason: str, responseHeaders: list | None = None) -> None:
        super().sendHttpErrorResponse(code, reason, [*(responseHeaders or ()), *self._refusal_headers])

    def onPing(self, payload: bytes) -> None:
        # Pongs for a peer that pings and never reads would pile up.
        if not self.write_flow.blocked:
            super().onPing(payload)

    def onClose(self, wasClean: bool, code: int | None, reason: str | None) -> None:
        # A malformed handshake is closed before Daphne has registered the connection.
        if hasattr(self, "server") and self in self.server.connections:
            super().onClose(wasClean, code, reason)

    def serverClose(self, code: int | None = None) -> None:
        # Daphne's own way refuses standard codes such as 1008 and 1011.
        self.sendCloseFrame(code=code or 1000)

    def application_ended(self, *, failed: bool) -> None:
        if self._is_tunnel:
            # A close frame could land in the middle of another.
            self.dropConnection(abort=False)
        elif failed and (self._handshake_pending or self.state == self.STATE_OPEN):
            self.handle_exception(None)
        elif self._handshake_pending:
            self.serverReject()
        elif self.state == self.STATE_OPEN:
            self.serverClose()

    def going_away(self) -> None:
        if self.state == self.STATE_OPEN and not self._is_tunnel:
            self.sendCloseFrame(code=GOING_AWAY)

    def check_timeouts(self) -> None:
        if self.state != self.STATE_OPEN or self._is_tunnel:
            return
        now = time.monotonic()
        if self.inbox.paused:
            # Its pongs lie unread behind the messages that the application has not taken.
            self._last_received = now
        silence = now - self._last_received
        if silence > self.server.ping_interval + self.server.ping_timeout:
            self.dropConnection(abort=True)
        elif now - self._last_pinged > self.server.ping_interval:
            self._last_pinged = now
            self.sendPing()

    @property
    def _handshake_pending(self) -> bool:
        return self.state == self.STATE_CONNECTING and hasattr(self, "handshake_deferred")

    def _closeConnection(self, abort: bool = False) -> None:
        # Twisted never closes a socket whose registered producer was paused.
        self.transport.unregisterProducer()
        self.write_flow.stopProducing()
        super()._closeConnection(abort)
