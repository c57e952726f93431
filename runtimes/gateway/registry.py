"""Requests to an image registry for a tenant. Every connection is checked as a sandbox's would be.

No error repeats what a server sent, since that could be the credential.
"""

import asyncio
import base64
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from urllib.parse import urlencode, urljoin, urlsplit

import h11
import msgspec

from runtimes.base.hosts import Destination
from runtimes.base.image_references import Reference
from runtimes.base.request_rules import RequestLine
from runtimes.gateway import fetch, upstream
from runtimes.gateway.http_connection import HttpConnection
from runtimes.protocol.images import ImportFailed
from runtimes.protocol.leases import Denied, Lease, origin_of

MAX_REDIRECTS = 5
MAX_TOKEN_BYTES = 64 * 1024
SILENT_SECONDS = 60
_REDIRECTS = (301, 302, 303, 307, 308)
_PARAMETER = re.compile(r'\b(realm|service)="([^"]*)"', re.IGNORECASE)

# Waits until there is a lease in force.
LeaseSource = Callable[[], Awaitable[Lease]]


def admit(lease: Lease, to: Destination, line: RequestLine | None = None, *, signed_in: bool = False) -> bool:
    """Whether it may have a private address."""
    try:
        if line is None:
            return lease.admit(to)
        for secret in lease.secrets if signed_in else []:
            secret.require_permitted(line)
        return lease.admit_request(to, line)
    except Denied as denial:
        raise ImportFailed(denial.reason, str(denial), str(to)) from None


class _Token(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


@dataclass
class Response:
    to: Destination
    line: RequestLine
    public: bool
    server: HttpConnection
    lease: LeaseSource
    status: int = 0
    challenge: str = ""

    def require_allowed(self, lease: Lease) -> None:
        if not admit(lease, self.to, self.line) and not self.public:
            raise ImportFailed("private_address", f"{self.to} has lost its private rule.", str(self.to))

    async def next_event(self) -> object:
        # A flood of tiny chunks is read from the buffer without a wait, and would hold up the node's loop.
        await asyncio.sleep(0)
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                event = await self.server.next_event()
        except (OSError, h11.ProtocolError):
            event = None
        # First, since a removed rule closes the connection.
        self.require_allowed(await self.lease())
        if event is None:
            raise ImportFailed("unreachable", f"{self.to} gave no whole answer.")
        return event

    async def pieces(self, max_bytes: int) -> AsyncIterator[bytes]:
        left = max_bytes
        while isinstance(event := await self.next_event(), h11.Data):
            if (left := left - len(event.data)) < 0:
                raise ImportFailed("bad_image", f"{self.to} sent more than the {max_bytes} bytes expected.")
            yield event.data

    async def read(self, max_bytes: int) -> bytes:
        body = bytearray()
        async for piece in self.pieces(max_bytes):
            body += piece
        return bytes(body)


class Registry:
    def __init__(self, reference: Reference, lease: LeaseSource, username: str) -> None:
        self._reference, self._lease, self._username = reference, lease, username
        self._authorization = ""
        self._latest: Response | None = None

    def enforce(self, lease: Lease) -> None:
        """Close the connection if a new lease does not allow it."""
        if self._latest:
            try:
                self._latest.require_allowed(lease)
            except ImportFailed:
                self._latest.server.pipe.close()

    @asynccontextmanager
    async def get(self, path: str, accept: str = "*/*") -> AsyncIterator[Response]:
        """`path` is within the repository. The response has status 200."""
        registry, repository, _ = self._reference
        url = f"https://{registry}/v2/{repository}/{path}"
        async with AsyncExitStack() as connections:
            response = await self._follow(connections, url, self._authorization, accept)
            # Also for a later layer, since a token lasts only minutes.
            if response.challenge:
                self._authorization = await self._answer(response.challenge)
                response = await self._follow(connections, url, self._authorization, accept)
            self._require_success(response)
            yield response

    def _require_success(self, response: Response) -> None:
        if response.status in (401, 403):
            advice = "Check the credential's username and secret" if self._username else "Give a `credential`"
            raise ImportFailed(
                "registry_refused",
                f"{response.to} refused access, with status {response.status}. {advice}, or check the name.",
            )
        if response.status == 404:
            raise ImportFailed("image_not_found", f"{response.to} does not have the image, or a part of it.")
        if response.status != 200:
            raise ImportFailed("registry_error", f"{response.to} answered with status {response.status}.")

    async def _answer(self, challenge: str) -> str:
        """The Authorization header that the registry asks for."""
        # A token is as good as the credential, so the registry must be one of its hosts too.
        login = await self._login_for(self._reference.registry)
        if not challenge.lower().startswith("bearer"):
            return login
        given = {name.lower(): value for name, value in _PARAMETER.findall(challenge)}
        realm = given.pop("realm", "")
        query = urlencode(given | {"scope": f"repository:{self._reference.repository}:pull"})
        url = f"{realm}{'&' if '?' in realm else '?'}{query}"
        async with AsyncExitStack() as connections:
            admit(await self._lease(), to := _destination_of(url))
            response = await self._follow(connections, url, await self._login_for(to), "application/json")
            self._require_success(response)
            body = await response.read(MAX_TOKEN_BYTES)
        try:
            granted = msgspec.json.decode(body, type=_Token)
        except (ValueError, RecursionError, msgspec.DecodeError):
            granted = _Token()
        if not re.fullmatch("[!-~]+", token := granted.token or granted.access_token or ""):
            raise ImportFailed("registry_error", f"The answer of the token service {to} has no token.")
        return f"Bearer {token}"

    async def _login_for(self, to: Destination) -> str:
        for secret in (await self._lease()).secrets:
            if origin_of(to, tls=True) not in secret.origins:
                detail = (
                    f"The registry signs in at {to}. Add that to the hosts of the credential {secret.name}."
                )
                raise ImportFailed("credential_host", detail, str(to))
            return "Basic " + base64.b64encode(f"{self._username}:{secret.value}".encode()).decode()
        return ""

    async def _follow(
        self, connections: AsyncExitStack, url: str, authorization: str, accept: str
    ) -> Response:
        first, elsewhere = _destination_of(url), False
        for _ in range(MAX_REDIRECTS + 1):
            to, parts = _destination_of(url), urlsplit(url)
            # For good: another host must neither get the header, nor choose a request that carries it.
            elsewhere = elsewhere or to != first
            # As it was written in a redirect, whose signature may cover it.
            host = parts.netloc.removesuffix(":443") if to == first else parts.netloc
            fields = [("Host", host), ("Accept", accept), ("User-Agent", "stockade"), ("Connection", "close")]
            fields += [("Authorization", authorization)] if authorization and not elsewhere else []
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            response = await self._send(
                connections, to, h11.Request(method="GET", target=target, headers=fields)
            )
            while not isinstance(head := await response.next_event(), h11.Response):
                if not isinstance(head, h11.InformationalResponse):
                    raise ImportFailed("unreachable", f"{to} gave no answer.")
            named = {name: value.decode("latin-1") for name, value in head.headers}
            if head.status_code not in _REDIRECTS:
                response.status = head.status_code
                if head.status_code == 401 and not elsewhere:
                    response.challenge = named.get(b"www-authenticate", "")
                return response
            response.server.pipe.close()
            url = _redirected(url, named.get(b"location", ""))
        raise ImportFailed("registry_error", f"{first} redirected more than {MAX_REDIRECTS} times.")

    async def _send(self, connections: AsyncExitStack, to: Destination, request: h11.Request) -> Response:
        line, signed_in = (
            RequestLine.of(request.method, request.target),
            b"authorization" in dict(request.headers),
        )
        try:
            private = admit(await self._lease(), to, line, signed_in=signed_in)
            connected = await upstream.connect(to, private=private, tls=True)
            server = HttpConnection(connections.enter_context(closing(connected.pipe)), h11.CLIENT)
            await server.send(request)
            await server.send(h11.EndOfMessage())
        except Denied as denial:
            raise ImportFailed(
                denial.reason, str(denial), str(to) if denial.status == 403 else None
            ) from None
        except OSError:
            raise ImportFailed("unreachable", f"{to} hung up.") from None
        self._latest = Response(to, line, connected.public, server, self._lease)
        return self._latest


def _redirected(url: str, location: str) -> str:
    try:
        return urljoin(url, location)
    except ValueError:
        raise _not_https() from None


def _destination_of(url: str) -> Destination:
    try:
        return fetch.destination_of(url)
    except ValueError:
        raise _not_https() from None


def _not_https() -> ImportFailed:
    return ImportFailed("registry_error", "The registry pointed to an address that is not a plain https URL.")
