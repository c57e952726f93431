"""One side of an HTTP/1.1 connection, parsed by h11."""

import h11

from runtimes.gateway.pipes import Pipe, PrefixedPipe

MAX_HEAD_BYTES = 128 * 1024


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

    async def forward_body_to(self, other: "HttpConnection") -> None:
        """Each piece goes on as it comes. Trailers do not: they would be headers that nothing has checked."""
        while isinstance(event := await self.next_event(), h11.Data):
            await other.send(h11.Data(data=event.data))
        await other.send(h11.EndOfMessage())

    def start_next(self) -> bool:
        """Get ready for another request. False if this connection cannot carry one."""
        if self.http.our_state is not h11.DONE or self.http.their_state is not h11.DONE:
            return False
        self.http.start_next_cycle()
        return True

    def as_pipe(self) -> Pipe:
        """What follows a CONNECT or an upgrade."""
        return PrefixedPipe(self.pipe, self.http.trailing_data[0])
