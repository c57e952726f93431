"""Changing a session's limits and variables, together with its other settings."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.conf import settings
from django.db import transaction
from msgspec import convert

from runtimes.drivers import changes_needing
from runtimes.protocol.specs import Limits
from sessions import admission
from sessions.capacity import fairness, host_capacity, placement, queue_state, quotas, storage, usage
from sessions.capacity.host_state import NOTHING, Claim, Resources, Wait
from sessions.catalog import available
from sessions.core import audit, locks, validation
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Invalid, OutOfSpace, Refusal, SnapshotFailed, TooMany, Unavailable
from sessions.core.fields import assign
from sessions.egress import grants
from sessions.lifecycle import managing, operations, queue, revisions
from sessions.lifecycle.orders import Arguments, StoredOrder
from sessions.lifecycle.transitions import give_order, reload, settle
from sessions.models import Installation, Session
from sessions.nodes import node

State = Session.State

# A running volume's metadata takes this much of its size on the host, however little it holds.
METADATA_SHARE = 0.04
# The reason of the suspension that begins a restart.
RESIZED = "resized"


def update_session(session: Session, *, actor: Actor, **requested: Any) -> Session:
    """Takes the arguments of `store_changes`. It calls the node, so it must not be in a transaction."""
    if not requested.keys() & {"limits", "env"}:
        return store_changes(session, actor=actor, **requested)
    with applying(session, actor=actor):
        return store_changes(session, actor=actor, **requested)


@contextmanager
def applying(session: Session, *, actor: Actor) -> Iterator[None]:
    """Around the transaction that calls `store_changes`. If this is cut short, the reconciler finishes it."""
    with suppress(Unavailable):
        operations.refresh([session])
        host_capacity.observe(session.node)
        settle(session, operations.WAIT_SECONDS)
    was_running, revision = session.state == State.RUNNING, session.revision
    yield
    if session.revision == revision:
        return
    restarts = (session.state, session.reason) == (State.SUSPENDING, RESIZED)
    if restarts:
        settle(session, operations.WAIT_SECONDS)
    if restarts and was_running and session.state == State.SUSPENDED:
        # The change is made. A session that cannot start says why when it is next used.
        with suppress(Refusal):
            operations.resume_session(session, actor=actor, queue_seconds=0)
    if revisions.is_pending(session):
        _deliver(session)


def _deliver(session: Session) -> None:
    try:
        reply = revisions.deliver(session, operations.WAKE_SECONDS)
    except (Unavailable, OutOfSpace, node.NotRunning):
        # It gets them before its next command, or as it wakes.
        return
    if reply.error:
        detail = f"Its limits were not changed, and it keeps its processes. {reply.error}"
        advice = "Remove the cause, or suspend it with force and then change them."
        raise SnapshotFailed(f"{detail} {advice}", [dict(each) for each in reply.holders], reply.error)


def locks_for(session: Session, *, resizes: bool) -> list[locks.Lock]:
    own = [locks.tenant(session.tenant_id, shared=True), locks.session(session.pk)]
    return [*own, locks.ADMISSION] if resizes else own


@transaction.atomic
def store_changes(
    session: Session, *, actor: Actor, allow_restart: bool = False, **requested: Any
) -> Session:
    """Takes `limits`, `env` and the fields of `managing.change_session`. All are changed, or none."""
    locks.hold(*locks_for(session, resizes="limits" in requested))
    reload(session)
    operations.require_not_ended(session)
    limits = _merged_limits(session, requested.pop("limits")) if "limits" in requested else session.limits
    env = validation.env(requested.pop("env") or {}) if "env" in requested else session.env
    variables = sorted(name for name in env | session.env if env.get(name) != session.env.get(name))
    # First, so that new credentials are checked against the new variables.
    session.env = env
    managing.change_session(session, actor=actor, **requested)
    if variables:
        _require_no_clash(session)
        # Their names alone: people do put secrets in variables.
        audit.record("session_env_changed", session, actor=actor, variables=variables)
    elif limits == session.limits:
        return session
    if limits != session.limits:
        _change_limits(session, limits, actor=actor, allow_restart=allow_restart)
    changes = {"env": env, "revision": session.revision + 1}
    Session.objects.filter(pk=session.pk).update(**changes)
    assign(session, changes)
    return session


def _merged_limits(session: Session, asked: dict[str, float | None] | None) -> dict[str, float]:
    """None puts a limit back to its default. One that stays may be past a maximum that has been lowered."""
    defaults = available.default_limits()
    wanted = {name: defaults[name] if value is None else value for name, value in (asked or {}).items()}
    wanted = defaults if asked is None else wanted
    changed = {name: value for name, value in wanted.items() if value != session.limits.get(name, 0)}
    available.complete_limits(changed)
    return dict(session.limits) | changed


def _require_no_clash(session: Session) -> None:
    for grant in grants.held_by(session.pk):
        if grant.env in session.env and grants.usable(grant, session):
            raise Invalid("env", f"The credential {grant.name} sets {grant.env}. Choose another name.")


def _change_limits(session: Session, limits: dict[str, float], *, actor: Actor, allow_restart: bool) -> None:
    operations.require_not_quarantined(session)
    spec, wanted, before = session.spec, convert(limits, Limits, strict=False), session.limits
    if wanted.disk_mb < spec.limits.disk_mb:
        detail = (
            f"A disk cannot shrink, since that could lose files. It must be at least {spec.limits.disk_mb}."
        )
        raise Invalid("limits.disk_mb", detail)
    if wanted.gpus > spec.limits.gpus:
        available.require_gpus(session, wanted.gpus)
    for name in changes_needing("impossible", spec, wanted):
        raise Invalid(
            f"limits.{name}", f"A {session.driver.title} session keeps the {name} that it began with."
        )
    restart = changes_needing("restart", spec, wanted) if _has_processes(session) else []
    described = " and ".join(f"{name} from {before.get(name, 0)} to {limits[name]}" for name in restart)
    if restart and not allow_restart:
        raise Conflict(
            "restart_needed",
            f"Changing {described} needs a restart, which ends the session's processes and keeps its files. "
            "Nothing was changed. To accept that, allow the restart (`allow_restart`).",
        )
    if restart and session.state in Session.IN_TRANSIT:
        raise Conflict("session_busy", f"The session is still {session.state}. Try again in a moment.")
    _admit(session, limits)
    revisions.store_limits(session, limits)
    audit.record("session_resized", session, actor=actor, limits=limits, before=before, restart=bool(restart))
    # Otherwise it keeps its place in the queue, and the node discards its memory as it starts.
    if restart and session.state != State.QUEUED and not session.seed:
        order = StoredOrder(
            "suspend", Arguments(memory=False, detail=f"It was restarted to change {described}.")
        )
        give_order(session, State.SUSPENDING, "session_suspending", actor=actor, order=order, reason=RESIZED)


def _has_processes(session: Session) -> bool:
    if session.seed:
        return session.seed.memory
    return session.state not in Session.ASLEEP or session.kept == Session.Kept.SNAPSHOT


def _admit(session: Session, limits: dict[str, float]) -> None:
    """As for a start, but it cannot queue. A sleeping session is charged when it wakes."""
    charged = "cpus", "memory_mb", "disk_mb", "gpus"
    if not (larger := [name for name in charged if limits.get(name, 0) > session.limits.get(name, 0)]):
        return
    admission.readmit(session)
    installation, now = Installation.current(), queue_state.claim_of(session)
    if "disk_mb" in larger:
        _admit_disk(session, limits["disk_mb"], installation)
    size = Resources(1, **revisions.charge_for(session, limits))
    # What it holds already is not asked for again, and what it gives up is not yet free.
    more = Resources(*(max(0, amount) for amount in size.plus(now.size, -1)))
    if more == NOTHING:
        return
    pins = Resources(*(amount if pinned else 0 for amount, pinned in zip(more, now.pins, strict=True)))
    pool = placement.read()
    claim = Claim(session.pk, now.line, more, now.since, pins, sites=pool.staying_on(session.node_id))
    claims = [*queue_state.waiting(pool, front_only=True), claim]
    state = queue_state.state_for(claims, installation, pool)
    if never := state.never_fits(now._replace(size=size)):
        field = queue.FIELDS.get(never.lacks, "limits.memory_mb")
        raise Invalid(field, queue.too_large(never), code="never_fits")
    if session.charged and claim not in (plan := fairness.decide(state, claims)).start:
        wait = state.shortage(claim) or plan.wait_of(claim)
        raise _no_room(_lack(wait))


def _lack(wait: Wait) -> str:
    if wait.reason != "host_capacity" and wait.lacks != "turn":
        return queue.explain(wait)
    if wait.lacks in ("turn", "running"):
        return "Sessions that are queued come first."
    return f"{'Its node' if wait.node else 'The host'} has too little {queue.RESOURCES[wait.lacks]} free."


def _admit_disk(session: Session, disk_mb: float, installation: Installation) -> None:
    tenant = session.tenant
    storage.check(tenant, usage.usage_of(tenant).storage_bytes, quotas.quota_of(tenant, installation))
    # It could not start again, and its disk cannot shrink.
    hosts = node.all_nodes() if session.in_bucket or not session.generation else [session.node]
    spare_mb = max((host.disk_free_mb for host in hosts), default=0) - settings.MIN_FREE_DISK_MB
    if "disk_mb" not in session.unenforced and disk_mb * METADATA_SHARE > spare_mb:
        raise _no_room("The host has too little disk free.")


def _no_room(why: str) -> TooMany:
    advice = "Nothing was changed. Try again later, suspend another session, or ask the operator."
    return TooMany(
        "no_room", f"There is no room for the larger session. {why} {advice}", retry_after_seconds=30
    )
