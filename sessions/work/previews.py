"""Previews: making, finding and revoking them. sessions.work.preview_visits lets their visitors in."""

import uuid
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.db import transaction
from django.db.models import Exists, F, OuterRef, Q, QuerySet
from django.utils import timezone

from sessions.core import access, audit, bearer, hooks, locks, validation
from sessions.core.access import Can
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Forbidden, Invalid, NotFound, TooMany
from sessions.core.idempotency import Once, without_key
from sessions.lifecycle import operations
from sessions.models import Event, Member, Preview, Session, Tenant, Token

Access = Preview.Access

MAX_PREVIEWS = 100
LINK_LIFETIME, MAX_LINK_LIFETIME = timedelta(days=1), timedelta(days=30)
# Until then, its visitors are told that it has expired.
KEPT_AFTER_EXPIRY = timedelta(days=7)
LINK_PARAMETER, LINK_PREFIX = "stockade_link", "stk_link_"


def domain() -> str | None:
    """What follows the first label of each preview's host, with any port. None if there are no previews."""
    return urlsplit(settings.PREVIEW_URL).netloc if settings.PREVIEW_URL else None


def origin_of(preview_id: uuid.UUID, port: int | None) -> str:
    if not settings.PREVIEW_URL:
        raise Conflict(
            "no_preview_domain",
            "This installation has no domain for previews. Ask the operator to set STOCKADE_PREVIEW_DOMAIN, "
            "or use `stockade forward`.",
        )
    return settings.PREVIEW_URL.replace("://", f"://{port}-{preview_id.hex}.")


def url_of(preview: Preview, secret: str | None = None) -> str | None:
    """A link has no URL without its secret, which is not stored."""
    if not settings.PREVIEW_URL or (preview.access == Access.LINK and not secret):
        return None
    return f"{origin_of(preview.id, preview.port)}/" + (f"?{LINK_PARAMETER}={secret}" if secret else "")


def previews_of(session: Session) -> QuerySet[Preview]:
    """Those that can be opened, of a session that `access.session_for` returned with `Can.CONTROL`."""
    previews = session.previews.select_related("maker").exclude(expires_at__lte=timezone.now())
    return previews.none() if session.is_deleted else previews


def preview_for(actor: Actor, session_id: str | uuid.UUID, preview_id: str | uuid.UUID) -> Preview:
    session = access.session_for(actor, session_id, need=Can.CONTROL)
    if preview := session.previews.filter(id=access.parse_id(preview_id, "preview")).first():
        return preview
    raise access.not_found("preview")


def _expiry(kind: str, requested: datetime | None, actor: Actor) -> datetime | None:
    requested = requested and validation.future("expires_at", requested)
    if kind == Access.MEMBERS:
        return requested
    if requested and requested > timezone.now() + MAX_LINK_LIFETIME:
        raise Invalid("expires_at", f"A link may last at most {MAX_LINK_LIFETIME.days} days.")
    wanted = requested or timezone.now() + LINK_LIFETIME
    return min(wanted, actor.token.expires_at) if actor.token and actor.token.expires_at else wanted


def _record(kind: str, preview: Preview, actor: Actor, **detail: Any) -> Event:
    return audit.record(
        kind,
        preview.session,
        actor=actor,
        preview=str(preview.id),
        port=preview.port,
        access=preview.access,
        **detail,
    )


def _locks_of(session: Session) -> tuple[locks.Lock, ...]:
    return locks.tenant(session.tenant_id, shared=True), locks.session(session.pk)


def _require_allowed(session: Session, actor: Actor) -> Session:
    session = access.session_for(actor, session.id, need=Can.CONTROL)
    access.require_raw_exports(session)
    operations.require_not_ended(session)
    return session


@transaction.atomic
def create_preview(
    session: Session,
    port: int | None,
    *,
    actor: Actor,
    kind: str = Access.MEMBERS,
    expires_at: datetime | None = None,
    once: Once | None = None,
) -> tuple[Preview, str | None]:
    """Return the preview and its URL. A repeated request for a link gets no URL. It wakes nothing.

    A link with no port has no secret either: it opens every port, at the hosts named for the session.
    """
    (once := once or without_key(actor)).hold(*_locks_of(session))
    session = _require_allowed(session, actor)
    if port is not None and not 0 < port < 65536:
        raise Invalid("port", "It must be from 1 to 65535.")
    if kind not in Access.values:
        raise Invalid("access", "Choose members or link.")
    origin_of(session.id, port)
    secret = bearer.new_secret(LINK_PREFIX) if kind == Access.LINK and port else None

    def create() -> Preview:
        if previews_of(session).count() >= MAX_PREVIEWS:
            raise TooMany(
                "too_many_previews", f"A session may have {MAX_PREVIEWS} previews. Revoke one first."
            )
        preview = session.previews.create(
            port=port,
            access=kind,
            sha256=bearer.digest(secret) if secret else "",
            maker=actor.user,
            token_id=actor.token.id if actor.token else None,
            expires_at=_expiry(kind, expires_at, actor),
        )
        until = preview.expires_at.isoformat() if preview.expires_at else None
        _record("preview_created", preview, actor, expires_at=until)
        return preview

    preview, is_new = once.make(Preview, create)
    return preview, url_of(preview, secret if is_new else None)


def preview_of_port(session: Session, port: int, *, actor: Actor) -> Preview:
    """The lasting `members` preview of a port, made if there is none, so that its origin stays the same."""
    session = _require_allowed(session, actor)
    origin_of(session.id, port)
    lasting = session.previews.filter(port=port, access=Access.MEMBERS, expires_at=None)
    if preview := lasting.order_by("created_at").first():
        return preview
    with transaction.atomic():
        locks.hold(*_locks_of(session))
        return lasting.first() or create_preview(session, port, actor=actor)[0]


@transaction.atomic
def revoke_preview(preview: Preview, *, actor: Actor) -> None:
    """Its open sockets and streams close."""
    locks.hold(locks.session(preview.session_id))
    preview = preview_for(actor, preview.session_id, preview.id)
    hooks.announce_authority(_record("preview_revoked", preview, actor, reason="requested"))
    preview.delete()


def maker_has_access(link: Preview) -> bool:
    """Whether the person who made it, with the token that they used, could still make it."""
    token = Token.objects.select_related("member").filter(pk=link.token_id).first() if link.token_id else None
    if link.maker is None or not link.maker.is_active or (link.token_id and token is None):
        return False
    try:
        access.session_for(Actor(link.maker, token), link.session_id, need=Can.CONTROL)
    except (Forbidden, NotFound):
        return False
    return True


def revoke_disallowed(**signal_arguments: Any) -> None:
    """Each request checks this too. Without it, a link would work again when its maker's access came back."""
    previews = Preview.objects.select_related("session", "maker")
    # This spares a check of each link that a session's owner made.
    unchanged = (
        Q(maker=F("session__owner"), maker__is_active=True, session__tenant__active=True)
        & Exists(Member.objects.filter(user=OuterRef("maker"), tenant=OuterRef("session__tenant")))
        & (Q(token_id=None) | Exists(Token.objects.filter(pk=OuterRef("token_id"))))
    )
    links = previews.filter(access=Access.LINK, expires_at__gt=timezone.now())
    doubtful = links.exclude(pk__in=links.filter(unchanged).values("pk"))
    reasons = {link: "maker_lost_access" for link in doubtful if not maker_has_access(link)}
    reasons |= dict.fromkeys(
        previews.exclude(session__tenant__exports=Tenant.Exports.OPEN), "review_required"
    )
    for preview, reason in reasons.items():
        with transaction.atomic():
            locks.hold(locks.session(preview.session_id))
            if Preview.objects.filter(pk=preview.pk).delete()[0]:
                _record("preview_revoked", preview, SYSTEM, reason=reason)


def forget_old_previews() -> None:
    revoke_disallowed()
    expired = Q(expires_at__lt=timezone.now() - KEPT_AFTER_EXPIRY)
    Preview.objects.filter(expired | Q(session__state=Session.State.ENDED)).delete()
