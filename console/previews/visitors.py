"""Authenticating a request to a preview, and counting it against the tenant's limits."""

import math
from dataclasses import dataclass
from functools import partial

from django.conf import settings

from console.common import revocation
from console.previews.requests import Request
from runtimes.protocol.client import Call
from sessions.core import rates, slots
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import TooMany, Unauthenticated
from sessions.lifecycle import operations
from sessions.models import Preview
from sessions.people import tokens
from sessions.work import preview_visits, previews

# Of the requests that the tenant may have open. The rest stay free for its members, and then for its API.
LINK_PORTION, MEMBER_PORTION = 0.5, 0.75
LINK_REQUESTS_PER_MINUTE = 6000
# A person would rather be told that the session is queued than look at an empty tab.
BROWSER_QUEUE_SECONDS = 2


@dataclass(frozen=True)
class Visitor:
    preview: Preview
    # SYSTEM for whoever holds a link.
    actor: Actor
    identify: revocation.Identify
    # It sent a token or a link itself. A browser adds a cookie to whatever a forgotten tab asks for.
    is_program: bool

    def recheck(self) -> None:
        preview_visits.recheck(self.preview, self.identify())


def identify(request: Request) -> Visitor:
    address, cookie = request.address, request.cookie
    if (authorization := request.header("stockade-authorization")) and not request.link_secret:
        by_token = revocation.identify_by(authorization, {})
        actor = by_token()
        return Visitor(preview_visits.preview_at(address, actor=actor), actor, by_token, is_program=True)
    if (secret := request.header("e2b-traffic-access-token")) and not request.link_secret:
        by_secret = partial(tokens.authenticate_traffic_token, secret, address.id.hex)
        actor = by_secret()
        return Visitor(preview_visits.preview_at(address, actor=actor), actor, by_secret, is_program=True)
    if request.link_secret or cookie.startswith(previews.LINK_PREFIX):
        link = preview_visits.link_at(address, request.link_secret or cookie)
        return Visitor(link, SYSTEM, lambda: SYSTEM, is_program=bool(request.link_secret))
    if public := preview_visits.public_link_at(address):
        # Node's fetch sends Sec-Fetch-Mode too, but neither of these.
        from_browser = request.header("sec-fetch-site") or request.header("origin")
        return Visitor(public, SYSTEM, lambda: SYSTEM, is_program=not from_browser)
    login = {settings.SESSION_COOKIE_NAME: preview_visits.login_key_for(address, cookie)}
    by_login = revocation.identify_by(None, login)
    try:
        actor = by_login()
    except Unauthenticated:
        raise preview_visits.refusal_of_stranger(address) from None
    return Visitor(preview_visits.preview_at(address, actor=actor), actor, by_login, is_program=False)


def admit(request: Request) -> Visitor:
    visitor, slot = identify(request), slots.current.get()
    tenant, by_link = visitor.preview.session.tenant_id, visitor.actor == SYSTEM
    if by_link and (wait := rates.spend(f"links of {tenant}", LINK_REQUESTS_PER_MINUTE)):
        raise TooMany(
            "rate_limited",
            f"A tenant's links take {LINK_REQUESTS_PER_MINUTE} requests a minute. Try again in a moment.",
            retry_after_seconds=math.ceil(wait),
        )
    assert slot
    # An app's paths say nothing of how long a request lasts, so none may use the reserves.
    slot.kind = slots.Kind.WAIT
    slot.take([tenant], LINK_PORTION if by_link else MEMBER_PORTION)
    if visitor.actor.token:
        tokens.count_request(visitor.actor)
    return visitor


def connect(request: Request, visitor: Visitor) -> Call[bytes, bytes | None]:
    preview, port = visitor.preview, request.address.port
    preview_visits.record_visit(preview, port, actor=visitor.actor, client=request.client)
    if not (visitor.is_program or request.is_deliberate_navigation):
        return preview_visits.connect_if_awake(preview, port)
    queue_seconds = BROWSER_QUEUE_SECONDS if request.is_navigation else operations.WAIT_SECONDS
    return preview_visits.open_preview(preview, port, actor=visitor.actor, queue_seconds=queue_seconds)
