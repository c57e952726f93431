"""Forwards HTTP/1.1 requests. Each is checked separately, and bodies are streamed."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus

import h11

from runtimes.base.hosts import Destination
from runtimes.base.waiting import first_of
from runtimes.gateway import forwarding, responses, upstream, websocket
from runtimes.gateway.forwarding import Prepared, Request, bad_request, parse_destination, withheld
from runtimes.gateway.headers import Header
from runtimes.gateway.http_connection import HttpConnection
from runtimes.gateway.pipes import pump
from runtimes.gateway.redaction import Unredactable
from runtimes.gateway.route import Route, SessionPolicy
from runtimes.gateway.upstream import Upstream
from runtimes.protocol.leases import Denied

# apt leaves a source's login in the URL, and sends it as a header too.
_URL = re.compile(rb"(https?)://(?:[^/?#@]*@)?([^/?#@]+)([/?].*)?", re.IGNORECASE)


async def send_denial(client: HttpConnection, denial: Denied, method: bytes = b"GET") -> None:
    """Send the denial as a response. Many tools show only the status line, so the cause is there too."""
    text = f"Stockade: {denial}".encode("ascii", "replace")
    media_type, body = denial.document or (b"text/plain", text + b"\n")
    fields = [
        (b"Content-Type", media_type),
        (b"Content-Length", b"%d" % len(body)),
        (b"Stockade-Denied", denial.reason.encode()),
        (b"Connection", b"close"),
    ]
    phrase = HTTPStatus(denial.status).phrase.encode() + b". " + text
    await client.send(h11.Response(status_code=denial.status, reason=phrase, headers=fields))
    if method != b"HEAD":
        await client.send(h11.Data(data=body))
    await client.send(h11.EndOfMessage())


class Relay:
    """Serves the requests of one connection. `fixed` is where a CONNECT said that they all go."""

    def __init__(
        self,
        client: HttpConnection,
        policy: SessionPolicy,
        route: Route,
        *,
        fixed: Destination | None = None,
        tls: bool = False,
    ) -> None:
        self._client, self._policy, self._route = client, policy, route
        self._fixed, self._fixed_tls = fixed, tls
        self._server: HttpConnection | None = None
        self._proxy_headers: list[Header] | None = None
        self._idle_read: asyncio.Task[bytes] | None = None
        self._failure: Denied | None = None
        self._reused = self._head_sent = False

    async def serve(self, opened: Upstream | Denied | None = None) -> object:
        """Returns the last event, which may be a CONNECT. `opened` came of connecting to `fixed` early."""
        if isinstance(opened, Upstream):
            self._idle_read = asyncio.create_task(self._read_while_idle(self._use(opened)))
        self._failure = opened if isinstance(opened, Denied) else None
        try:
            request = await self._client.next_event()
            while isinstance(request, h11.Request) and request.method != b"CONNECT":
                if not await self._answer(request):
                    return None
                request = await self._client.next_event()
            return request
        finally:
            self._close_upstream()

    async def _answer(self, head: h11.Request) -> bool:
        to = None
        try:
            to, tls, target = self._locate(head)
            request = Request(to, tls, head.method, target, list(head.headers.raw_items()), self._body())
            self._head_sent = False
            connect = partial(self._connect_upstream, to, tls)
            return await self._exchange(await forwarding.prepare(request, self._policy, self._route, connect))
        except (Denied, Unredactable) as error:
            denial = error if isinstance(error, Denied) else withheld(to, error)
            if to:
                self._policy.on_denied(to, denial)
            if self._client.http.our_state is not h11.SEND_RESPONSE:
                raise ConnectionError(str(denial)) from None
            await send_denial(self._client, denial, head.method)
        except (OSError, h11.ProtocolError):
            if not self._head_sent or self._client.http.our_state is not h11.SEND_RESPONSE:
                raise
            # A kept connection may close just as it is used. Clients try again when theirs does.
            if not self._reused:
                await send_denial(
                    self._client, Denied("unreachable", f"{to} gave no answer.", status=502), head.method
                )
        return False

    async def _body(self) -> AsyncIterator[bytes]:
        """Trailers do not go on: they would be headers that nothing has checked."""
        if not self._head_sent and self._client.http.they_are_waiting_for_100_continue:
            await self._client.send(
                h11.InformationalResponse(status_code=100, reason=b"Continue", headers=[])
            )
        while isinstance(event := await self._client.next_event(), h11.Data):
            yield event.data

    def _locate(self, request: h11.Request) -> tuple[Destination, bool, bytes]:
        if url := _URL.fullmatch(request.target):
            tls = url[1].lower() == b"https"
            to, path = parse_destination(url[2], 443 if tls else 80), url[3] or b"/"
            if self._fixed and (to, tls) != (self._fixed, self._fixed_tls):
                raise Denied(
                    "host_mismatch", f"A connection to {self._fixed} cannot carry a request for {to}."
                )
            return to, tls, path if path.startswith(b"/") else b"/" + path
        if self._fixed and request.target.startswith((b"/", b"*")):
            return self._fixed, self._fixed_tls, request.target
        raise bad_request("This is the sandbox's proxy. Send it a whole http URL, or CONNECT.")

    async def _connect_upstream(self, to: Destination, tls: bool, private: bool) -> None:
        """Connect to the server, or reuse the idle connection."""
        route = self._route
        if self._failure:
            raise self._failure
        if self._idle_read and not self._idle_read.done() and (route.to, route.tls) == (to, tls):
            idle_read, self._idle_read = self._idle_read, None
            idle_read.cancel()
            await asyncio.wait([idle_read])
            return
        self._close_upstream()
        route.to, route.tls, route.public = to, tls, True
        route.secret_ids.clear()
        self._use(await upstream.connect(to, private=private, tls=tls))

    def _use(self, connected: Upstream) -> HttpConnection:
        self._server = HttpConnection(connected.pipe, h11.CLIENT)
        self._proxy_headers, self._reused = connected.proxy_headers, False
        self._route.public, self._route.proxied = connected.public, connected.proxy_headers is not None
        return self._server

    async def _exchange(self, prepared: Prepared) -> bool:
        client, server, swap, outgoing = self._client, self._server, prepared.swap, prepared.request
        assert server
        origin = b"" if self._proxy_headers is None else f"http://{outgoing.to}".encode()
        fields = outgoing.headers + (self._proxy_headers or [])
        self._head_sent = True
        request = h11.Request(method=outgoing.method, target=origin + outgoing.target, headers=fields)
        await server.send(request)
        # Both at once: a server may answer before it has read the body, or ask for it with a 100.
        sending = asyncio.create_task(self._send_body(outgoing.body, server))
        try:
            switched = await self._forward_response(server, prepared)
        finally:
            sending.cancel()
            (outcome,) = await asyncio.gather(sending, return_exceptions=True)
            if isinstance(outcome, Denied):
                raise outcome
        if switched:
            near, far = client.as_pipe(), server.as_pipe()
            back = websocket.pump_redacted(far, near, swap) if swap.redacts else pump(far, near)
            await first_of(pump(near, far), back)
            return False
        if server.start_next() and not server.http.trailing_data[0]:
            self._idle_read, self._reused = asyncio.create_task(self._read_while_idle(server)), True
        return client.start_next()

    async def _send_body(self, body: AsyncIterator[bytes], server: HttpConnection) -> None:
        try:
            async for data in body:
                await server.send(h11.Data(data=data))
            await server.send(h11.EndOfMessage())
            # Listen on, so that the server learns when the client gives up on a slow answer.
            if not (more := await self._client.pipe.read()):
                await server.pipe.write_eof()
            self._client.http.receive_data(more)
        except h11.ProtocolError:
            server.pipe.close()
        except Denied:
            server.pipe.close()
            raise

    async def _forward_response(self, server: HttpConnection, prepared: Prepared) -> bool:
        """True if the connection has become a websocket."""
        while isinstance(head := await server.next_event(), h11.InformationalResponse):
            await self._client.send(responses.redacted_interim(head, prepared))
            if head.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                return True
        if not isinstance(head, h11.Response):
            raise ConnectionError("The server hung up.")
        await responses.forward(head, server, self._client, prepared)
        return False

    @staticmethod
    async def _read_while_idle(server: HttpConnection) -> bytes:
        """Ends when the server closes a kept connection."""
        with suppress(OSError):
            return await server.pipe.read()
        return b""

    def _close_upstream(self) -> None:
        if self._idle_read:
            self._idle_read.cancel()
        if self._server:
            self._server.pipe.close()
        self._idle_read = self._server = None
