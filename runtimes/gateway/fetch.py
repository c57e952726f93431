"""One request that Stockade makes for a tenant, such as for a token. It gets a sandbox's address checks."""

import asyncio
import re
from urllib.parse import urlsplit

import h11

from runtimes.base import hosts
from runtimes.base.hosts import Destination
from runtimes.gateway import upstream
from runtimes.gateway.http_connection import HttpConnection
from runtimes.protocol.leases import Denied

SECONDS = 10
MAX_REPLY_BYTES = 256 * 1024


def destination_of(url: str, *, plain: bool = False) -> Destination:
    """`plain` admits http too. Raises ValueError with the cause."""
    parts = urlsplit(url)
    schemes = ("https", "http") if plain else ("https",)
    if (
        parts.scheme not in schemes
        or "@" in parts.netloc
        or parts.fragment
        or not re.fullmatch("[!-~]+", url)
    ):
        raise ValueError("It must be an https URL in ASCII, with no user name, spaces or fragment.")
    return hosts.destination(parts.netloc, 443 if parts.scheme == "https" else 80)


def post(url: str, headers: dict[str, str], body: bytes, *, private: bool) -> tuple[int, bytes]:
    """The status and the body. It follows no redirect, and raises Denied if there is no answer."""
    return _ask(destination_of(url), url, headers, body, private, whole=True)


def notify(url: str, headers: dict[str, str], body: bytes, *, private: bool) -> int:
    """Like `post`, but it reads only the status. With `private`, http may go to a private address."""
    return _ask(destination_of(url, plain=private), url, headers, body, private, whole=False)[0]


def _ask(
    to: Destination, url: str, headers: dict[str, str], body: bytes, private: bool, *, whole: bool
) -> tuple[int, bytes]:
    try:
        return asyncio.run(asyncio.wait_for(_post(to, url, headers, body, private, whole), SECONDS))
    except (OSError, h11.ProtocolError):
        raise Denied("unreachable", f"{to} gave no whole answer in {SECONDS} s.") from None


async def _post(
    to: Destination, url: str, headers: dict[str, str], body: bytes, private: bool, whole: bool
) -> tuple[int, bytes]:
    parts = urlsplit(url)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    fields = {"Host": parts.netloc, "Content-Length": str(len(body)), "Connection": "close", **headers}
    tls = parts.scheme == "https"
    connected = await upstream.connect(to, private=private, tls=tls, tunnel=True)
    server = HttpConnection(connected.pipe, h11.CLIENT)
    try:
        if connected.public and not tls:
            raise Denied("plain_http", f"{to.host} has a public address, so its URL must be https.")
        await server.send(h11.Request(method="POST", target=target, headers=list(fields.items())))
        await server.send(h11.Data(data=body))
        await server.send(h11.EndOfMessage())
        status, reply = 0, b""
        while not isinstance(event := await server.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                status = event.status_code
                if not whole:
                    break
            elif isinstance(event, h11.Data):
                reply += event.data
            if len(reply) > MAX_REPLY_BYTES:
                raise ConnectionError("The reply is too long.")
        return status, reply
    finally:
        server.pipe.close()
