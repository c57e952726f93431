"""Connects to an upstream server: resolves its name, checks the addresses, and uses only those."""

import asyncio
import base64
import os
import re
import socket
import ssl
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import unquote, urlsplit

import h11

from runtimes.base.hosts import Destination, is_address
from runtimes.gateway import addresses
from runtimes.gateway.http_connection import HttpConnection
from runtimes.gateway.pipes import READ_BYTES, Pipe, SocketPipe, TlsPipe
from runtimes.protocol.leases import Denied

CONNECT_SECONDS = 30
# For each address but the last. A host often has an IPv6 address and no route for it.
ATTEMPT_SECONDS = 3

Header = tuple[bytes, bytes]

# Not the loop's own threads: slow name servers would hold up snapshots.
_resolvers = ThreadPoolExecutor(64, thread_name_prefix="resolver")


@dataclass(frozen=True)
class Upstream:
    pipe: Pipe
    public: bool
    # Set when the pipe leads to the host's own proxy, which wants whole URLs and these headers.
    proxy_headers: list[Header] | None = field(default=None, repr=False)
    http2: bool = False


@cache
def trusted_certificates() -> str:
    """The host's CA bundle, and STOCKADE_EXTRA_CA."""
    bundle, extra = ssl.get_default_verify_paths().cafile, os.environ.get("STOCKADE_EXTRA_CA")
    system = Path(bundle or "/etc/ssl/certs/ca-certificates.crt")
    found = _certificates_in(system) if system.exists() else []
    if extra:
        try:
            added = _certificates_in(Path(extra))
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata="".join(added))
        except (OSError, ValueError) as error:
            raise SystemExit(f"STOCKADE_EXTRA_CA must name a file of PEM certificates: {error}") from None
        found += added
    return "".join(found)


def _certificates_in(path: Path) -> list[str]:
    """The certificates alone. Sandboxes get a copy, and such a file may hold a private key too."""
    pattern = r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----"
    return [f"{block}\n" for block in re.findall(pattern, path.read_text(errors="replace"))]


@cache
def client_context(*, http2: bool = False) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if trusted := trusted_certificates():
        context.load_verify_locations(cadata=trusted)
    context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
    return context


def addresses_of(host: str) -> list[str]:
    if is_address(host):
        return [host]
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def all_public(found: list[str]) -> bool:
    return all(addresses.is_public(address) and not addresses.is_this_machine(address) for address in found)


async def connect(
    to: Destination, *, private: bool, tls: bool = False, tunnel: bool = False, http2: bool = False
) -> Upstream:
    """`private` admits non-public addresses. `tls` verifies the server; a `tunnel` carries any bytes.

    With `http2`, the server may choose that protocol.
    """
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            upstream = await _connect(to, private, tunnel=tls or tunnel)
            return await _secure(upstream, to, http2=http2) if tls else upstream
    except ssl.SSLCertVerificationError as error:
        detail = f"The certificate of {to} cannot be trusted: {error.verify_message}."
        raise Denied("bad_certificate", f"{detail} See STOCKADE_EXTRA_CA.", status=502) from None
    except TimeoutError:
        raise Denied("unreachable", f"{to} did not answer in {CONNECT_SECONDS} s.", status=504) from None
    except (OSError, h11.ProtocolError) as error:
        cause = (
            os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else "it failed"
        )
        raise Denied("unreachable", f"No connection to {to}: {cause}.", status=502) from None


async def _secure(upstream: Upstream, to: Destination, *, http2: bool = False) -> Upstream:
    try:
        pipe = await TlsPipe(upstream.pipe, client_context(http2=http2), server_name=to.host).handshake()
    except BaseException:
        upstream.pipe.close()
        raise
    return Upstream(pipe, upstream.public, http2=pipe.http2)


async def _connect(to: Destination, private: bool, *, tunnel: bool) -> Upstream:
    found = await asyncio.get_running_loop().run_in_executor(_resolvers, addresses_of, to.host)
    proxy = _proxy_for(to, found, "https" if tunnel else "http")
    if not found and not proxy:
        raise Denied("unreachable", f"The name {to.host} does not resolve.", status=502)
    # Behind a proxy, outside names may not resolve. Those that are plainly internal still stop here.
    public = all_public(found) if found else addresses.looks_public(to.host)
    if not public and not private:
        detail = f"{to.host} has a private or local address, which only the operator's `private` rule allows."
        raise Denied("private_address", detail)
    if proxy is None:
        return Upstream(await _open(found, to.port), public)
    pipe, headers = await _open_proxy(proxy)
    if not tunnel:
        return Upstream(pipe, public, headers)
    try:
        return Upstream(await _open_tunnel(pipe, to, headers), public)
    except BaseException:
        pipe.close()
        raise


async def _open(found: list[str], port: int) -> Pipe:
    async def attempt(address: str) -> Pipe:
        return SocketPipe(*await asyncio.open_connection(address, port, limit=READ_BYTES // 2))

    for address in found[:-1]:
        with suppress(OSError):
            return await asyncio.wait_for(attempt(address), ATTEMPT_SECONDS)
    return await attempt(found[-1])


def _proxy_for(to: Destination, found: list[str], scheme: str) -> str | None:
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or any(ip_address(address).is_loopback for address in found):
        return None
    return None if urllib.request.proxy_bypass_environment(str(to), proxies) else proxy  # type: ignore[attr-defined]


async def _open_proxy(url: str) -> tuple[Pipe, list[Header]]:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise Denied("unreachable", "The host's own proxy must be an http or https URL.", status=502)
    pipe = await _open([parts.hostname], parts.port or (443 if parts.scheme == "https" else 80))
    if parts.scheme == "https":
        pipe = (await _secure(Upstream(pipe, public=False), Destination(parts.hostname, 0))).pipe
    if parts.username is None:
        return pipe, []
    login = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
    return pipe, [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login))]


async def _open_tunnel(pipe: Pipe, to: Destination, headers: list[Header]) -> Pipe:
    proxy, target = HttpConnection(pipe, h11.CLIENT), str(to).encode()
    await proxy.send(h11.Request(method=b"CONNECT", target=target, headers=[(b"Host", target), *headers]))
    await proxy.send(h11.EndOfMessage())
    answer = await proxy.next_event()
    if not isinstance(answer, h11.Response) or not 200 <= answer.status_code < 300:
        raise Denied("unreachable", f"The host's own proxy refused a connection to {to}.", status=502)
    return proxy.as_pipe()
