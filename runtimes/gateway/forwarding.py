"""Decides whether one request may go on, and in what form. Every version of HTTP passes through here."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace

from runtimes.base import hosts
from runtimes.base.hosts import Destination
from runtimes.base.request_rules import RequestLine
from runtimes.gateway import content_coding, headers, mirror_requests, permissions, targets
from runtimes.gateway.aws import requests as aws
from runtimes.gateway.headers import Header, SecretSwap
from runtimes.gateway.mirror_requests import MirrorRequest
from runtimes.gateway.route import Route, SessionPolicy
from runtimes.protocol.leases import Denied, Secret

# A renewal that is a moment late must not fail a request.
RENEWAL_SECONDS = 15


@dataclass(frozen=True)
class Request:
    to: Destination
    tls: bool
    method: bytes
    # The path and the query.
    target: bytes
    headers: list[Header]
    # Read once. A wrapper may raise Denied, which the client gets unless the response has begun.
    body: AsyncIterator[bytes]


@dataclass(frozen=True)
class Prepared:
    """The request as the server should get it, and what to take out of the response."""

    request: Request
    swap: SecretSwap
    mirror: MirrorRequest


def bad_request(detail: str) -> Denied:
    return Denied("bad_request", detail, status=400)


def withheld(to: Destination | None, cause: Exception) -> Denied:
    detail = f"The response of {to} could hold a secret, and is withheld. {cause}"
    return Denied("unreadable_response", detail, status=502)


def parse_destination(authority: bytes, default_port: int) -> Destination:
    try:
        return hosts.destination(authority.decode("ascii"), default_port)
    except ValueError:
        raise bad_request("The request's host is not a host name or an IP address.") from None


async def prepare(
    request: Request, policy: SessionPolicy, route: Route, connect: Callable[[bool], Awaitable[None]]
) -> Prepared:
    """Raises Denied. Send the result with no wait in between, so that a revocation cannot be missed.

    `connect` is told whether the server may have a private address, and brings `route` up to date.
    """
    try:
        return await _prepare(replace(request, headers=_checked_headers(request)), policy, route, connect)
    except Denied as denial:
        denial.document = aws.error_document(denial, request.target, request.headers)
        raise


async def _prepare(
    request: Request, policy: SessionPolicy, route: Route, connect: Callable[[bool], Awaitable[None]]
) -> Prepared:
    to, tls = request.to, request.tls
    line, route.request = RequestLine.of(request.method, request.target, request.headers), None
    payload = None
    if any(s.aws and _mentions(request, s) for s in policy.lease().secrets_for(to, tls=tls)):
        policy.lease().admit(to)
        payload = await aws.read(request.method, request.target, request.headers, request.body, policy)
        request = replace(request, body=payload.body)
    await permissions.connect_for(line, to, policy, connect)
    # The last step that may wait.
    secrets = await _secrets_for(request, policy, route)
    permissions.authorise(policy, route, line, secrets)
    body = permissions.checked_body(policy, route, line, secrets, request.headers, request.body)
    request = replace(request, body=body)
    swapped = [secret for secret in secrets if not secret.aws]
    swap = SecretSwap(swapped, policy.known_secrets, lambda: policy.lease().secrets_for(to, tls=tls))
    mirror = mirror_requests.prepare(policy.lease(), route, request.method, request.target, request.headers)
    readable = swap.redacts or mirror.mirrors
    fields = swap.inject(content_coding.offer_readable(mirror.headers) if readable else mirror.headers)
    outgoing = replace(request, target=swap.inject_target(mirror.target), headers=fields)
    if signer := next((secret for secret in secrets if secret.aws), None):
        outgoing = _signed(outgoing, signer, payload, swap)
    for secret in secrets:
        route.secret_ids.add(secret.id)
        policy.on_used(secret, to, request.method.decode(), request.target.partition(b"?")[0].decode())
    return Prepared(outgoing, swap, mirror)


def _signed(request: Request, secret: Secret, payload: aws.Payload | None, swap: SecretSwap) -> Request:
    """Last of all, since the signature covers every other change."""
    if payload is None:
        raise Denied(
            "no_lease", f"The credential {secret.name} has only just arrived. Try again.", status=503
        )
    payload = replace(payload, body=request.body)
    signed = aws.sign(secret, request.to.host, request.method, request.target, request.headers, payload)
    swap.hide_too(signed.signature, lambda: aws.error_patterns(secret))
    return replace(request, target=signed.target, headers=signed.headers, body=signed.body)


def _checked_headers(request: Request) -> list[Header]:
    to, named = request.to, {name.lower(): value for name, value in request.headers}
    if b"content-length" in named and b"transfer-encoding" in named:
        raise bad_request("A request may not have both Content-Length and Transfer-Encoding.")
    fields = headers.for_next_hop(request.headers)
    if b"host" not in named:
        return [(b"Host", str(to).encode()), *fields]
    # A shared front end goes by this header, and would hand the request and its secret to another site.
    if (claimed := parse_destination(named[b"host"], to.port)) != to:
        raise Denied("host_mismatch", f"The Host header names {claimed}, but the connection is to {to}.")
    return fields


def _mentions(request: Request, secret: Secret) -> bool:
    if secret.aws:
        return aws.is_signed_for(secret, request.target, request.headers)
    return headers.mentions(request.headers, secret) or targets.mentions(request.target, secret)


async def _secrets_for(request: Request, policy: SessionPolicy, route: Route) -> list[Secret]:
    to, tls = request.to, request.tls

    def wanted() -> list[Secret]:
        here = policy.lease().secrets_for(to, tls=tls)
        return [secret for secret in here if _mentions(request, secret)]

    await policy.await_lease(lambda: all(s.usable or s.error for s in wanted()), RENEWAL_SECONDS)
    if not route.allowed_by(policy.lease()):
        raise Denied("no_rule", f"The rule for {to} has just been removed.")
    secrets = wanted()
    route.require_protected(secrets)
    if route.proxied:
        targets.require_unlogged(request.target, secrets)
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
            s for s in policy.lease().secrets if any(f"//{hosts.in_url(to.host)}:" in o for o in s.origins)
        )
        if exposed := next((s for s in secure if _mentions(request, s)), None):
            raise Denied("plain_http", f"The credential {exposed.name} is not sent without TLS. Use https.")
    return secrets
