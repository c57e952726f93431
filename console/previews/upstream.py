"""One HTTP exchange with an app, over a port stream. All that the app sends is parsed within bounds."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import h11

from console.previews.headers import Headers, encoded
from runtimes.protocol.errors import NodeError, node_unavailable
from runtimes.protocol.wire import Peer
from sessions.core.errors import Conflict, Invalid
from sessions.nodes import node

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 200
MAX_INTERIM_RESPONSES = 8
# Parsed between turns of the event loop, so that a flood of tiny chunks cannot stall other requests.
SLICE_BYTES = 16 * 1024


def bad_response(why: str) -> Conflict:
    return Conflict("bad_response", f"The app's answer cannot be passed on: {why}.")


class Upstream:
    def __init__(self, peer: Peer[bytes, bytes | None]) -> None:
        self._peer = peer
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._unparsed = memoryview(b"")

    async def write(self, data: bytes) -> None:
        """A failure shows in `read`."""
        with suppress(ConnectionError):
            await self._peer.send(data)

    async def read(self) -> bytes:
        """Empty at the end."""
        try:
            return await self._peer.receive() or b""
        except ConnectionError:
            raise node.refusal_for(node_unavailable()) from None
        except NodeError as error:
            raise node.refusal_for(error) from None

    async def send_head(self, method: str, target: str, headers: Headers) -> None:
        try:
            head = self._http.send(h11.Request(method=method, target=target, headers=encoded(headers)))
        except h11.LocalProtocolError:
            raise Invalid("headers", "The request is not valid HTTP.") from None
        await self.write(head)

    async def send_body(self, data: bytes, *, more: bool) -> None:
        framed = self._http.send(h11.Data(data)) if data else b""
        if framed := framed + (b"" if more else self._http.send(h11.EndOfMessage())):
            await self.write(framed)

    async def receive_head(self) -> tuple[int, Headers]:
        for _ in range(MAX_INTERIM_RESPONSES + 1):
            while (event := self._parse()) is h11.NEED_DATA:
                await self._feed()
            assert isinstance(event, h11.Response | h11.InformationalResponse)
            if event.status_code > 599 or len(event.headers) > MAX_HEADERS:
                raise bad_response(f"its status is over 599, or it has over {MAX_HEADERS} headers")
            if event.status_code == 101 or event.status_code >= 200:
                return event.status_code, [(k.decode(), v.decode("latin-1")) for k, v in event.headers]
        raise bad_response(f"it sent over {MAX_INTERIM_RESPONSES} interim responses")

    async def receive_body(self) -> AsyncIterator[tuple[bytes, bool]]:
        """Pieces, each with whether more follow. The first comes at once, even if it is empty."""
        while True:
            pieces = []
            while isinstance(event := self._parse(), h11.Data):
                pieces.append(event.data)
            yield b"".join(pieces), event is h11.NEED_DATA
            if event is not h11.NEED_DATA:
                return
            await self._feed()

    @property
    def after_upgrade(self) -> bytes:
        """What came with a 101 response."""
        return self._http.trailing_data[0] + self._unparsed

    def _parse(self) -> object:
        try:
            return self._http.next_event()
        except h11.RemoteProtocolError:
            why = f"it is missing, cut short or not HTTP, or has over {MAX_HEAD_BYTES // 1024} KiB of headers"
            raise bad_response(why) from None

    async def _feed(self) -> None:
        await asyncio.sleep(0)
        self._unparsed = self._unparsed or memoryview(await self.read())
        self._http.receive_data(bytes(self._unparsed[:SLICE_BYTES]))
        self._unparsed = self._unparsed[SLICE_BYTES:]
