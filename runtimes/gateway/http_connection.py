"""One side of an HTTP/1.1 connection, parsed by h11."""

from typing import Protocol

import h11

from runtimes.gateway.pipes import Pipe, PrefixedPipe

MAX_HEAD_BYTES = 128 * 1024


class Peer(Protocol):
    """The client or the server of one request: an HTTP/1.1 connection, or an HTTP/2 stream."""

    @property
    def takes_trailers(self) -> bool: ...

    async def next_event(self) -> object: ...

    async def send(self, event: h11.Event) -> None: ...


class HttpConnection:
    def __init__(self, pipe: Pipe, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.pipe = pipe
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)

    async def next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.pipe.read())
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self.pipe.write(data)

    @property
    def takes_trailers(self) -> bool:
        return self.http.their_http_version == b"1.1"

    def start_next(self) -> bool:
        """Get ready for another request. False if this connection cannot carry one."""
        if self.http.our_state is not h11.DONE or self.http.their_state is not h11.DONE:
            return False
        self.http.start_next_cycle()
        return True

    def as_pipe(self) -> Pipe:
        """What follows a CONNECT or an upgrade."""
        return PrefixedPipe(self.pipe, self.http.trailing_data[0])
