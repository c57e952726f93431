"""Sessions that run for a set time. A pause, unlike sleep from idleness, lasts until it is lifted."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

from django.db import transaction
from django.db.models import F, QuerySet
from django.utils import timezone

from runtimes.protocol.node import GetSamples
from sessions.core import access, audit, hooks, locks, validation
from sessions.core.access import Can
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Invalid, NotFound, Refusal, TooMany, Unavailable
from sessions.core.idempotency import Once
from sessions.egress import renewal
from sessions.lifecycle import forks, managing, operations
from sessions.lifecycle.transitions import settle
from sessions.models import Lifetime, Session, Tenant
from sessions.nodes.node import node_of

State = Session.State

# A client gives up on a request after a minute.
WAIT_SECONDS = 50
LEAST_AFTER_AUTO_RESUME = 300
MAX_RETENTION_SECONDS = 100 * 365 * 24 * 3600
MAX_METADATA_BYTES = 64 * 1024


def lifetimes_for(actor: Actor) -> QuerySet[Lifetime]:
    alive = access.sessions_for(actor).exclude(state__in=(State.STOPPING, State.ENDED))
    return Lifetime.objects.filter(session__in=alive).select_related("session")


def lifetime_for(actor: Actor, session_id: str, *, need: Can) -> Lifetime:
    session = access.session_for(actor, session_id, need=need)
    found = Lifetime.objects.filter(session=session).first()
    expired = session.expires_at and session.expires_at <= timezone.now()
    if found is None or expired or session.state in (State.STOPPING, State.ENDED):
        raise access.not_found("session")
    found.session = session
    return found


def _checked_retention(seconds: int | None) -> int | None:
    if seconds is not None and not 1 <= seconds <= MAX_RETENTION_SECONDS:
        raise Invalid("pausedRetentionSeconds", f"It must be from 1 to {MAX_RETENTION_SECONDS}.")
    return seconds


def create(
    tenant: Tenant,
    requested: Lifetime,
    *,
    actor: Actor,
    once: Once,
    on_created: Callable[[Session], None],
    **fields: Any,
) -> Lifetime:
    """`fields` are a session's. One that does not run in time is deleted, since nobody learns its id."""
    validation.seconds("timeout", requested.seconds, least=0)
    _checked_retention(requested.retention_seconds)
    if len(str(requested.metadata)) > MAX_METADATA_BYTES:
        raise Invalid("metadata", f"It may have at most {MAX_METADATA_BYTES} bytes in all.")
    make_session = managing.prepare_session(tenant, actor=actor, **fields)

    def make() -> Session:
        _begin(requested, make_session(), actor)
        on_created(requested.session)
        return requested.session

    session, new = once.make(Session, make)
    renewal.renew_before_waking(session)
    settle(session, WAIT_SECONDS, queue_seconds=WAIT_SECONDS)
    if session.state != State.RUNNING and (new or not session.awake_since):
        refusal = _not_running(session)
        operations.end_session(session, actor=actor, reason="start_failed", wait_seconds=0)
        once.forget()
        raise refusal
    lifetime = lifetime_for(actor, str(session.id), need=Can.OWN)
    return set_timeout(lifetime, requested.seconds, actor=actor) if new else lifetime


def _begin(lifetime: Lifetime, session: Session, actor: Actor) -> None:
    lifetime.session = session
    if session.keeps == Session.Kept.FILES:
        # Falling asleep would end its processes before its time is up.
        managing.change_session(session, actor=actor, idle_seconds=validation.MAX_SECONDS)
    _schedule(lifetime, timezone.now() + timedelta(seconds=lifetime.seconds + WAIT_SECONDS))


def fork(
    source: Lifetime, *, actor: Actor, count: int, seconds: int | None, once: Once
) -> list[Lifetime | Refusal]:
    """Copies that end or pause as it does. Some may be queued; one that failed to start is deleted."""
    seconds = validation.seconds("timeout", source.seconds if seconds is None else seconds, least=0)
    kept = {name: getattr(source, name) for name in ("then", "auto_resume", "retention_seconds", "metadata")}
    deadline = time.monotonic() + WAIT_SECONDS

    def on_created(copy: Session) -> None:
        Session.objects.filter(pk=copy.pk).update(template=source.session.template)
        _begin(Lifetime(seconds=seconds, **kept), copy, actor)

    copies = forks.fork_session(
        source.session,
        actor=actor,
        count=count,
        labels=source.session.labels,
        on_created=on_created,
        once=once,
        wait_seconds=0,
    )
    results: list[Lifetime | Refusal] = []
    for copy in copies:
        settle(copy, max(0.0, deadline - time.monotonic()))
        if copy.state in (State.STOPPING, State.ENDED) or copy.reason == "start_failed":
            results.append(_not_running(copy))
            operations.end_session(copy, actor=actor, reason="start_failed", wait_seconds=0)
            continue
        lifetime = Lifetime.objects.select_related("session").get(session=copy)
        results.append(
            set_timeout(lifetime, seconds, actor=actor) if copy.state == State.RUNNING else lifetime
        )
    return results


def _not_running(session: Session) -> Refusal:
    if session.state == State.QUEUED:
        return TooMany(
            "session_queued", f"The session was still queued after {WAIT_SECONDS} s. {session.reason_detail}"
        )
    return Unavailable("session_not_ready", f"The session is {session.state}. {session.reason_detail}")


def deadline_of(lifetime: Lifetime) -> datetime | None:
    return lifetime.pauses_at or lifetime.session.expires_at


def _schedule(lifetime: Lifetime, deadline: datetime, *, pausing: bool = False) -> None:
    locks.hold(locks.session(lifetime.session_id))
    expires_at: datetime | None = deadline
    lifetime.pauses_at = deadline if pausing or lifetime.then != Lifetime.Then.END else None
    if lifetime.pauses_at:
        kept = lifetime.retention_seconds
        expires_at = max(deadline, timezone.now()) + timedelta(seconds=kept) if kept else None
    lifetime.save()
    lifetime.session.expires_at = expires_at
    Session.objects.filter(pk=lifetime.pk).update(expires_at=expires_at)


@transaction.atomic
def set_timeout(lifetime: Lifetime, seconds: int, *, actor: Actor) -> Lifetime:
    _schedule(lifetime, timezone.now() + timedelta(seconds=validation.seconds("timeout", seconds, least=0)))
    audit.record("timeout_set", lifetime.session, actor=actor, seconds=seconds, then=lifetime.then)
    return lifetime


@transaction.atomic
def set_retention(lifetime: Lifetime, seconds: int | None, *, actor: Actor) -> None:
    locks.hold(locks.session(lifetime.session_id))
    lifetime.retention_seconds = _checked_retention(seconds)
    lifetime.save(update_fields=["retention_seconds"])
    if lifetime.pauses_at:
        _schedule(lifetime, lifetime.pauses_at, pausing=True)
    audit.record("retention_set", lifetime.session, actor=actor, seconds=seconds)


def pause(lifetime: Lifetime, *, actor: Actor, memory: bool = True) -> None:
    session = lifetime.session
    operations.suspend_session(session, actor=actor, memory=memory, wait_seconds=300)
    with transaction.atomic():
        _schedule(lifetime, timezone.now(), pausing=True)
        # So that its streams are ended.
        event = audit.record("session_paused", session, actor=actor)
        hooks.announce_authority(event)


def connect(lifetime: Lifetime, *, actor: Actor, seconds: int | None = None, memory: bool = True) -> None:
    """Lift a pause. The deadline of one that runs can only be put off."""
    session, deadline = lifetime.session, deadline_of(lifetime)
    wanted = validation.seconds("timeout", lifetime.seconds if seconds is None else seconds, least=0)
    if paused := lifetime.paused:
        _apply_pause(lifetime, WAIT_SECONDS)
        if not memory:
            operations.suspend_session(session, actor=actor, memory=False)
    wake(session, actor=actor)
    if paused or (seconds and deadline and timezone.now() + timedelta(seconds=seconds) > deadline):
        set_timeout(lifetime, wanted, actor=actor)


def wake(session: Session, *, actor: Actor) -> None:
    if session.state != State.RUNNING:
        operations.resume_session(session, actor=actor, wait_seconds=WAIT_SECONDS)
    if session.state != State.RUNNING:
        raise _not_running(session)


def require_unpaused(lifetime: Lifetime) -> None:
    if lifetime.paused:
        raise NotFound("session_paused", "It is paused. Connect to it to resume it.")


def use(lifetime: Lifetime, *, actor: Actor) -> Session:
    """The session, for work in its sandbox."""
    if lifetime.paused and lifetime.auto_resume:
        connect(lifetime, actor=actor, seconds=max(lifetime.seconds, LEAST_AFTER_AUTO_RESUME))
    require_unpaused(lifetime)
    return lifetime.session


def _apply_pause(lifetime: Lifetime, wait_seconds: float) -> None:
    """One that has been woken since, as from the console, is left to the idle policy."""
    session = lifetime.session
    awake = session.awake_since if session.state == State.RUNNING else None
    # One that has yielded would otherwise come back by itself, after its time.
    since = session.yielded_at if session.returns else awake
    if since and lifetime.pauses_at and since <= lifetime.pauses_at:
        memory = lifetime.then != Lifetime.Then.KEEP_FILES
        # With force, or a workload could outstay its time by making its snapshots fail.
        operations.suspend_session(
            session, actor=SYSTEM, reason="time_up", force=True, memory=memory, wait_seconds=wait_seconds
        )


def pause_due(node: str) -> None:
    due = Lifetime.objects.filter(session__node=node, pauses_at__lte=timezone.now()).select_related("session")
    running = due.filter(session__state=State.RUNNING, session__awake_since__lte=F("pauses_at"))
    for lifetime in (*running, *due.filter(session__returns=True, session__state__in=Session.ASLEEP)):
        with suppress(Refusal):
            _apply_pause(lifetime, 0)


def samples(session: Session) -> list[tuple[float, float, int]]:
    """Since it last woke: times, each with the cores in use since the one before, and the memory."""
    taken = [] if session.in_bucket else node_of(session).call(GetSamples(session.id))
    return [
        (at, max(0.0, used - used_before) / max(at - before, 1e-3), memory)
        for (before, used_before, _), (at, used, memory) in pairwise(taken[:1] + taken)
    ]
