"""How a session changes state: an order is committed, given to the node, and its outcome recorded.

Any process can repeat the second and third steps, so it does not matter which one is killed.
"""

import logging
import threading
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone
from msgspec import to_builtins

from runtimes.protocol.lifecycle import Launch, Status
from runtimes.protocol.records import Cause, Meter, Outcome
from sessions.capacity import metering, storage
from sessions.content import inputs
from sessions.core import audit, background, hooks, locks, slots
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Refusal, Unavailable
from sessions.core.fields import assign
from sessions.egress import leases
from sessions.lifecycle import checkpoint_store, memory_loss, seeds, spares
from sessions.lifecycle.orders import Arguments, StoredOrder, order_of, request_for
from sessions.models import Command, Session, Terminal
from sessions.nodes import node
from sessions.nodes.node import node_of
from sessions.stored import fetching, images, order_data, spending, uploading

State = Session.State

# Longer than the node takes to give up on a step, so it passes only when the node is gone or stuck.
TRANSITION_DEADLINE = timedelta(minutes=15)
RETRY_SECONDS = 0.1
# Long enough to hear an outcome that the node already has.
POLL_TIMEOUT_SECONDS = 0.05
FOLLOW_SECONDS = 120

log = logging.getLogger(__name__)


def _unchanged(session: Session) -> QuerySet[Session]:
    here = {"state": session.state, "generation": session.generation, "operation": session.operation}
    return Session.objects.filter(pk=session.pk, node=session.node_id, **here)


def move(
    session: Session,
    to: str,
    event: str,
    *,
    actor: Actor,
    event_detail: dict[str, Any] | None = None,
    meter: Meter | None = None,
    **changes: Any,
) -> bool:
    """Leave the state, generation and operation that `session` holds. False if it has left them already."""
    now = timezone.now()
    deadline = now + TRANSITION_DEADLINE if to in Session.IN_TRANSIT else None
    changes = {
        "reason": "",
        "reason_detail": "",
        **changes,
        "state": to,
        "changed_at": now,
        "deadline": deadline,
    }
    with transaction.atomic():
        locks.hold(locks.session(session.pk))
        if changes.keys() & {"charged", "frozen_mb"} or State.QUEUED in (session.state, to):
            changes |= metering.close_interval(_unchanged(session), meter)
        if "generation" in changes:
            changes["metered_cpu_seconds"] = 0
        if not _unchanged(session).update(**changes):
            reload(session)
            return False
        # One that leaves the queue may have been holding up those behind it.
        if changes.get("charged") is False or (
            session.state == State.QUEUED != to and not changes.get("charged")
        ):
            hooks.announce_room()
        assign(session, changes)
        because: dict[str, Any] = {"reason": session.reason} if session.reason else {}
        audit.record(event, session, actor=actor, **because | (event_detail or {}))
    return True


def give_order(
    session: Session, to: str, event: str, *, actor: Actor, order: StoredOrder, **changes: Any
) -> bool:
    changes |= {"order": to_builtins(order), "operation": session.operation + 1}
    if not settings.HAS_BUCKET and not session.stored_id:
        return move(session, to, event, actor=actor, **changes)
    with transaction.atomic():
        locks.hold(locks.session(session.pk))
        spent = spending.changes_for_order(session, changes["order"], changes.get("node_id", session.node_id))
        return move(session, to, event, actor=actor, **changes | spent)


def order_end(session: Session, *, actor: Actor, reason: str) -> None:
    """From whatever state it is in by now."""
    while session.state not in (State.STOPPING, State.ENDED):
        give_order(
            session,
            State.STOPPING,
            "session_stopping",
            actor=actor,
            order=StoredOrder("destroy"),
            reason=reason,
        )


def reload(session: Session) -> None:
    session.refresh_from_db(from_queryset=Session.objects.select_related("tenant", "owner"))


def settle(session: Session, wait_seconds: float, *, queue_seconds: float = 0) -> None:
    """Wait for the transition under way, if any. Its order is given at least once, however short the wait.

    Up to `queue_seconds` of the wait may be spent in the queue.
    """
    began = time.monotonic()
    while session.state == State.QUEUED and time.monotonic() - began < min(queue_seconds, wait_seconds):
        if slots.client_gone():
            return
        slots.pause(RETRY_SECONDS)
        if not _unchanged(session).exists():
            reload(session)
    _drive_transition(session, began + wait_seconds)
    if session.awaits_machine and (waited := time.monotonic() - began) < min(queue_seconds, wait_seconds):
        settle(session, wait_seconds - waited, queue_seconds=queue_seconds - waited)
    if session.charged and session.state in (State.SUSPENDING, State.STOPPING):
        follow(session)


def follow(session: Session) -> threading.Thread:
    """See its transition through in the background, so that its outcome need not wait for the next beat."""

    def drive() -> None:
        try:
            if found := Session.objects.select_related("tenant", "owner").filter(pk=session.pk).first():
                _drive_transition(found, time.monotonic() + FOLLOW_SECONDS)
        except Exception as error:
            log.warning("Session %s is left to the reconciler: %s", session.pk, error)

    return background.start(("follow", session.pk, session.operation), drive)


def _drive_transition(session: Session, deadline: float) -> None:
    while session.state in Session.IN_TRANSIT and (session.is_deleted or not session.stranded):
        if not _deliver(session, deadline - time.monotonic()):
            slots.pause(max(0.0, min(RETRY_SECONDS, deadline - time.monotonic())))
            reload(session)
        if time.monotonic() >= deadline or slots.client_gone():
            return


def _deliver(session: Session, timeout: float) -> bool:
    """False if it is worth a pause before the next try."""
    if not order_data.is_lacking(session):
        return _give(session, timeout)
    give = partial(_give, timeout=FOLLOW_SECONDS)
    return order_data.supply(
        session, timeout, then=give, on_failure=_give_up_order, deadline=TRANSITION_DEADLINE
    )


@transaction.atomic
def _give_up_order(session: Session, refusal: Refusal) -> None:
    locks.hold(locks.session(session.pk))
    if not _unchanged(session).exists():
        return
    reload(session)
    to, changes = order_data.state_after(session, refusal)
    if to == State.SUSPENDING:
        order = StoredOrder("suspend", Arguments(force=True))
        give_order(session, to, "session_suspending", actor=SYSTEM, order=order, **changes)
    elif to:
        move(session, to, f"session_{to}", actor=SYSTEM, charged=False, **changes)


def _give(session: Session, timeout: float) -> bool:
    request = request_for(session)
    try:
        if isinstance(request, Launch):
            fail = partial(order_end, actor=SYSTEM, reason="input_failed")
            if session.generation == 1 and not inputs.delivered(session, on_failure=fail):
                return False
            if not images.delivered(session, min(timeout, order_data.POLL_SECONDS)):
                return False
            spares.evict_excess(session.node_id)
            leases.issue(session)
        outcome = node_of(session).call(request, timeout)
    except (Unavailable, Conflict) as refusal:
        _handle_refusal(session, refusal)
        return False
    _record(session, outcome)
    return True


def _handle_refusal(session: Session, refusal: Refusal) -> None:
    order = order_of(session)
    if refusal.code == "stale_order":
        _skip_past_node(session)
    elif refusal.code == "not_on_node" and order.spent:
        # A copy that has just been fetched would be refused again.
        if spending.unspend(session) and order.spent == "fetched":
            _give_up_order(session, refusal)
    elif refusal.code in ("not_on_node", "image_unavailable", "wrong_key"):
        _give_up_order(session, refusal)
    elif refusal.code in fetching.NO_NODE and order.kind == "destroy" and session.in_bucket:
        _record(session, Outcome(phase="ended", snapshot=False, stopped=Cause()))


def _skip_past_node(session: Session) -> None:
    """If the row has not moved on either, it is from an older copy of the database."""
    with suppress(Unavailable):
        status = node.status_of(session)
        generation = max(session.generation, status.generation + (order_of(session).kind == "launch"))
        _unchanged(session).update(generation=generation, operation=status.operation + 1)


def catch_up(session: Session, status: Status) -> None:
    """Bring a row up to date with the node. The row must have been read before the status."""
    if status.busy:
        return
    if session.state == State.RUNNING and status.operation > session.operation:
        numbers = {"generation": status.generation, "operation": status.operation}
        if _unchanged(session).update(**numbers):
            assign(session, numbers)
    undelivered = session.state == State.QUARANTINED and status.operation < session.operation
    if session.state in Session.IN_TRANSIT or undelivered:
        _deliver(session, POLL_TIMEOUT_SECONDS)
    elif session.awaits_machine:
        _follow_placement(session, status.outcome.unplaced)
    elif session.state in (State.RUNNING, State.QUARANTINED) and status.outcome.phase != session.state:
        _record(session, status.outcome)


def _follow_placement(session: Session, why_unplaced: str) -> None:
    """Once it has a machine it is launched again, which takes a new lease and so a new authorisation."""
    if not why_unplaced:
        to = State.RESUMING if session.generation > 1 else State.STARTING
        if give_order(session, to, f"session_{to}", actor=SYSTEM, order=order_of(session)):
            follow(session)
    elif why_unplaced != session.reason_detail:
        _unchanged(session).update(reason_detail=why_unplaced)
        session.reason_detail = why_unplaced


def _record(session: Session, outcome: Outcome) -> None:
    phase, stopped = outcome.phase, outcome.stopped
    if why := outcome.unplaced:
        move(session, State.QUEUED, "session_queued", actor=SYSTEM, reason="unschedulable", reason_detail=why)
    elif phase == "ended":
        record_end(session, outcome)
    elif phase == "running":
        _record_running_and_seed(session, outcome)
    elif phase == "quarantined":
        move(
            session,
            State.QUARANTINED,
            "session_quarantined",
            actor=SYSTEM,
            reason=stopped.reason,
            reason_detail=stopped.detail,
        )
    elif phase == "suspended" and order_of(session).kind == "destroy":
        order_end(session, actor=SYSTEM, reason="requested")
    elif phase == "suspended":
        _record_suspension(session, outcome)


@transaction.atomic
def _record_running_and_seed(session: Session, outcome: Outcome) -> None:
    """Together, since a session that runs must have no seed: its next launch would discard its work."""
    if _record_running(session, outcome) and session.seed_id:
        seeds.record_running(session, outcome)


def _record_running(session: Session, outcome: Outcome) -> bool:
    if error := outcome.snapshot_error:
        return move(
            session,
            State.RUNNING,
            "snapshot_failed",
            actor=SYSTEM,
            event_detail={"error": error},
            snapshot_error=error,
            snapshot_holders=outcome.holders,
        )
    if outcome.launched is None:
        return move(session, State.RUNNING, "session_stayed_awake", actor=SYSTEM)
    now, launched, origin = timezone.now(), outcome.launched, outcome.origin
    changes: dict[str, Any] = {
        "kept": "",
        "snapshot_error": "",
        "awake_since": now,
        "recovered_to": None,
        "store_at": spending.first_store_at(session, was_in_bucket=bool(order_of(session).spent)),
        "image_digest": origin["image"],
        "runtime_build": origin["build"],
    }
    if session.generation == 1 and not session.seed_id:
        return move(session, State.RUNNING, "session_started", actor=SYSTEM, **changes)
    resume = {
        "memory": launched.memory,
        "reason": launched.reason or (None if launched.memory else "no_snapshot"),
        "detail": launched.detail or None,
        "revoked": order_of(session).revoked,
        "duration_ms": round((now - session.changed_at).total_seconds() * 1000),
    }
    return move(
        session,
        State.RUNNING,
        "session_started" if session.generation == 1 else "session_resumed",
        actor=SYSTEM,
        event_detail=resume | memory_loss.at_launch(session, launched),
        last_resume=resume,
        **changes,
    )


def idle_seconds_applied(session: Session) -> int:
    """For one that was suspended as idle. Its setting may have changed since."""
    return round(order_of(session).arguments.if_quiet_seconds or session.idle_seconds)


def _record_suspension(session: Session, outcome: Outcome) -> None:
    reason, detail = outcome.stopped.reason, outcome.stopped.detail
    # These say why the memory is gone. Why it was suspended is still what the order said.
    if session.state == State.SUSPENDING and reason in (
        "",
        "snapshot_failed",
        "memory_discarded",
        "files_only",
    ):
        reason = session.reason
    if (session.state, session.reason) == (State.SUSPENDING, "start_failed"):
        reason, detail = session.reason, session.reason_detail
    kept = Session.Kept.SNAPSHOT if outcome.snapshot else Session.Kept.FILES
    event_detail: dict[str, Any] = {"kept": kept, **({"detail": detail} if detail else {})}
    event_detail |= memory_loss.at_stop(session, outcome)
    if reason == "idle":
        event_detail["idle_seconds"] = idle_seconds_applied(session)
    with transaction.atomic():
        moved = move(
            session,
            State.SUSPENDED,
            "session_suspended",
            actor=SYSTEM,
            event_detail=event_detail,
            meter=outcome.meter,
            reason=reason or "interrupted",
            reason_detail=detail,
            kept=kept,
            to_pack=kept == Session.Kept.SNAPSHOT,
            snapshot_error="",
            awake_since=None,
            charged=False,
            measured=False,
            store_at=timezone.now(),
        )
        if moved and outcome.seed_error:
            seeds.record_unapplied(session, outcome.seed_error)
    if moved:
        uploading.start(session.node_id)
        storage.measure([session])


def record_end(session: Session, outcome: Outcome) -> None:
    changes: dict[str, Any] = {
        "reason": session.reason,
        "kept": "",
        "env": {},
        "snapshot_error": "",
        "awake_since": None,
        "charged": False,
        "measured": True,
        **dict.fromkeys(("volume_bytes", "snapshot_bytes", "output_bytes", "repeated_bytes"), 0),
        "seed": None,
        "store_error": "",
    }
    with transaction.atomic():
        locks.hold(locks.tenant(session.tenant_id, shared=True), locks.session(session.pk))
        if move(session, State.ENDED, "session_ended", actor=SYSTEM, meter=outcome.meter, **changes):
            session.commands.filter(state__in=Command.UNFINISHED).update(
                state=Command.State.LOST, reason="deleted"
            )
            session.grants.all().delete()
            checkpoint_store.delete_all_of(session)
            spending.forget(session)
            session.terminals.filter(state=Terminal.State.RUNNING).update(state=Terminal.State.LOST)
