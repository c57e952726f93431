"""API tokens: issuing, revoking and recognising them."""

import logging
import math
import uuid
from collections.abc import Iterator
from datetime import datetime, timedelta

from django.conf import settings
from django.core import signing
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone
from django.utils.crypto import constant_time_compare, salted_hmac

from sessions.core import access, audit, bearer, hooks, locks, rates, validation
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Forbidden, Invalid, TooMany, Unauthenticated
from sessions.core.idempotency import Once, without_key
from sessions.core.lookups import Lookup
from sessions.models import Event, Lifetime, Member, SandboxToken, Session, Tenant, Token, User
from sessions.people import bootstrap

PREFIX = "stk_"
MAX_TOKENS = 500
MAX_NAME_LENGTH = 100
MAX_LIFETIME = timedelta(days=365_250)
# A write on every request would queue all of them behind the database's one writer.
LAST_USED_PRECISION = timedelta(minutes=1)
SIGNATURE_LIFETIME = timedelta(hours=2)
# The latest tokens to connect to a sandbox can sign URLs for it. Each adds to every signed request's cost.
MAX_SIGNERS = 8
_SANDBOX, _TRAFFIC = "session pass", "session traffic"
_HOLDER = ("user", "member", "member__tenant")
_BY_DIGEST, _BY_ID = Lookup(Token, "sha256", related=_HOLDER), Lookup(Token, "id", related=_HOLDER)

logger = logging.getLogger(__name__)


def authenticate(secret: str) -> Actor:
    """Let a new request in, and count it against its token's rate and its tenant's slots."""
    return count_request(recognise(secret))


def count_request(actor: Actor) -> Actor:
    assert actor.token
    if wait := rates.spend(str(actor.token.id), settings.REQUESTS_PER_MINUTE):
        logger.info("rate_limited", extra={"fields": {"actor": actor.name, "token_id": str(actor.token.id)}})
        seconds = math.ceil(wait)
        raise TooMany(
            "rate_limited",
            f"A token may make {settings.REQUESTS_PER_MINUTE} requests a minute. Try again in {seconds} s.",
            retry_after_seconds=seconds,
        )
    access.take_slot(actor)
    return actor


def recognise(secret: str) -> Actor:
    """Check again on a request that is already in, such as an open stream. The rate plays no part."""
    return _holder_of(_BY_DIGEST.find(bearer.digest(secret)))


def sandbox_token_for(actor: Actor, lifetime: Lifetime) -> str:
    """A secret that acts as the actor's token, for one session alone, and no longer than the token does."""
    assert actor.token
    given = lifetime.sandbox_tokens
    if not given.filter(token=actor.token).exists():
        with transaction.atomic():
            locks.hold(locks.person(actor.token.user_id, shared=True), locks.session(lifetime.pk))
            # It may have been revoked while the sandbox started.
            if Token.objects.filter(pk=actor.token.pk).exists():
                given.get_or_create(token=actor.token)
            oldest = list(given.order_by("-pk").values_list("pk", flat=True)[MAX_SIGNERS:])
            given.filter(pk__in=oldest).delete()
    return _session_secret(_SANDBOX, actor.token.id.hex, lifetime.pk.hex)


def traffic_token_for(actor: Actor, session: Session) -> str:
    """Like a sandbox token, but it opens only the session's ports."""
    assert actor.token
    return _session_secret(_TRAFFIC, actor.token.id.hex, session.id.hex)


def _session_secret(purpose: str, token_id: str, session_id: str) -> str:
    return token_id + salted_hmac(purpose, f"{token_id} {session_id}", algorithm="sha256").hexdigest()


def _authenticate_session_secret(purpose: str, name: str, secret: str, session_id: str) -> Actor:
    if not constant_time_compare(secret, _session_secret(purpose, secret[:32], session_id)):
        raise Unauthenticated(
            "invalid_token", f"This is not the {name} of this sandbox. Connect to it again."
        )
    return _holder_of(_BY_ID.find(uuid.UUID(secret[:32])))


def authenticate_sandbox_token(secret: str, session_id: str) -> Actor:
    return _authenticate_session_secret(_SANDBOX, "access token", secret, session_id)


def authenticate_traffic_token(secret: str, session_id: str) -> Actor:
    return _authenticate_session_secret(_TRAFFIC, "traffic access token", secret, session_id)


def live_sandbox_tokens() -> Iterator[tuple[str, str]]:
    """Each secret with its session's id, newest first, of the sandboxes that run or would resume."""
    usable = Q(pauses_at=None) | Q(pauses_at__gt=timezone.now()) | Q(auto_resume=True)
    lifetimes = Lifetime.objects.filter(usable, session__state__in=Session.UNENDED)
    given = SandboxToken.objects.filter(lifetime__in=lifetimes)
    for token_id, session_id in given.order_by("-pk").values_list("token_id", "lifetime_id"):
        yield _session_secret(_SANDBOX, token_id.hex, session_id.hex), session_id.hex


def sign(actor: Actor, subject: str) -> str:
    """A secret for a URL, which acts as the actor's token for one subject alone, and for a short time."""
    assert actor.token
    return signing.dumps(actor.token.id.hex, salt=f"signed URL {subject}")


def authenticate_signature(signature: str, subject: str) -> Actor:
    try:
        token_id = signing.loads(signature, salt=f"signed URL {subject}", max_age=SIGNATURE_LIFETIME)
    except signing.BadSignature:
        raise Unauthenticated("invalid_token", "This URL is wrong or has expired. Ask for another.") from None
    return _holder_of(_BY_ID.find(uuid.UUID(token_id)))


def _holder_of(token: Token | None) -> Actor:
    now = timezone.now()
    if token is None or (token.member is None and not token.user.is_superuser):
        raise Unauthenticated("invalid_token", "This token is unknown or was revoked. Issue a new one.")
    if token.expires_at and token.expires_at <= now:
        raise Unauthenticated("token_expired", "This token has expired. Issue a new one.")
    if not token.user.is_active:
        raise Unauthenticated("user_inactive", "This token's user is deactivated. Ask the operator.")
    if token.member and not token.member.tenant.active:
        raise access.tenant_inactive(token.member.tenant)
    if token.last_used_at is None or now - token.last_used_at >= LAST_USED_PRECISION:
        Token.objects.filter(pk=token.pk, last_used_at=token.last_used_at).update(last_used_at=now)
    return Actor(token.user, token)


def holders_for(actor: Actor, tenant: Tenant) -> QuerySet[Member]:
    """The members whose tokens the actor may issue, see and revoke."""
    members = tenant.members.select_related("user", "tenant")
    if actor.is_operator:
        return members
    if not access.memberships_of(actor).filter(tenant=tenant).exists():
        return members.none()
    if access.manages(actor, tenant):
        return members.filter(Q(user=actor.user) | Q(user__username__contains="/"))
    return members.filter(user=actor.user)


def tokens_for(actor: Actor, tenant: Tenant | None) -> QuerySet[Token]:
    """The tokens that the actor may see in a tenant or, with none, the operator's."""
    tokens = Token.objects.select_related("user", "member__tenant")
    if tenant:
        return tokens.filter(member__in=holders_for(actor, tenant))
    access.require_operator(actor)
    return tokens.filter(member=None)


def token_for(actor: Actor, tenant: Tenant | None, token_id: str) -> Token:
    if token := tokens_for(actor, tenant).filter(id=access.parse_id(token_id, "token")).first():
        return token
    raise access.not_found("token")


def _expiry(requested: datetime | None, actor: Actor) -> datetime | None:
    requested = requested and validation.utc("expires_at", requested)
    if requested and not timedelta(0) < requested - timezone.now() <= MAX_LIFETIME:
        raise Invalid("expires_at", "It must be in the future, and within a thousand years.")
    # An expiring token could otherwise replace itself with one that never does.
    latest = actor.token.expires_at if actor.token else None
    if requested and latest and requested > latest:
        raise Invalid("expires_at", f"It cannot outlive the token that asks for it: {latest.isoformat()}.")
    return requested or latest


def _create(
    secret: str, user: User, member: Member | None, name: str, expires_at: datetime | None, actor: Actor
) -> Token:
    if len(name) > MAX_NAME_LENGTH:
        raise Invalid("name", f"It may be at most {MAX_NAME_LENGTH} characters long.")
    locks.hold(locks.person(user.pk))
    if user.tokens.filter(member=member).count() >= MAX_TOKENS:
        raise TooMany(
            "too_many_tokens", f"{user.name} has reached the limit of {MAX_TOKENS} tokens. Revoke one first."
        )
    token = user.tokens.create(
        member=member, name=name, sha256=bearer.digest(secret), expires_at=_expiry(expires_at, actor)
    )
    _record("token_issued", token, actor)
    return token


def _record(kind: str, token: Token, actor: Actor) -> Event:
    tenant = token.member.tenant if token.member else None
    return audit.record(
        kind,
        tenant,
        actor=actor,
        token=str(token.id),
        username=token.user.name,
        name=token.name,
    )


@transaction.atomic
def issue_token(
    member: Member,
    *,
    actor: Actor,
    name: str = "",
    expires_at: datetime | None = None,
    once: Once | None = None,
) -> tuple[Token, str | None]:
    """Return the token and its secret, which a repeated request does not get."""
    (once := once or without_key(actor)).hold(locks.person(member.user_id))
    if not holders_for(actor, member.tenant).filter(pk=member.pk).exists():
        raise Forbidden(
            "not_your_token", "You may issue tokens for yourself and, as a manager, for service members."
        )
    secret = bearer.new_secret(PREFIX)
    token, is_new = once.make(Token, lambda: _create(secret, member.user, member, name, expires_at, actor))
    return token, secret if is_new else None


@transaction.atomic
def issue_operator_token(name: str = "stockade token", expires_at: datetime | None = None) -> str:
    """For the command line, where being able to open the database is the authority."""
    secret = bearer.new_secret(PREFIX)
    _create(secret, bootstrap.ensure_first_run(), None, name, expires_at, SYSTEM)
    return secret


@transaction.atomic
def revoke_token(token: Token, *, actor: Actor) -> None:
    locks.hold(locks.person(token.user_id))
    token = token_for(actor, token.member.tenant if token.member else None, str(token.id))
    event = _record("token_revoked", token, actor)
    hooks.announce_authority(event)
    token.delete()
