"""Takes capacity back for sessions that wait: from idle ones first, then from tenants above their share."""

import math
import time
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from runtimes.base.sizes import MIB
from runtimes.protocol.lifecycle import Running, Status
from sessions.capacity import placement, preemption, queue_state
from sessions.capacity.fairness import LEAST_FROZEN_SECONDS
from sessions.capacity.host_state import Resources, Wait
from sessions.capacity.preemption import MAX_SUSPENDING, Runner, Times
from sessions.core import hooks, locks
from sessions.core.actors import SYSTEM
from sessions.core.errors import Refusal
from sessions.egress import leases
from sessions.lifecycle import operations, queue, returning
from sessions.lifecycle.orders import StoredOrder
from sessions.lifecycle.transitions import follow, give_order, move, reload
from sessions.models import Installation, Session

State = Session.State

# One that was active more recently than this comes back by itself.
BUSY_SECONDS = 3
# The node's figure for a sandbox's memory is up to a second old.
MEASURED_AFTER = timedelta(seconds=2)


def follow_up(sessions: list[Session], statuses: dict[UUID, Status]) -> None:
    """Queue those that have yielded, freeze those that could not be saved, and charge them what they keep."""
    for session in Session.objects.filter(
        returns=True, moving=False, state__in=(State.SUSPENDED, State.RUNNING, State.ENDED)
    ):
        with transaction.atomic():
            locks.hold(locks.session(session.pk))
            reload(session)
            if session.moving:
                continue
            if session.returns and session.state == State.RUNNING:
                _freeze(session)
            elif session.returns and (session.state, session.reason) == (State.SUSPENDED, "yielded"):
                queue.join(session, Wait("host_capacity", "turn"), actor=SYSTEM)
            elif session.state in (State.SUSPENDED, State.ENDED):
                returning.cancel(session)
    now = timezone.now()
    for session in sessions:
        running = statuses[session.pk].running
        if not (session.awaits_thaw and running and running.frozen and not running.leased):
            continue
        # On every pass, since a publication or a backup lets it run for a moment.
        kept_mb = _kept_mb(session, running)
        if kept_mb != session.frozen_mb and now - session.changed_at >= MEASURED_AFTER:
            Session.objects.filter(pk=session.pk, changed_at=session.changed_at).update(frozen_mb=kept_mb)


def _kept_mb(session: Session, running: Running) -> int:
    """A frozen sandbox cannot grow, so it needs only what it has."""
    return min(session.host_memory_mb, math.ceil(running.memory_bytes / MIB) or session.host_memory_mb)


def make_room(sessions: list[Session], statuses: dict[UUID, Status]) -> None:
    if not (waiting := queue_state.waiting(pool := placement.read(), front_only=True)):
        return
    state = queue_state.state_for(waiting, Installation.current(), pool)
    times = Times(settings.MIN_RUN_SECONDS, queue_state.turn_seconds())
    # One that has stopped since it was read would be taken off the host's use twice.
    still = set(Session.objects.filter(charged=True, frozen_mb=None).values_list("pk", flat=True))
    by_id = {each.pk: each for each in sessions if each.pk in still and each.tenant_id in state.policies}
    # Not one whose snapshots fail, or asking for one after another would keep it from ever yielding.
    leaving = [
        queue_state.claim_of(each)
        for each in by_id.values()
        if each.state == State.STOPPING or (each.state == State.SUSPENDING and not each.snapshot_error)
    ]
    gone = {claim.id for claim in leaving}
    live = {key: running for key in by_id if key not in gone and (running := statuses[key].running)}

    idle = [
        queue_state.claim_of(by_id[key])._replace(since=state.now - running.quiet_seconds)
        for key, running in live.items()
        if running.quiet_seconds >= settings.CROWDED_IDLE_SECONDS and running.leased
        if by_id[key].state == State.RUNNING and not by_id[key].snapshot_error
    ]
    idle.sort(key=lambda claim: claim.since)
    chosen = preemption.choose_idle(state, waiting, times, leaving=leaving, idle=idle)
    # A tenant's own suspensions are not counted, or it could use up these places.
    places = MAX_SUSPENDING - sum(each.reason in ("made_way", "yielded") for each in by_id.values())
    for claim in chosen[: max(0, places)]:
        with suppress(Refusal):
            operations.suspend_session(
                by_id[UUID(str(claim.id))],
                actor=SYSTEM,
                reason="made_way",
                if_quiet_seconds=settings.CROWDED_IDLE_SECONDS,
                wait_seconds=0,
            )

    places -= len(chosen)
    # What one has freed by being frozen is not known until it has been measured.
    if places <= 0 or any(each.thaws and state.now - each.since < LEAST_FROZEN_SECONDS for each in waiting):
        return
    gone = {claim.id for claim in chosen}
    runners = (
        _runner(session, running)
        for key, running in live.items()
        if key not in gone and queue_state.can_freeze(session := by_id[key])
        if session.state in (State.RUNNING, State.SUSPENDING)
    )
    yields = preemption.choose_yields(state, waiting, times, leaving=leaving + chosen, running=runners)
    for runner in yields[:places]:
        key = UUID(str(runner.claim.id))
        if runner.freezes:
            _freeze(by_id[key])
        else:
            _suspend(by_id[key], busy=live[key].quiet_seconds < BUSY_SECONDS)


def _runner(session: Session, running: Running) -> Runner:
    claim = queue_state.claim_of(session)
    # From the end of its restore, or a large one would never get to run.
    began = max(at for at in (session.created_at, session.admitted_at, session.awake_since) if at)
    claim = claim._replace(since=began.timestamp())
    # What made a snapshot fail may be gone by the next turn.
    failed = (
        session.snapshot_error and time.time() - session.changed_at.timestamp() < queue_state.turn_seconds()
    )
    if session.keeps == Session.Kept.SNAPSHOT and not failed:
        return Runner(claim)
    unused_mb = session.host_memory_mb - _kept_mb(session, running)
    size, pins = Resources(1, session.cpus, 0, unused_mb), Resources(host_memory_mb=unused_mb)
    return Runner(claim._replace(size=size, pins=pins), freezes=True)


def _suspend(session: Session, *, busy: bool) -> None:
    if give_order(
        session,
        State.SUSPENDING,
        "session_suspending",
        actor=SYSTEM,
        order=StoredOrder("suspend"),
        reason="yielded" if busy else "made_way",
        yielded_at=timezone.now(),
        returns=busy,
    ):
        follow(session)


@transaction.atomic
def _freeze(session: Session) -> None:
    """It loses its lease, which freezes it, and its charge for all but memory."""
    locks.hold(locks.session(session.pk))
    reload(session)
    if session.state in (State.RUNNING, State.SUSPENDING) and not session.awaits_thaw:
        move(
            session,
            session.state,
            "session_frozen",
            actor=SYSTEM,
            reason="yielded",
            yielded_at=session.yielded_at if session.returns else timezone.now(),
            returns=False,
            frozen_mb=session.host_memory_mb,
        )
        transaction.on_commit(lambda: leases.try_to_issue(node=session.node_id, tenant=session.tenant_id))
        hooks.announce_room()
