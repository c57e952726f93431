"""Moving sessions to the current build of their runtime. That costs their memory, so it is on request."""

from collections.abc import Sequence
from uuid import UUID

from django.db import transaction
from django.db.models import Q, QuerySet

from sessions.catalog import available
from sessions.core import access, audit, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Refusal
from sessions.lifecycle import operations
from sessions.lifecycle.orders import order_of
from sessions.models import Session

State = Session.State

REASON = "build_changed"
MAX_AT_ONCE = 500
_TRANSIENT_CODES = ("session_busy", "node_unavailable", "node_lost", "node_slow")
_HAS_MEMORY = Q(state__in=(State.RUNNING, *Session.IN_TRANSIT)) | Q(kept=Session.Kept.SNAPSHOT)


def outdated(actor: Actor) -> QuerySet[Session]:
    """Those with memory on a build that is current on no node. One with only files changes as it wakes."""
    access.require_operator(actor)
    current = [build for build in available.current().builds if build.current]
    found = access.sessions_for(actor).filter(
        _HAS_MEMORY, runtime__driver__in={each.driver for each in current}
    )
    return found.exclude(runtime_build__in=["", *(each.digest for each in current)]).exclude(
        state=State.STOPPING
    )


def move(ids: Sequence[UUID], *, actor: Actor) -> list[Session]:
    """Only these, so that it costs no session that the operator has not been shown."""
    chosen = list(outdated(actor).filter(to_move=False, pk__in=ids))
    with transaction.atomic():
        locks.hold(*(locks.session(session.pk) for session in chosen))
        for session in chosen:
            Session.objects.filter(pk=session.pk).update(to_move=True)
            audit.record("build_move_requested", session, actor=actor, build=session.runtime_build)
    return chosen


def pending(node: str, most: int) -> QuerySet[Session]:
    return Session.objects.filter(node=node, to_move=True).order_by("changed_at")[:most]


def advance(session: Session) -> None:
    """One step, with no wait. A session that must wake first takes several."""
    if session.state in Session.IN_TRANSIT:
        return
    if session.state == State.ENDED or session.kept == Session.Kept.FILES:
        _finish(session)
    elif session.state == State.QUARANTINED:
        _finish(session, failure="It is quarantined.")
    elif session.snapshot_error and not order_of(session).arguments.memory:
        _finish(session, failure=session.snapshot_error)
    elif not _is_outdated(session):
        _finish(session)
    else:
        try:
            detail = "The operator moved it to a later build of its runtime."
            operations.suspend_session(
                session, actor=SYSTEM, reason=REASON, detail=detail, memory=False, wait_seconds=0
            )
        except Refusal as refusal:
            if refusal.code not in _TRANSIENT_CODES:
                _finish(session, failure=refusal.detail)


def _is_outdated(session: Session) -> bool:
    return not any(
        each.current and each.digest == session.runtime_build for each in available.current().builds
    )


@transaction.atomic
def _finish(session: Session, failure: str = "") -> None:
    if Session.objects.filter(pk=session.pk, to_move=True).update(to_move=False) and failure:
        audit.record("build_move_failed", session, actor=SYSTEM, error=failure)
