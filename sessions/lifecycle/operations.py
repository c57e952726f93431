"""Suspending, resuming and ending a session. Each acts at once; the reconciler finishes what is left."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from uuid import UUID

from django.db import transaction

from runtimes.protocol.lifecycle import ExpectWake, GetStatuses, Status
from sessions import admission
from sessions.capacity import placement, usage
from sessions.capacity.host_state import Wait
from sessions.core import access, audit, locks
from sessions.core.access import Can
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Forbidden, Refusal, SnapshotFailed, Unavailable
from sessions.egress import leases, renewal
from sessions.lifecycle import checkpoint_store, queue, returning, revisions, seeds
from sessions.lifecycle.orders import Arguments, StoredOrder
from sessions.lifecycle.transitions import catch_up, give_order, order_end, reload, settle
from sessions.models import Session
from sessions.nodes import node
from sessions.nodes.node import node_of

State = Session.State
Outcome = TypeVar("Outcome")

WAIT_SECONDS = 30.0
# How long work that needs the sandbox waits for it to wake.
WAKE_SECONDS = 120.0
SHUTDOWN_SECONDS = 600.0
MAX_WAKES = 3

_AT_REST = (*Session.ASLEEP, State.ENDED)


def _left(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


def require_not_ended(session: Session) -> None:
    if session.state in (State.STOPPING, State.ENDED):
        raise Conflict("session_ended", "The session has been deleted. Create a new one.")


def refresh(sessions: list[Session], *, settled: bool = False) -> dict[UUID, Status]:
    """Bring sessions up to date with the node, and return its status of each. It wakes nothing."""
    live = [session for session in sessions if session.state not in _AT_REST or session.awaits_machine]
    statuses: dict[UUID, Status] = {}
    for client, ids in node.by_node(live):
        statuses |= client.call(GetStatuses(ids, settled), timeout=WAKE_SECONDS if settled else 10)
    for session in live:
        catch_up(session, statuses[session.id])
    return statuses


def suspend_session(
    session: Session,
    *,
    actor: Actor,
    reason: str = "requested",
    detail: str = "",
    force: bool = False,
    memory: bool = True,
    if_quiet_seconds: float | None = None,
    wait_seconds: float = WAIT_SECONDS,
) -> Session:
    """Take a snapshot and free the memory. If that fails it stays frozen, until it is used.

    `force` ends the processes that stand in the way and, failing that, keeps only the files. Without `memory`
    only the files are kept, so the next use starts afresh.
    """
    deadline = time.monotonic() + wait_seconds
    node.require_not_stranded(session)
    order = StoredOrder("suspend", Arguments(memory, force, if_quiet_seconds, detail))
    if not memory:
        _wake_to_keep_root(session, actor=actor, force=force, wait_seconds=wait_seconds)
    while True:
        require_not_ended(session)
        settle(session, _left(deadline))
        if session.returns:
            returning.cancel(session)
            # The reconciler may have queued it since it was read, and it would then wake by itself.
            reload(session)
        if session.state == State.SUSPENDING:
            return session
        if session.awaits_thaw and session.snapshot_error and memory and not force and actor != SYSTEM:
            # Nothing in it has changed, and each try would let it run on capacity that it has given up.
            raise _snapshot_failure(session)
        if session.state == State.QUEUED and not session.awaits_machine:
            queue.leave(session, actor=actor, reason=reason)
            continue
        if session.state in (State.STARTING, State.RESUMING):
            raise Conflict("session_busy", f"The session is still {session.state}. Try again in a moment.")
        if session.state == State.SUSPENDED and (memory or session.kept == Session.Kept.FILES):
            return session
        require_not_quarantined(session)
        require_not_ended(session)
        if give_order(
            session, State.SUSPENDING, "session_suspending", actor=actor, order=order, reason=reason
        ):
            break
    operation = session.operation
    settle(session, _left(deadline))
    if session.state == State.RUNNING and session.operation == operation and session.snapshot_error:
        raise _snapshot_failure(session)
    return session


def _snapshot_failure(session: Session) -> SnapshotFailed:
    forced = "ends those processes" if session.snapshot_holders else "keeps only its files"
    advice = f"Remove the cause, or suspend with force, which {forced}."
    return SnapshotFailed(
        f"The session was not suspended, and keeps its memory. {session.snapshot_error} {advice}",
        session.snapshot_holders,
    )


def _wake_to_keep_root(session: Session, *, actor: Actor, force: bool, wait_seconds: float) -> None:
    """Only its own sandbox can copy out what it has installed."""
    settle(session, wait_seconds)
    if session.state not in Session.ASLEEP or not admission.root_is_in_snapshot(session):
        return
    with suppress(*([Refusal] if force else [])):
        resume_session(session, actor=actor, wait_seconds=wait_seconds)
        if session.state != State.RUNNING:
            raise Conflict(
                "session_busy",
                f"It must wake first, to copy what it has installed to its volume, and is {session.state}. "
                "Try again in a moment.",
            )


def require_not_quarantined(session: Session) -> None:
    if session.state == State.QUARANTINED:
        raise Conflict(
            "session_quarantined", f"{session.reason_detail} Ask the operator, or delete the session."
        )


def resume_session(
    session: Session, *, actor: Actor, wait_seconds: float = WAIT_SECONDS, queue_seconds: float = math.inf
) -> Session:
    """Wake a session. This is a new admission, decided before any guest instruction runs. It may queue."""
    deadline = time.monotonic() + wait_seconds
    settle(session, wait_seconds)
    if session.moving:
        returning.wait_for_arrival(session, _left(deadline))
    node.require_not_stranded(session)
    if session.state == State.RUNNING:
        returning.wait(session, min(queue_seconds, _left(deadline)))
    require_not_ended(session)
    require_not_quarantined(session)
    if session.state == State.SUSPENDING:
        raise Conflict("session_busy", "The session is still being suspended. Try again in a moment.")
    if session.state == State.SUSPENDED:
        admit_again(session, actor)
    settle(session, _left(deadline), queue_seconds=queue_seconds)
    if session.state == State.SUSPENDED and session.reason == "start_failed":
        raise Unavailable("start_failed", f"The session could not start. {session.reason_detail}")
    return session


def admit_again(session: Session, actor: Actor) -> None:
    """Launch or queue a suspended session. If it is being rolled back, this also saves its present."""
    present = seeds.unsaved_present(session)
    try:
        admission.readmit(session)
        replacement = seeds.replacement_for(session)
        taken = checkpoint_store.ask_node(present) if present else None
        renewal.renew_before_waking(session)
        likely_node, used = placement.likely_node(session), usage.usage_of(session.tenant)
        with transaction.atomic():
            locks.hold(
                locks.tenant(session.tenant_id, shared=True), locks.ADMISSION, locks.session(session.pk)
            )
            reload(session)
            if session.state != State.SUSPENDED:
                return
            if unchanged := present == seeds.unsaved_present(session):
                placed = queue.apply(session, likely_node, used)
                if present and taken:
                    checkpoint_store.record_taken(present, taken, actor=Actor(present.maker))
                    seeds.delete_surplus(session)
                if isinstance(placed, Wait):
                    queue.join(session, placed, actor=actor)
                else:
                    queue.launch(session, placed, replacement, actor=actor)
    except Refusal as refusal:
        if isinstance(refusal, Forbidden):
            audit.record("resume_refused", session, actor=actor, code=refusal.code)
        if present and refusal.code not in checkpoint_store.NO_ANSWER:
            seeds.give_up_rollback(session, present, refusal.detail)
        raise
    if not unchanged:
        admit_again(session, actor)


def _catch_up_and_renew(session: Session) -> None:
    """For a session that the node may not be running: it may have died, or its lease may have run out."""
    status = refresh([session], settled=session.state == State.RUNNING).get(session.id)
    if session.state == State.RUNNING and not (status and status.running and status.running.leased):
        admission.readmit(session)
        admission.replace_revoked(session)
        leases.issue(session)


def while_awake(
    session: Session, work: Callable[[], Outcome], *, actor: Actor, queue_seconds: float = WAIT_SECONDS
) -> Outcome:
    """Do something that needs the sandbox, waking it first. `work` is tried again if it fell asleep."""
    for _ in range(MAX_WAKES):
        resume_session(
            session, actor=actor, wait_seconds=max(WAKE_SECONDS, queue_seconds), queue_seconds=queue_seconds
        )
        if session.state == State.QUEUED or session.awaits_thaw:
            why = queue.YIELDED if session.awaits_thaw else session.reason_detail
            advice = "It stays in the queue, but this request was not run. Send it again."
            raise Unavailable("session_queued", f"The session is queued. {why} {advice}")
        if session.state in (State.STARTING, State.RESUMING):
            break
        try:
            if revisions.is_pending(session):
                revisions.deliver(session, WAKE_SECONDS)
            if session.state == State.RUNNING:
                return work()
        except node.NotRunning:
            reload(session)
            _catch_up_and_renew(session)
    raise Unavailable("session_not_ready", f"The session is {session.state}. Try again in a moment.")


def wake(session: Session, *, actor: Actor, wait_seconds: float = WAKE_SECONDS) -> Session:
    """Resume on request. It asks the node first, since a session recorded as running may have just died."""
    _catch_up_and_renew(session)
    return resume_session(session, actor=actor, wait_seconds=wait_seconds)


def expect_wake(session: Session, *, actor: Actor) -> None:
    """Someone who could wake it is looking, so have its empty sandbox ready. No guest instruction runs."""
    if (session.state, session.kept, session.seed_id) == (State.SUSPENDED, Session.Kept.SNAPSHOT, None):
        with suppress(Refusal):
            admission.readmit(session)
            if (
                access.level_of(actor, session) >= Can.CONTROL
                and admission.replace_revoked(session)[1] is None
            ):
                node_of(session).call(ExpectWake(session.id), timeout=1)


def end_session(
    session: Session, *, actor: Actor, reason: str = "requested", wait_seconds: float = WAIT_SECONDS
) -> Session:
    """Stop it and erase its files, from any state. Its record stays."""
    order_end(session, actor=actor, reason=reason)
    settle(session, wait_seconds)
    if wait_seconds and session.checkpoints.exists():
        checkpoint_store.erase_unneeded(session.checkpoints.all())
    return session


def suspend_all(node_name: str, *, reason: str) -> list[tuple[Session, str]]:
    """For a node's shutdown. Returns the sessions that are still running, each with the cause."""
    deadline = time.monotonic() + SHUTDOWN_SECONDS
    queue.closed.set()
    sessions = list(Session.objects.filter(node=node_name).exclude(state__in=_AT_REST))
    try:
        refresh(sessions)
    except Unavailable as refusal:
        return [(session, refusal.detail) for session in sessions]
    for session in sessions:
        settle(session, _left(deadline))
    # Give every order before waiting for any, so that the node works on them together.
    for session in sessions:
        if session.state == State.RUNNING:
            suspend_session(session, actor=SYSTEM, reason=reason, wait_seconds=0)
    for session in sessions:
        settle(session, _left(deadline))
    awake = (session for session in sessions if session.state not in _AT_REST)
    return [(session, session.snapshot_error or f"It is still {session.state}.") for session in awake]
