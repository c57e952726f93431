"""One connection from a sandbox to its proxy: plain requests, or a CONNECT and what follows it."""

import asyncio
import re
from contextlib import ExitStack, suppress
from functools import partial

import h11

from runtimes.base.hosts import Destination, is_address
from runtimes.base.waiting import first_of
from runtimes.gateway import client_hello, upstream
from runtimes.gateway.forwarding import bad_request, parse_destination
from runtimes.gateway.http_connection import HttpConnection
from runtimes.gateway.pipes import Pipe, PrefixedPipe, TlsPipe, pump
from runtimes.gateway.relay import Relay, send_denial
from runtimes.gateway.route import Route, SessionPolicy
from runtimes.gateway.upstream import Upstream
from runtimes.protocol.leases import DEFAULT_PORTS, Denied

# SSH and mail servers speak first. A client that is silent for this long is taken to be waiting for one.
FIRST_BYTE_SECONDS = 1.0
# How long a server may go on after the client has finished sending.
HALF_CLOSED_SECONDS = 60

_HTTP_START = re.compile(rb"[A-Z]{3,10} (/|\*|https?:)")
_HTTP2_START = b"PRI * HTTP/2.0"


async def serve(pipe: Pipe, policy: SessionPolicy, route: Route) -> None:
    """Returns when the connection has ended in good order, and raises OSError when it was cut off."""
    client = HttpConnection(pipe, h11.SERVER)
    try:
        last = await Relay(client, policy, route).serve()
        if isinstance(last, h11.Request):
            await _connect(client, last, policy, route)
    except h11.ProtocolError as error:
        if client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise ConnectionError("The HTTP exchange broke off.") from error
        await send_denial(client, bad_request("The request is not valid HTTP/1.1."))


async def _connect(client: HttpConnection, request: h11.Request, policy: SessionPolicy, route: Route) -> None:
    to, connected = None, None
    try:
        to = parse_destination(request.target, 443)
        await client.next_event()
        lease = policy.lease()
        private = lease.admit(to)
        route.to, route.tls, route.public, route.secret_ids = to, True, True, set()
        route.request = None
        if not lease.inspects(to):
            route.tunnelled = True
            connected = await upstream.connect(to, private=private, tunnel=True)
            route.public = connected.public
            if not route.allowed_by(policy.lease()):
                raise ConnectionError("Its rule has just been removed.")
        await client.send(h11.Response(status_code=200, reason=b"Connection established", headers=[]))
        await _serve_tunnel(client.as_pipe(), connected.pipe if connected else None, to, policy, route)
    except Denied as denial:
        if to:
            policy.on_denied(to, denial)
        if client.http.our_state is not h11.SEND_RESPONSE:
            raise ConnectionError(str(denial)) from None
        await send_denial(client, denial)
    finally:
        if connected:
            connected.pipe.close()


async def _serve_tunnel(
    client: Pipe, server: Pipe | None, to: Destination, policy: SessionPolicy, route: Route
) -> None:
    """`server` is None for a host that the lease inspects, whose TLS the gateway terminates."""
    any_protocol = server is not None and to.port not in DEFAULT_PORTS
    first = None
    with suppress(TimeoutError):
        first = await asyncio.wait_for(client.read(), FIRST_BYTE_SECONDS if any_protocol else None)
    if first == b"":
        return
    client = PrefixedPipe(client, first or b"")
    if first and first[0] != client_hello.HANDSHAKE_RECORD and (_HTTP_START.match(first) or not any_protocol):
        # Some clients, Node's among them, tunnel plain HTTP too.
        if server:
            server.close()
        route.tunnelled = False
        if first.startswith(_HTTP2_START):
            await _serve_http2(client, to, policy, route, tls=False)
        else:
            await Relay(HttpConnection(client, h11.SERVER), policy, route, fixed=to).serve()
    elif server is None:
        await _serve_tls(await _require_matching_sni(client, to), to, policy, route)
    else:
        await first_of(pump(server, client), _pump_checked(client, server, to))


async def _serve_tls(client: Pipe, to: Destination, policy: SessionPolicy, route: Route) -> None:
    """The server chooses the version of HTTP, as it would with no gateway, so nothing is translated."""
    context_for = partial(policy.authority.context_for, to.host)
    offered, client = await client_hello.offers_http2(client, context_for(http2=True))
    opened: Upstream | Denied | None = None
    with ExitStack() as stack:
        try:
            if offered:
                opened = await upstream.connect(to, private=policy.lease().admit(to), tls=True, http2=True)
                stack.callback(opened.pipe.close)
        except Denied as denial:
            # It can be told only in answer to a request.
            opened = denial
        chosen = opened if isinstance(opened, Upstream) and opened.http2 else None
        secured = await TlsPipe(client, context_for(http2=bool(chosen))).handshake()
        if secured.http2:
            await _serve_http2(secured, to, policy, route, tls=True, opened=chosen)
        else:
            await Relay(HttpConnection(secured, h11.SERVER), policy, route, fixed=to, tls=True).serve(opened)
    await secured.write_eof()


async def _serve_http2(
    client: Pipe,
    to: Destination,
    policy: SessionPolicy,
    route: Route,
    *,
    tls: bool,
    opened: Upstream | None = None,
) -> None:
    # h2 would slow the node's start.
    from runtimes.gateway.http2_relay import Http2Relay

    await Http2Relay(client, policy, route, to, tls=tls).serve(opened)


async def _pump_checked(client: Pipe, server: Pipe, to: Destination) -> None:
    first = await client.read()
    client = PrefixedPipe(client, first)
    if first and first[0] == client_hello.HANDSHAKE_RECORD:
        client = await _require_matching_sni(client, to)
    await pump(client, server)
    await asyncio.sleep(HALF_CLOSED_SECONDS)


async def _require_matching_sni(client: Pipe, to: Destination) -> Pipe:
    """An allowed host often shares its address with others, and the server selects among them by SNI."""
    name, client = await client_hello.server_name(client)
    if (name.lower().removesuffix(".") != to.host) if name else not is_address(to.host):
        raise Denied("host_mismatch", f"The TLS greeting names another server than {to.host}.")
    return client
