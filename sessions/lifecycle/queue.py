"""Admits sessions that fit, and queues the rest."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from sessions import admission
from sessions.capacity import fairness, placement, queue_state, quotas, storage
from sessions.capacity.fairness import Plan
from sessions.capacity.host_state import Claim, Wait
from sessions.capacity.placement import Pool
from sessions.capacity.usage import Usage
from sessions.core import access, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Forbidden, Invalid, Refusal, TooMany, Unavailable
from sessions.egress import grants, leases
from sessions.lifecycle import returning, seeds
from sessions.lifecycle.orders import Arguments, StoredOrder
from sessions.lifecycle.transitions import follow, give_order, move
from sessions.models import Installation, Session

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
    # From 1, among all who wait.
    position: int
    reason: str
    waiting_for: str
    detail: str


def explain(wait: Wait) -> str:
    if wait.detail:
        return wait.detail
    if wait.lacks == "image":
        return BUILDING
    if wait.lacks == "turn":
        return "Waiting behind sessions that need more capacity than is free."
    if wait.lacks == "unsaved":
        return "The tenant's sessions that cannot be snapshotted have taken their share of the host."
    if wait.reason == "tenant_quota":
        return f"The tenant has reached its quota of {RESOURCES[wait.lacks]}."
    if wait.node:
        return f"No node that can run it has room. The nearest, {wait.node}, lacks {RESOURCES[wait.lacks]}."
    if wait.lacks == "running":
        return "The host has reached its limit of running sessions."
    return f"Waiting for the host to have more {RESOURCES[wait.lacks]} free."


def too_large(wait: Wait) -> str:
    if wait.lacks == "running":
        return "The tenant's quota allows no running sessions. Ask the operator."
    host = "the largest node" if settings.HAS_BUCKET else "this host"
    whose = "its tenant's quota allows" if wait.reason == "tenant_quota" else f"{host} has for sessions"
    return f"It needs more {RESOURCES[wait.lacks]} than {whose} in all. Ask the operator for more."


def apply(session: Session, likely_node: str, used: Usage) -> Wait | str:
    """What a new or waking session must wait for, or its node. The same transaction must then charge it.

    `used` is its tenant's usage from just before: summing it under the lock would hold up every other start.
    For a new session it must have been read under `locks.session_count`.
    """
    locks.hold(locks.ADMISSION)
    installation, pool, is_new = Installation.current(), placement.read(), session._state.adding
    claim = queue_state.claim_of(session)._replace(sites=pool.sites_of(session), node="")
    tenant = access.tenant_by_id(session.tenant_id)
    quota = quotas.quota_of(tenant, installation)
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
    others_waiting = pool.is_one_machine and used.queued and line.exists()
    others = [] if others_waiting else queue_state.waiting(pool, front_only=True)
    if session.image_digest and (
        name := queue_state.uncontested_node(claim, others, likely_node, installation, pool)
    ):
        return name
    plan = _decide([*others, claim], installation, pool)
    if never := plan.state.never_fits(claim):
        if is_new and never.lacks in FIELDS:
            raise Invalid(FIELDS[never.lacks], too_large(never), code="never_fits")
        raise Forbidden("never_fits", too_large(never))
    # Behind a long line, the front that was read may all fit while others still wait unseen.
    fits = not others_waiting and claim in plan.start and len(plan.start) <= queue_state.MAX_PER_PASS
    if fits and session.image_digest:
        return plan.nodes.get(claim.id, session.node_id)
    if tenant.sessions.filter(state=State.QUEUED).count() >= quota.max_queued:
        raise TooMany(
            "queue_full",
            f"The session cannot run yet, and {tenant} is at its quota of {quota.max_queued} queued "
            "sessions. Try again later, or suspend another session.",
        )
    if not session.image_digest:
        return Wait("building_image", "image")
    return plan.wait_of(claim)


def _decide(claims: list[Claim], installation: Installation, pool: Pool) -> Plan:
    return fairness.decide(queue_state.state_for(claims, installation, pool), claims)


def join(session: Session, wait: Wait, *, actor: Actor) -> None:
    reason, detail = (
        ("yielded", YIELDED) if session.returns and not session.moving else (wait.reason, explain(wait))
    )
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


def launch(session: Session, node: str, replacement: admission.Replacement, *, actor: Actor) -> None:
    """Charge it, and order its sandbox. The caller's transaction has found capacity for it on `node`."""
    # Once more, since only this check commits together with the order.
    admission.readmit(session)
    if replacement[0].get("seed_id") != session.seed_id:
        # It has been rolled back since that was worked out.
        replacement = seeds.replacement_for(session)
    fields, without_memory = replacement
    lost = grants.take_withdrawals(session)
    order = StoredOrder("launch", Arguments(without_memory=without_memory), revoked=lost)
    changes: dict[str, Any] = {"generation": session.generation + 1, "charged": True, **fields}
    changes |= {"admitted_at": timezone.now(), "frozen_mb": None, "node_id": node}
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
        transaction.on_commit(lambda: leases.try_to_issue(node=session.node_id, tenant=session.tenant_id))


def admit_queued(**signal_arguments: Any) -> None:
    """Start queued sessions in order, for as long as they fit."""
    while not closed.is_set() and (claims := queue_state.waiting(pool := placement.read(), front_only=True)):
        forecast = _decide(claims, Installation.current(), pool)
        if not (forecast.start or forecast.refuse):
            return
        # Before the lock is taken, since it may ask a node.
        starting = forecast.start[: queue_state.MAX_PER_PASS]
        replacements = {claim.id: _replacement_for(claim) for claim in starting if not claim.thaws}
        if not _admit_next(replacements, tenants={claim.line.tenant for claim in starting}):
            return


def _load(claim: Claim) -> Session:
    return Session.objects.select_related("tenant", "owner").get(pk=str(claim.id))


def _replacement_for(claim: Claim) -> admission.Replacement | Refusal:
    try:
        return seeds.replacement_for(_load(claim))
    except (Forbidden, Unavailable) as refusal:
        return refusal


@transaction.atomic
def _admit_next(replacements: dict[Any, admission.Replacement | Refusal], tenants: set[int]) -> bool:
    """Whether another pass may do more."""
    locks.hold(*(locks.tenant(key, shared=True) for key in tenants), locks.ADMISSION)
    pool = placement.read()
    plan = _decide(queue_state.waiting(pool, front_only=True), Installation.current(), pool)
    # One whose node does not answer must not hold up those of other nodes.
    starting = [
        claim
        for claim in plan.start[: queue_state.MAX_PER_PASS]
        if not isinstance(replacements.get(claim.id), Unavailable)
    ]
    locks.hold(*(locks.session(str(claim.id)) for claim in (*plan.refuse, *starting)))
    for claim in plan.refuse:
        never = plan.state.never_fits(claim)
        assert never
        if _still_waits(session := _load(claim), claim):
            leave(session, actor=SYSTEM, reason="never_fits", detail=too_large(never))
    for claim in starting:
        if claim.line.tenant not in tenants or not (claim.thaws or claim.id in replacements):
            break
        if not _still_waits(session := _load(claim), claim):
            continue
        if claim.thaws:
            _thaw(session)
            continue
        node = plan.nodes.get(claim.id, session.node_id)
        # Its files may have been changed on its own node since the queue was read.
        if node == session.node_id or session.in_bucket or not session.generation:
            _launch_queued(session, node, replacements[claim.id])
    return bool(starting or plan.refuse)


def _still_waits(session: Session, claim: Claim) -> bool:
    """A suspension or a deletion does not take the admission's lock."""
    if claim.thaws:
        return session.awaits_thaw and session.state == State.RUNNING
    return session.state == State.QUEUED and not session.charged


def _launch_queued(session: Session, node: str, replacement: admission.Replacement | Refusal) -> None:
    try:
        if isinstance(replacement, Refusal):
            raise replacement
        launch(session, node, replacement, actor=SYSTEM)
        transaction.on_commit(partial(follow, session))
    except Forbidden as refusal:
        leave(session, actor=SYSTEM, reason="revoked", detail=refusal.detail)


def places() -> dict[Any, Place]:
    """Where each queued session stands, by its id."""
    claims = queue_state.waiting(pool := placement.read(), front_only=False)
    state = queue_state.state_for(claims, Installation.current(), pool)
    ordered = fairness.in_order(state, claims)
    plan = fairness.decide(state, {claim.lane: claim for claim in reversed(ordered)}.values())

    def why(claim: Claim) -> tuple[str, str, str]:
        wait = plan.wait_of(claim)
        return wait.reason, wait.lacks.removeprefix("host_"), explain(wait)

    in_order = [(key, (reason, "machine", detail)) for key, reason, detail in queue_state.awaiting_machines()]
    in_order += [(claim.id, why(claim)) for claim in ordered]
    in_order += [(key, (reason, "image", detail)) for key, reason, detail in queue_state.awaiting_images()]
    yielded = {claim.id for claim in claims if claim.thaws}
    yielded.update(Session.objects.filter(returns=True, moving=False).values_list("pk", flat=True))
    return {
        key: Place(position, "yielded", lacks, f"{YIELDED} {detail}")
        if key in yielded
        else Place(position, reason, lacks, detail)
        for position, (key, (reason, lacks, detail)) in enumerate(in_order, 1)
    }
