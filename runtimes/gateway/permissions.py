"""Holds one request to the `methods` and `paths` of the rules, and of the credentials that it carries."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from runtimes.base.hosts import Destination
from runtimes.base.request_rules import BODILESS, RequestLine
from runtimes.gateway import form_overrides
from runtimes.gateway.headers import Header
from runtimes.gateway.route import Route, SessionPolicy
from runtimes.protocol.leases import Denied, OneRequest, Secret, not_permitted, outside


async def connect_for(
    line: RequestLine, to: Destination, policy: SessionPolicy, connect: Callable[[bool], Awaitable[None]]
) -> None:
    """Raises Denied before any name is resolved, if no rule permits the request."""
    private, _ = _decide(policy, to, line)
    try:
        await connect(private)
    except Denied as denial:
        if denial.reason != "private_address":
            raise
        raise _lacks_private(policy, to, line) or denial from None


def _decide(policy: SessionPolicy, to: Destination, line: RequestLine) -> tuple[bool, OneRequest | None]:
    """Whether it may go to a non-public address, and the allowance that it needs."""
    lease = policy.lease()
    lease.admit(to)
    unspent = (each for each in lease.one_requests if each.id not in policy.spent)
    if once := next((each for each in unspent if each.matches(to, line)), None):
        with suppress(Denied):
            if lease.admit_request(to, line):
                return True, None
        return once.private, once
    return lease.admit_request(to, line), None


def _lacks_private(policy: SessionPolicy, to: Destination, line: RequestLine) -> Denied | None:
    """At a non-public address only the private rules count, so the closest is one of them."""
    rules = [rule for rule in policy.lease().rules_at(to) if rule.private]
    return outside(rules, line) if rules else None


def authorise(policy: SessionPolicy, route: Route, line: RequestLine, secrets: list[Secret]) -> None:
    """Asks again once connected: the lease may have changed, or the connection be another request's."""
    assert route.to
    private, once = _decide(policy, route.to, line)
    if not route.public and not private:
        lost = Denied("private_address", f"{route.to} has lost its private rule.")
        raise _lacks_private(policy, route.to, line) or lost
    for secret in secrets:
        secret.require_permitted(line)
    if once:
        policy.spend(once.id)
    else:
        route.request = line, {secret.id for secret in secrets}


def checked_body(
    policy: SessionPolicy,
    route: Route,
    line: RequestLine,
    secrets: list[Secret],
    headers: list[Header],
    body: AsyncIterator[bytes],
) -> AsyncIterator[bytes]:
    """Frameworks let a field of a POST name another method."""
    assert route.to
    limited = policy.lease().limits_requests(route.to) or any(s.methods or s.paths for s in secrets)
    if limited and line.method in BODILESS:
        cause = f"A rule or credential with limits refuses a body with {line.method}."
        return _empty(body, not_permitted(line, cause, ambiguous=True))
    if line.method != "POST" or not limited:
        return body
    cause = "Its body could override its method, which a rule or credential with limits refuses."
    return form_overrides.guard(headers, body, not_permitted(line, cause, ambiguous=True))


async def _empty(body: AsyncIterator[bytes], denial: Denied) -> AsyncIterator[bytes]:
    """HTTP/2 can send a body that no header announces."""
    async for data in body:
        if data:
            raise denial
        yield data
