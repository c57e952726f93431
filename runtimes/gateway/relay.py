"""Forwards HTTP requests. Each is checked separately, and bodies are streamed."""

import asyncio
import re
from contextlib import suppress
from http import HTTPStatus

import h11

from runtimes.base import hosts
from runtimes.base.hosts import Destination
from runtimes.base.waiting import first_of
from runtimes.gateway import content_coding, headers, mirror_requests, upstream, websocket
from runtimes.gateway.headers import Header, SecretSwap
from runtimes.gateway.http_connection import HttpConnection
from runtimes.gateway.mirror_requests import MirrorRequest
from runtimes.gateway.pipes import pump
from runtimes.gateway.redaction import Unredactable, redact
from runtimes.gateway.responses import RedactedResponse
from runtimes.gateway.route import Route, SessionPolicy
from runtimes.protocol.leases import Denied, Secret

# A renewal that is a moment late must not fail a request.
RENEWAL_SECONDS = 15

# apt leaves a source's login in the URL, and sends it as a header too.
_URL = re.compile(rb"(https?)://(?:[^/?#@]*@)?([^/?#@]+)([/?].*)?", re.IGNORECASE)


def bad_request(detail: str) -> Denied:
    return Denied("bad_request", detail, status=400)


def parse_destination(authority: bytes, default_port: int) -> Destination:
    try:
        return hosts.destination(authority.decode("ascii"), default_port)
    except ValueError:
        raise bad_request("The request's host is not a host name or an IP address.") from None


async def send_denial(client: HttpConnection, denial: Denied, method: bytes = b"GET") -> None:
    """Send the denial as a response. Many tools show only the status line, so the cause is there too."""
    text = f"Stockade: {denial}".encode("ascii", "replace")
    fields = [
        (b"Content-Type", b"text/plain"),
        (b"Content-Length", b"%d" % (len(text) + 1)),
        (b"Stockade-Denied", denial.reason.encode()),
        (b"Connection", b"close"),
    ]
    phrase = HTTPStatus(denial.status).phrase.encode() + b". " + text
    await client.send(h11.Response(status_code=denial.status, reason=phrase, headers=fields))
    if method != b"HEAD":
        await client.send(h11.Data(data=text + b"\n"))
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

    async def serve(self, request: object) -> object:
        """Serve requests, starting with this event. Returns the last event, which may be a CONNECT."""
        try:
            while isinstance(request, h11.Request) and request.method != b"CONNECT":
                if not await self._answer(request):
                    return None
                request = await self._client.next_event()
            return request
        finally:
            self._close_upstream()

    async def _answer(self, request: h11.Request) -> bool:
        to = None
        try:
            to, tls, target = self._locate(request)
            fields = self._checked_headers(request, to, tls)
            reused = await self._connect_upstream(to, tls)
            secrets = await self._secrets_for(request, fields, to, tls)
            swap = self._swap_for(secrets, to, tls)
            mirror = mirror_requests.prepare(
                self._policy.lease(), self._route, request.method, target, fields
            )
            readable = swap.redacts or mirror.mirrors
            fields = swap.inject(
                content_coding.offer_readable(mirror.headers) if readable else mirror.headers
            )
        except Denied as denial:
            if to:
                self._policy.on_denied(to, denial)
            await send_denial(self._client, denial, request.method)
            return False
        for secret in secrets:
            self._route.secret_ids.add(secret.id)
            self._policy.on_used(secret, to, request.method.decode(), target.partition(b"?")[0].decode())
        target = mirror.target if self._proxy_headers is None else f"http://{to}".encode() + mirror.target
        fields += self._proxy_headers or []
        try:
            return await self._exchange(
                h11.Request(method=request.method, target=target, headers=fields), swap, mirror
            )
        except Unredactable as error:
            detail = f"The response of {to} could hold a secret, and is withheld. {error}"
            withheld = Denied("unreadable_response", detail, status=502)
            self._policy.on_denied(to, withheld)
            if self._client.http.our_state is not h11.SEND_RESPONSE:
                raise
            await send_denial(self._client, withheld, request.method)
            return False
        except (OSError, h11.ProtocolError):
            if self._client.http.our_state is not h11.SEND_RESPONSE:
                raise
            # A kept connection may close just as it is used. Clients try again when theirs does.
            if not reused:
                await send_denial(
                    self._client, Denied("unreachable", f"{to} gave no answer.", status=502), request.method
                )
            return False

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

    def _checked_headers(self, request: h11.Request, to: Destination, tls: bool) -> list[Header]:
        named = dict(request.headers)
        if b"content-length" in named and b"transfer-encoding" in named:
            raise bad_request("A request may not have both Content-Length and Transfer-Encoding.")
        fields = headers.for_next_hop(request.headers.raw_items())
        if b"host" not in named:
            return [(b"Host", str(to).encode()), *fields]
        # A shared front end goes by this header, and would hand the request and its secret to another site.
        if (claimed := parse_destination(named[b"host"], to.port)) != to:
            raise Denied("host_mismatch", f"The Host header names {claimed}, but the connection is to {to}.")
        return fields

    async def _connect_upstream(self, to: Destination, tls: bool) -> bool:
        """Connect to the server, or reuse the idle connection. Returns True if it was reused."""
        private, route = self._policy.lease().admit(to), self._route
        if self._idle_read and not self._idle_read.done() and (route.to, route.tls) == (to, tls):
            idle_read, self._idle_read = self._idle_read, None
            idle_read.cancel()
            await asyncio.wait([idle_read])
            return True
        self._close_upstream()
        route.to, route.tls, route.public = to, tls, True
        route.secret_ids.clear()
        connected = await upstream.connect(to, private=private, tls=tls)
        self._server, self._proxy_headers = (
            HttpConnection(connected.pipe, h11.CLIENT),
            connected.proxy_headers,
        )
        route.public = connected.public
        return False

    async def _secrets_for(
        self, request: h11.Request, fields: list[Header], to: Destination, tls: bool
    ) -> list[Secret]:
        """Read last of all, with no wait between this and the send, so that a revocation cannot be missed."""

        def wanted(tls: bool) -> list[Secret]:
            here = self._policy.lease().secrets_for(to, tls=tls)
            return [secret for secret in here if headers.mentions(fields, secret)]

        await self._policy.await_lease(lambda: all(s.usable or s.error for s in wanted(tls)), RENEWAL_SECONDS)
        if not self._route.allowed_by(self._policy.lease()):
            raise Denied("no_rule", f"The rule for {to} has just been removed.")
        secrets = wanted(tls)
        self._route.require_protected(secrets)
        for secret in secrets:
            if not secret.usable:
                cause = secret.error or "It is taking too long."
                raise Denied(
                    "renewal_failing", f"The credential {secret.name} cannot be renewed. {cause}", status=502
                )
        if secrets and request.method in (b"TRACE", b"TRACK"):
            raise Denied("echo_method", "TRACE would send the secret back, so it may not carry a credential.")
        if not tls and not secrets:
            secure = (
                s
                for s in self._policy.lease().secrets
                if any(f"//{hosts.in_url(to.host)}:" in o for o in s.origins)
            )
            if exposed := next((s for s in secure if headers.mentions(fields, s)), None):
                raise Denied(
                    "plain_http", f"The credential {exposed.name} is not sent without TLS. Use https."
                )
        return secrets

    def _swap_for(self, secrets: list[Secret], to: Destination, tls: bool) -> SecretSwap:
        policy = self._policy
        return SecretSwap(secrets, policy.known_secrets, lambda: policy.lease().secrets_for(to, tls=tls))

    async def _exchange(self, request: h11.Request, swap: SecretSwap, mirror: MirrorRequest) -> bool:
        client, server = self._client, self._server
        assert server
        await server.send(request)
        # Both at once: a server may answer before it has read the body, or ask for it with a 100.
        sending = asyncio.create_task(self._send_body(server))
        try:
            switched = await self._forward_response(request, server, swap, mirror)
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)
        if switched:
            near, far = client.as_pipe(), server.as_pipe()
            back = websocket.pump_redacted(far, near, swap) if swap.redacts else pump(far, near)
            await first_of(pump(near, far), back)
            return False
        if server.start_next() and not server.http.trailing_data[0]:
            self._idle_read = asyncio.create_task(self._read_while_idle(server))
        return client.start_next()

    async def _send_body(self, server: HttpConnection) -> None:
        try:
            await self._client.forward_body_to(server)
            # Listen on, so that the server learns when the client gives up on a slow answer.
            if not (more := await self._client.pipe.read()):
                await server.pipe.write_eof()
            self._client.http.receive_data(more)
        except h11.ProtocolError:
            server.pipe.close()

    async def _forward_response(
        self, request: h11.Request, server: HttpConnection, swap: SecretSwap, mirror: MirrorRequest
    ) -> bool:
        """True if the connection has become a websocket."""
        while isinstance(head := await server.next_event(), h11.InformationalResponse | h11.Response):
            swap.extra = mirror.patterns(head.status_code)
            fields = swap.redact(headers.for_next_hop(head.headers.raw_items()))
            if isinstance(head, h11.Response):
                reason = redact(head.reason, swap.patterns())
                swap.extra = mirror.body_patterns(head.status_code, fields)
                if swap.extra:
                    # To keep a long page's length, the placeholders in its links would be cut or padded.
                    fields = [field for field in fields if field[0].lower() != b"content-length"]
                head = h11.Response(status_code=head.status_code, reason=reason, headers=fields)
                if swap.redacts:
                    await RedactedResponse(server, self._client, swap).forward(request, head)
                else:
                    await self._client.send(head)
                    await server.forward_body_to(self._client)
                return False
            await self._client.send(h11.InformationalResponse(status_code=head.status_code, headers=fields))
            if head.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                return True
        raise ConnectionError("The server hung up.")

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
