"""Admits sessions that fit, and queues the rest."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db import transaction
from django.utils import timezone

from sessions import admission
from sessions.capacity import fairness, queue_state, quotas, storage, usage
from sessions.capacity.fairness import Plan
from sessions.capacity.host_state import Claim, Wait
from sessions.core import sql
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Forbidden, Invalid, TooMany, Unavailable
from sessions.egress import grants, leases
from sessions.lifecycle import returning, seeds
from sessions.lifecycle.orders import Arguments, StoredOrder
from sessions.lifecycle.transitions import follow, give_order, move
from sessions.models import Installation, Session, Tenant

State = Session.State

RESOURCES = {
    "running": "running sessions",
    "cpus": "CPUs",
    "memory_mb": "memory",
    "host_memory_mb": "memory",
    "gpus": "GPUs",
    "disk": "disk for snapshots",
    "kept_room": "batch capacity",
}
FIELDS = {
    "cpus": "limits.cpus",
    "memory_mb": "limits.memory_mb",
    "host_memory_mb": "limits.memory_mb",
    "gpus": "limits.gpus",
}
YIELDED = "It yielded to another tenant, and continues by itself when there is room."
BUILDING = "Its image is being built for its first use, which takes a few minutes."

# Set while Stockade shuts down, when capacity freed by a suspension must not start a queued session.
closed = threading.Event()


@dataclass(frozen=True)
class Place:
    # From 1, among all who wait on this host.
    position: int
    reason: str
    waiting_for: str
    detail: str


def explain(wait: Wait) -> str:
    if wait.lacks == "image":
        return BUILDING
    if wait.lacks == "turn":
        return "Waiting behind sessions that need more capacity than is free."
    if wait.lacks == "unsaved":
        return "The tenant's sessions that cannot be snapshotted have taken their share of the host."
    if wait.reason == "tenant_quota":
        return f"The tenant has reached its quota of {RESOURCES[wait.lacks]}."
    if wait.lacks == "running":
        return "The host has reached its limit of running sessions."
    return f"Waiting for the host to have more {RESOURCES[wait.lacks]} free."


def too_large(wait: Wait) -> str:
    if wait.lacks == "running":
        return "The tenant's quota allows no running sessions. Ask the operator."
    whose = "its tenant's quota allows" if wait.reason == "tenant_quota" else "this host has for sessions"
    return f"It needs more {RESOURCES[wait.lacks]} than {whose} in all. Ask the operator for more."


def apply(session: Session) -> Wait | None:
    """What a new or waking session must wait for. With None, the same transaction must charge it."""
    installation, claim, is_new = Installation.locked(), queue_state.claim_of(session), session._state.adding
    tenant = sql.get(Tenant, session.tenant_id)
    quota, used = quotas.quota_of(tenant, installation), usage.usage_of(tenant)
    if is_new and used.sessions >= quota.max_sessions:
        raise TooMany(
            "session_quota",
            f"{tenant} is at its quota of {quota.max_sessions} sessions. Delete one, or ask the operator.",
            retry_after_seconds=60,
        )
    # Waking erases the snapshot, so a suspension alone cannot lock a session out.
    storage.check(tenant, used.storage_bytes - session.snapshot_bytes, quota)
    # Behind others of its own line it waits whatever the rest do, so they need not be read.
    line = tenant.sessions.filter(Session.AWAITS_ROOM, priority=session.priority)
    others_waiting = used.queued and line.exists()
    plan = _decide([*([] if others_waiting else queue_state.waiting(front_only=True)), claim], installation)
    if never := plan.state.never_fits(claim):
        if is_new and never.lacks in FIELDS:
            raise Invalid(FIELDS[never.lacks], too_large(never), code="never_fits")
        raise Forbidden("never_fits", too_large(never))
    # Behind a long line, the front that was read may all fit while others still wait unseen.
    fits = not others_waiting and claim in plan.start and len(plan.start) <= queue_state.MAX_PER_PASS
    if fits and session.image_digest:
        return None
    if used.queued >= quota.max_queued:
        raise TooMany(
            "queue_full",
            f"The session cannot run yet, and {tenant} is at its quota of {quota.max_queued} queued "
            "sessions. Try again later, or suspend another session.",
        )
    if not session.image_digest:
        return Wait("building_image", "image")
    return plan.waits.get(claim.line, Wait("host_capacity", "turn"))


def _decide(claims: list[Claim], installation: Installation) -> Plan:
    return fairness.decide(queue_state.state_for(claims, installation), claims)


def join(session: Session, wait: Wait, *, actor: Actor) -> None:
    reason, detail = ("yielded", YIELDED) if session.returns else (wait.reason, explain(wait))
    move(session, State.QUEUED, "session_queued", actor=actor, reason=reason, reason_detail=detail)


def leave(session: Session, *, actor: Actor, reason: str, detail: str = "") -> bool:
    """Back to sleep, with whatever it had kept."""
    kept = session.kept or Session.Kept.FILES
    returning.cancel(session)
    return move(
        session,
        State.SUSPENDED,
        "session_left_queue",
        actor=actor,
        reason=reason,
        reason_detail=detail,
        kept=kept,
    )


def launch(session: Session, replacement: admission.Replacement, *, actor: Actor) -> None:
    """Charge it, and order its sandbox. The caller's transaction has found capacity for it."""
    # Once more, since only this check commits together with the order.
    admission.readmit(session)
    if replacement[0].get("seed_id") != session.seed_id:
        # It has been rolled back since that was worked out.
        replacement = seeds.replacement_for(session)
    fields, without_memory = replacement
    lost = grants.take_withdrawals(session)
    order = StoredOrder("launch", Arguments(without_memory=without_memory), revoked=lost)
    changes: dict[str, Any] = {"generation": session.generation + 1, "charged": True, **fields}
    changes |= {"admitted_at": timezone.now(), "frozen_mb": None}
    returning.cancel(session)
    to, event = (
        (State.RESUMING, "session_resuming") if session.generation else (State.STARTING, "session_starting")
    )
    give_order(session, to, event, actor=actor, order=order, **changes)


def _thaw(session: Session) -> None:
    now = timezone.now()
    frozen_for = now - (session.yielded_at or now)
    changes: dict[str, Any] = {
        "admitted_at": now,
        "frozen_mb": None,
        "awake_since": (session.awake_since or now) + frozen_for,
    }
    if move(session, State.RUNNING, "session_thawed", actor=SYSTEM, **changes):
        returning.extend_deadline(session)
        transaction.on_commit(leases.try_to_issue)


def admit_queued(**signal_arguments: Any) -> None:
    """Start queued sessions in order, for as long as they fit."""
    while not closed.is_set() and (claims := queue_state.waiting(front_only=True)):
        forecast = _decide(claims, Installation.current())
        if not (forecast.start or forecast.refuse):
            return
        try:
            # Before the lock is taken, since it may ask the node.
            replacements = {claim.id: _replacement_for(claim) for claim in forecast.start if not claim.thaws}
        except Unavailable:
            return
        if not _admit_next(replacements):
            return


def _load(claim: Claim) -> Session:
    return Session.objects.select_related("tenant", "owner").get(pk=str(claim.id))


def _replacement_for(claim: Claim) -> admission.Replacement | Forbidden:
    try:
        return seeds.replacement_for(_load(claim))
    except Forbidden as refusal:
        return refusal


@transaction.atomic
def _admit_next(replacements: dict[Any, admission.Replacement | Forbidden]) -> bool:
    installation = Installation.locked()
    plan = _decide(queue_state.waiting(front_only=True), installation)
    for claim in plan.refuse:
        never = plan.state.never_fits(claim)
        assert never
        leave(_load(claim), actor=SYSTEM, reason="never_fits", detail=too_large(never))
    for claim in plan.start[: queue_state.MAX_PER_PASS]:
        if claim.thaws:
            _thaw(_load(claim))
            continue
        if (replacement := replacements.get(claim.id)) is None:
            break
        session = _load(claim)
        try:
            if isinstance(replacement, Forbidden):
                raise replacement
            launch(session, replacement, actor=SYSTEM)
            transaction.on_commit(partial(follow, session))
        except Forbidden as refusal:
            leave(session, actor=SYSTEM, reason="revoked", detail=refusal.detail)
    return bool(plan.start or plan.refuse)


def places() -> dict[Any, Place]:
    """Where each queued session stands, by its id."""
    claims = queue_state.waiting(front_only=False)
    state = queue_state.state_for(claims, Installation.current())
    ordered = fairness.in_order(state, claims)
    heads = {claim.line: claim for claim in reversed(ordered)}
    waits = fairness.decide(state, heads.values()).waits
    why = {}
    for line in heads:
        wait = waits.get(line, Wait("host_capacity", "turn"))
        why[line] = (wait.reason, wait.lacks.removeprefix("host_"), explain(wait))
    in_order = [(key, (reason, "machine", detail)) for key, reason, detail in queue_state.awaiting_machines()]
    in_order += [(claim.id, why[claim.line]) for claim in ordered]
    in_order += [(key, (reason, "image", detail)) for key, reason, detail in queue_state.awaiting_images()]
    yielded = {claim.id for claim in claims if claim.thaws}
    yielded.update(Session.objects.filter(returns=True).values_list("pk", flat=True))
    return {
        key: Place(position, "yielded", lacks, f"{YIELDED} {detail}")
        if key in yielded
        else Place(position, reason, lacks, detail)
        for position, (key, (reason, lacks, detail)) in enumerate(in_order, 1)
    }
