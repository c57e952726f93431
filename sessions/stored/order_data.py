"""Giving a node the data that an order needs, before it is given the order."""

import copy
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from runtimes.protocol.lifecycle import GetStatuses
from sessions.capacity import host_capacity
from sessions.core import background
from sessions.core.errors import Conflict, Refusal, Unavailable
from sessions.models import Checkpoint, Session
from sessions.stored import checkpoint_copies, fetching, images, moving, spending
from sessions.stored.states import TRANSFER_SECONDS

State = Session.State

POLL_SECONDS = 1.0
EXTEND_SECONDS = 60


def is_lacking(session: Session) -> bool:
    if session.order["kind"] == "destroy":
        return False
    return session.in_bucket or not session.on_node or _lacks_seed(session)


def _lacks_seed(session: Session) -> bool:
    if not (session.seed_id and settings.HAS_BUCKET and session.order["kind"] == "launch"):
        return False
    return not Checkpoint.objects.filter(pk=session.seed_id, node=session.node_id, on_node=True).exists()


def supply(
    session: Session,
    timeout: float,
    *,
    then: Callable[[Session], object],
    on_failure: Callable[[Session, Refusal], object],
    deadline: timedelta,
) -> bool:
    """A thread sees it through, and keeps its deadline from passing. False if that ended with no progress."""
    before, own = (session.state, session.operation), copy.copy(session)

    def extend_deadline() -> None:
        now = timezone.now()
        moving.unchanged(own).filter(deadline__lt=now + deadline / 2).update(deadline=now + deadline)

    def work() -> None:
        try:
            with background.repeating(extend_deadline, EXTEND_SECONDS):
                _transfer(own)
        except Refusal as refusal:
            if own.state == before[0]:
                on_failure(own, refusal)
        else:
            if own.state == before[0] and (not own.in_bucket or spending.spend(own)):
                then(own)

    extend_deadline()
    thread = background.start(("order", session.pk, *before), work)
    thread.join(min(timeout, POLL_SECONDS))
    session.refresh_from_db()
    return thread.is_alive() or (session.state, session.operation) != before


def _transfer(session: Session) -> None:
    if not (session.on_node or session.in_bucket):
        raise Conflict("not_on_node", "Its latest state is neither on its node nor in the bucket.")
    if session.order["kind"] != "launch":
        # Any node can carry this out, so one that does not answer is replaced.
        fetching.read(session, lambda node: node.call(GetStatuses([])), whole=True, timeout=TRANSFER_SECONDS)
        return
    # So that the image arrives meanwhile.
    with suppress(Unavailable):
        images.delivered(session, 0)
    if session.seed and _lacks_seed(session):
        checkpoint_copies.bring(session.seed, session.node_id, TRANSFER_SECONDS)
    if not session.on_node:
        _fetch(session)
    while not images.delivered(session, POLL_SECONDS):
        if not moving.unchanged(session).exists():
            raise Conflict("stale_order", "The session has had another order.")


def _fetch(session: Session) -> None:
    fetching.keep_cached(session)
    try:
        fetching.fetch(session, whole=True, timeout=TRANSFER_SECONDS)
    except Conflict as refusal:
        # The row has moved on, or is from an older copy of the database and must not replace newer files.
        if refusal.code != "stale_order":
            raise


def state_after(session: Session, refusal: Refusal) -> tuple[str | None, dict[str, Any]]:
    """Where a session goes, if anywhere, whose node cannot be given that data. Its row is locked."""
    why: dict[str, Any] = {"reason": "start_failed", "reason_detail": refusal.detail}
    if refusal.code in (*fetching.NO_NODE, "node_slow"):
        if not (session.in_bucket and session.state == State.RESUMING):
            return None, {}
        transaction.on_commit(partial(host_capacity.note_silence, session.node_id))
        return State.QUEUED, why | {"reason": "no_node"}
    if not session.in_bucket and refusal.code != "not_on_node":
        # By an order, since another process may have sent the launch after all.
        return State.SUSPENDING, why
    is_spent = session.in_bucket and session.stored and not session.stored.is_restorable
    kept = Session.Kept.FILES if is_spent or not session.kept else session.kept
    return State.SUSPENDED, why | {"kept": kept, "event_detail": {"kept": kept, "detail": refusal.detail}}
