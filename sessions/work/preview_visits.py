"""Who may open a preview, and connecting them to its app."""

import time
import uuid
from datetime import timedelta
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlencode

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from runtimes.protocol.client import Call
from runtimes.protocol.ports import OpenPort
from sessions.core import access, audit, bearer, locks, rates
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.core.errors import Gone, NotFound, Refusal, TooMany, Unauthenticated, Unavailable
from sessions.lifecycle import lifetimes, operations
from sessions.models import Lifetime, Preview, PreviewLogin, Session
from sessions.nodes.node import NotRunning, node_of
from sessions.work import previews

TICKET_PATH = "/.stockade/enter"
TICKET_LIFETIME = timedelta(minutes=1)
# For one person at one preview. The oldest gives way, and its browser fetches a new ticket.
MAX_LOGINS = 20
# Each is an audit event.
NEW_VISITORS_PER_MINUTE, MAX_REMEMBERED_VISITS = 120, 2000
# For this many times the session's idle time after a preview is opened, its traffic counts as activity.
# Someone at work in an app cannot be told from a tab that polls.
ACTIVE_IDLE_PERIODS = 12


class Address(NamedTuple):
    """The first label of a preview's host. The id is the preview's or, for E2B's clients, a session's."""

    id: uuid.UUID
    port: int

    @property
    def origin(self) -> str:
        return previews.origin_of(self.id, self.port)

    @property
    def console_path(self) -> str:
        """Where the console gives out its tickets."""
        return f"/previews/{self.id}/{self.port}"


def no_such_preview() -> NotFound:
    return NotFound("not_found", "There is no preview at this address. It may have been revoked.")


def _previews() -> QuerySet[Preview]:
    return Preview.objects.select_related("session__tenant", "session__owner", "maker")


def _at(address: Address) -> QuerySet[Preview]:
    return _previews().filter(id=address.id, port=address.port)


def _usable(preview: Preview | None) -> Preview:
    if preview is None:
        raise no_such_preview()
    if preview.has_expired:
        raise Gone("preview_expired", "This preview has expired. Ask whoever shared it for a new one.")
    if preview.session.is_deleted:
        raise Gone("session_ended", "The session behind this preview has been deleted.")
    if preview.access == Preview.Access.LINK and not previews.maker_has_access(preview):
        raise no_such_preview()
    access.require_raw_exports(preview.session)
    return preview


def refusal_of_stranger(address: Address) -> Refusal:
    """For a request with no working credential. After `signed_out`, a ticket from the console may help."""
    is_sandbox = Lifetime.objects.filter(pk=address.id).exists()
    if not is_sandbox and _usable(_at(address).first()).access == Preview.Access.LINK:
        return Unauthenticated("link_required", "Open the whole link that you were given.")
    return Unauthenticated(
        "signed_out",
        "Open this address in a browser, or send the header `Stockade-Authorization: Bearer ...`.",
    )


def preview_at(address: Address, *, actor: Actor) -> Preview:
    """For someone who may control its session. A port of an E2B sandbox gets its preview on first use."""
    visible = access.sessions_for(actor)
    if preview := _at(address).filter(session__in=visible).first():
        access.session_for(actor, preview.session_id, need=Can.CONTROL)
        return _usable(preview)
    if sandbox := visible.filter(id=address.id, lifetime__isnull=False).first():
        return previews.preview_of_port(sandbox, address.port, actor=actor)
    raise no_such_preview()


def public_link_at(address: Address) -> Preview | None:
    """Of an E2B sandbox that was created to take public traffic."""
    links = _previews().filter(session_id=address.id, port=None, expires_at__gt=timezone.now())
    return _usable(link) if (link := links.first()) else None


def link_at(address: Address, secret: str) -> Preview:
    if link := _at(address).filter(sha256=bearer.digest(secret)).first():
        return _usable(link)
    raise refusal_of_stranger(address)


def recheck(preview: Preview, actor: Actor) -> None:
    """For a request that is still open. A link's visitor is SYSTEM."""
    _usable(_previews().filter(pk=preview.pk).first())
    access.session_for(actor, preview.session_id, need=Can.CONTROL)


@transaction.atomic
def issue_ticket(address: Address, login_key: str, path: str, *, actor: Actor) -> str:
    """Return a URL on the preview's host that works once, and leads on to `path`."""
    preview, ticket = preview_at(address, actor=actor), bearer.new_secret("stk_ticket_")
    locks.hold(locks.session(preview.session_id))
    if not _previews().filter(pk=preview.pk).exists():
        raise no_such_preview()
    assert actor.user
    url = f"{address.origin}{TICKET_PATH}?{urlencode({'ticket': ticket, 'next': path})}"
    logins = preview.logins.filter(user=actor.user)
    logins.filter(id__in=list(logins.order_by("-id").values_list("id", flat=True)[MAX_LOGINS - 1 :])).delete()
    preview.logins.create(
        user=actor.user,
        login_key=login_key,
        sha256=bearer.digest(ticket),
        ticket_expires_at=timezone.now() + TICKET_LIFETIME,
    )
    return url


def _logins_at(address: Address, secret: str) -> QuerySet[PreviewLogin]:
    logins = PreviewLogin.objects.filter(sha256=bearer.digest(secret), preview__port=address.port)
    return logins.filter(preview_id=address.id) | logins.filter(preview__session_id=address.id)


def redeem_ticket(address: Address, ticket: str) -> str:
    """Return the secret for the browser's cookie."""
    usable = _logins_at(address, ticket).filter(ticket_expires_at__gt=timezone.now())
    secret = bearer.new_secret("stk_cookie_")
    # It reads first, so that a stranger's guesses never take the database's write lock.
    if not (usable.exists() and usable.update(sha256=bearer.digest(secret), ticket_expires_at=None)):
        raise Unauthenticated("ticket_gone", "This ticket has been used or has expired.")
    return secret


def login_key_for(address: Address, secret: str) -> str:
    """The console login that a cookie stands for."""
    if login := _logins_at(address, secret).filter(ticket_expires_at=None).first():
        return login.login_key
    raise refusal_of_stranger(address)


def record_visit(preview: Preview, port: int, *, actor: Actor, client: str) -> None:
    """Once an hour for each visitor and address, in each process."""
    _record_visit(preview, port, actor, client, time.time() // 3600)


@lru_cache(MAX_REMEMBERED_VISITS)
def _record_visit(preview: Preview, port: int, actor: Actor, client: str, hour: float) -> None:
    if rates.spend(f"visits to {preview.pk}", NEW_VISITORS_PER_MINUTE):
        raise TooMany("rate_limited", f"A preview takes {NEW_VISITORS_PER_MINUTE} new visitors a minute.")
    audit.record(
        "preview_opened",
        preview.session,
        actor=actor,
        preview=str(preview.pk),
        port=port,
        access=preview.access,
        address=client,
    )


def _open_port(preview: Preview, port: int, *, background: bool) -> Call[bytes, bytes | None]:
    session, seconds = preview.session, 0.0
    if preview.opened_at:
        since = (timezone.now() - preview.opened_at).total_seconds()
        seconds = max(0.0, ACTIVE_IDLE_PERIODS * session.idle_seconds - since)
    return node_of(session).open(OpenPort(session.id, port, background, seconds))[1]


def open_preview(
    preview: Preview, port: int, *, actor: Actor, queue_seconds: float
) -> Call[bytes, bytes | None]:
    """A connection for someone who is opening it on purpose. It wakes the session."""
    session, now = preview.session, timezone.now()
    # A program opens it with every request, which must not each be a write.
    if preview.opened_at is None or (now - preview.opened_at).total_seconds() > session.idle_seconds / 10:
        Preview.objects.filter(pk=preview.pk).update(opened_at=now)
    if not session.is_executing and (lifetime := Lifetime.objects.filter(session=session).first()):
        lifetime.session = session
        lifetimes.use(lifetime, actor=actor)

    def connect() -> Call[bytes, bytes | None]:
        preview.opened_at = timezone.now()
        return _open_port(preview, port, background=False)

    return operations.while_awake(session, connect, actor=actor, queue_seconds=queue_seconds)


def connect_if_awake(preview: Preview, port: int) -> Call[bytes, bytes | None]:
    """A connection for what a page asks for by itself, which may be a tab that was forgotten."""
    asleep = Unavailable("session_asleep", "The session is asleep. Opening this page again wakes it.")
    if preview.session.state == Session.State.QUEUED:
        raise Unavailable("session_queued", "The session is queued.")
    if not preview.session.is_executing:
        raise asleep
    try:
        return _open_port(preview, port, background=True)
    except NotRunning:
        raise asleep from None
