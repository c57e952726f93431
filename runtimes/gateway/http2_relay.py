"""Forwards the streams of one HTTP/2 connection over one to the server. Each is checked separately."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import h11
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from runtimes.base.hosts import Destination
from runtimes.base.waiting import in_background
from runtimes.gateway import forwarding, grpc, responses, upstream
from runtimes.gateway.forwarding import Prepared, Request, bad_request, withheld
from runtimes.gateway.headers import Header, listed
from runtimes.gateway.http2_connection import Http2Connection, Stream, StreamReset
from runtimes.gateway.pipes import Pipe
from runtimes.gateway.redaction import Unredactable
from runtimes.gateway.route import Route, SessionPolicy
from runtimes.gateway.upstream import Upstream
from runtimes.protocol.leases import Denied


class Http2Relay:
    def __init__(
        self, pipe: Pipe, policy: SessionPolicy, route: Route, to: Destination, *, tls: bool
    ) -> None:
        self.policy, self.route, self.to, self.tls = policy, route, to, tls
        self._client = Http2Connection(pipe, policy.stream_budget, client_side=False)
        self._client.on_request = self._begin
        self._server: Http2Connection | None = None
        self._connecting: asyncio.Task[Denied | None] | None = None
        self._tasks: set[asyncio.Task[object]] = set()

    async def serve(self, opened: Upstream | None = None) -> None:
        """`opened` is a connection to the server that speaks HTTP/2."""
        self.route.tls = self.tls
        try:
            if opened:
                self._use(opened)
            await self._client.run()
        finally:
            for task in self._tasks:
                task.cancel()
            if self._server:
                self._server.pipe.close()

    def _track(self, task: asyncio.Task[object]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _use(self, opened: Upstream) -> None:
        self.route.public = opened.public
        self._server = Http2Connection(opened.pipe, self.policy.stream_budget, client_side=True)
        self._server.on_going = self._client.go_away
        self._track(in_background(self._server.run()))

    async def reserve(self, private: bool) -> Stream:
        if not self._server:
            if not self._connecting or self._connecting.done():
                self._connecting = in_background(self._connect(private))
                self._track(self._connecting)
            if denial := await asyncio.shield(self._connecting):
                raise denial
        assert self._server
        return await self._server.reserve()

    async def _connect(self, private: bool) -> Denied | None:
        try:
            opened = await upstream.connect(self.to, private=private, tls=self.tls, tunnel=True, http2=True)
        except Denied as denial:
            return denial
        if self.tls and not opened.http2:
            opened.pipe.close()
            return Denied("unreachable", f"{self.to} does not speak HTTP/2.", status=502)
        self._use(opened)
        return None

    def _begin(self, stream: Stream, fields: list[Header]) -> None:
        exchange, budget = _Exchange(self, stream, fields), self.policy.stream_budget
        if self._client.going:
            stream.close(ErrorCodes.REFUSED_STREAM)
            return
        if denial := budget.denial():
            exchange.deny(denial)
            return
        budget.streams += 1
        self._track(task := in_background(exchange.run()))
        stream.on_reset = task.cancel

        def revoke() -> None:
            exchange.deny(Denied("revoked", "A credential or a rule that this request needs was withdrawn."))
            task.cancel()

        # Not a `finally`, which a task that is cancelled before it starts never reaches.
        def finish(_: object) -> None:
            budget.streams -= 1
            del self.route.streams[revoke]
            exchange.close()

        self.route.streams[revoke] = exchange.route
        task.add_done_callback(finish)


class _Exchange:
    """One request and its response."""

    def __init__(self, relay: Http2Relay, client: Stream, fields: list[Header]) -> None:
        self._relay, self._client, self._fields = relay, client, fields
        self._server: Stream | None = None
        self._scheme = b"https" if relay.tls else b"http"
        self.route = Route(relay.to, relay.tls)

    async def run(self) -> None:
        relay = self._relay
        try:
            prepared = await forwarding.prepare(self._request(), relay.policy, self.route, self._connect)
            await self._forward(prepared)
        except Denied as denial:
            self.deny(denial)
        except Unredactable as error:
            self.deny(withheld(relay.to, error))
        except (StreamReset, h11.ProtocolError, ProtocolError) as error:
            if isinstance(error, StreamReset) and error.code is not None:
                # With NO_ERROR, a response that was cut short would look whole.
                self.close(error.code or ErrorCodes.INTERNAL_ERROR)
            else:
                self._answer(Denied("unreachable", f"{relay.to} gave no whole answer.", status=502))

    def _request(self) -> Request:
        pseudo = {name: value for name, value in self._fields if name.startswith(b":")}
        fields = [field for field in self._fields if field[0] not in pseudo]
        method, target = pseudo[b":method"], pseudo.get(b":path", b"")
        if method == b"CONNECT" or pseudo[b":scheme"] != self._scheme or not target.startswith((b"/", b"*")):
            raise bad_request(f"An HTTP/2 request needs a path, and the scheme {self._scheme.decode()}.")
        # h2 has checked that they are the same, if it has both.
        if b"host" not in dict(fields):
            fields.insert(0, (b"host", pseudo[b":authority"]))
        try:
            # A front end may write it out as HTTP/1.1, where a space in the path would begin something else.
            h11.Request(method=method, target=target, headers=fields)
        except h11.ProtocolError:
            raise bad_request("The request's method, path or headers are not valid.") from None
        length = next((int(value) for value in listed(fields, b"content-length")), None)
        if length and self._client.ended_with_head:
            raise bad_request("The request's body is shorter than its Content-Length.")
        return Request(self._relay.to, self._relay.tls, method, target, fields, self._body(length))

    async def _body(self, length: int | None) -> AsyncIterator[bytes]:
        """Trailers do not go on: they would be headers that nothing has checked."""
        forwarded = self._server and self._server.id
        if not forwarded and b"100-continue" in listed(self._fields, b"expect"):
            await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        count = 0
        while isinstance(event := await self._client.next_event(), h11.Data):
            count += len(event.data)
            yield event.data
        if length not in (None, count):
            raise bad_request("The request's body is shorter than its Content-Length.")

    async def _connect(self, private: bool) -> None:
        self._server = await self._relay.reserve(private)
        self.route.public = self._relay.route.public

    async def _forward(self, prepared: Prepared) -> None:
        client, server, request = self._client, self._server, prepared.request
        assert server
        fields = [(name.lower(), value) for name, value in request.headers]
        head = [(b":method", request.method), (b":scheme", self._scheme), (b":path", request.target)]
        head += [(b":authority", dict(fields)[b"host"]), *(field for field in fields if field[0] != b"host")]
        # gRPC servers require it.
        head += [(b"te", b"trailers")] if listed(self._fields, b"te") else []
        server.send_headers(head, end=client.ended_with_head)
        sending = asyncio.create_task(self._send_body(request.body, server))
        try:
            while isinstance(response := await server.next_event(), h11.InformationalResponse):
                await client.send(responses.redacted_interim(response, prepared))
            assert isinstance(response, h11.Response)
            client.ends_with_head = server.ended_with_head
            await responses.forward(response, server, client, prepared)
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    async def _send_body(self, body: AsyncIterator[bytes], server: Stream) -> None:
        """A server may answer and reset the stream before it has read the body."""
        try:
            async for data in body:
                await server.send(h11.Data(data=data))
            await server.send(h11.EndOfMessage())
        except Denied as denial:
            self.deny(denial)
        except h11.ProtocolError:
            self.deny(bad_request("The request's trailers are not valid."))

    def deny(self, denial: Denied) -> None:
        self._relay.policy.on_denied(self._relay.to, denial)
        self._answer(denial)

    def _answer(self, denial: Denied) -> None:
        """Never waits, so a client that does not read cannot make refused requests pile up."""
        client, is_grpc = self._client, grpc.is_grpc(self._fields)
        reason = b"stockade-denied", denial.reason.encode()
        media_type, text = denial.document or (b"text/plain", f"Stockade: {denial}\n".encode())
        with suppress(StreamReset):
            if client.end_sent:
                pass
            elif is_grpc:
                head = [] if client.head_sent else [(b":status", b"200"), (b"content-type", grpc.MEDIA_TYPE)]
                client.end([*head, *grpc.status_of(denial), reason])
            elif not client.head_sent:
                client.send_headers(
                    [(b":status", b"%d" % denial.status), (b"content-type", media_type), reason]
                )
                client.send_available(b"" if (b":method", b"HEAD") in self._fields else text)
                client.end([])
        self.close()

    def close(self, code: int = ErrorCodes.INTERNAL_ERROR) -> None:
        self._client.close(ErrorCodes.NO_ERROR if self._client.end_sent else code)
        if self._server:
            self._server.close()
