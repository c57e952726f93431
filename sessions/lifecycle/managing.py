"""Making a session, changing its settings, and saying how it is doing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID, uuid4

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet, TextField
from django.db.models.fields.json import KeyTextTransform
from django.db.models.functions import Cast
from django.utils import timezone
from msgspec import to_builtins

from runtimes.protocol.lifecycle import HoldAwake, Status
from runtimes.protocol.specs import host_memory_mb
from sessions import admission
from sessions.capacity import placement, usage
from sessions.capacity.host_state import Wait
from sessions.catalog import available, templates
from sessions.content.inputs import attach as attach_inputs
from sessions.core import access, audit, hooks, locks, validation
from sessions.core.actors import Actor
from sessions.core.errors import Invalid, Unavailable
from sessions.core.fields import assign
from sessions.core.idempotency import Once, without_key
from sessions.egress import ceilings, grants, renewal
from sessions.egress.egress_rules import narrowed
from sessions.lifecycle import copies, operations, queue, revocations, spares
from sessions.lifecycle.orders import StoredOrder
from sessions.lifecycle.transitions import TRANSITION_DEADLINE, settle
from sessions.models import Checkpoint, Credential, Session, Tenant
from sessions.nodes import node
from sessions.nodes.loss import Loss
from sessions.nodes.node import node_of

_CHECKS: dict[str, Any] = {
    "name": validation.name,
    "labels": validation.labels,
    "idle_seconds": lambda value: validation.seconds("idle_seconds", value),
    "max_awake_seconds": lambda value: validation.seconds("max_awake_seconds", value),
    "expires_at": lambda value: validation.future("expires_at", value),
}


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    """None puts a setting back to its default."""
    defaults = {"name": "", "labels": {}, "idle_seconds": settings.IDLE_SECONDS}
    return {
        name: defaults.get(name) if value is None else _CHECKS[name](value) for name, value in fields.items()
    }


def create_session(
    tenant: Tenant,
    *,
    actor: Actor,
    once: Once | None = None,
    wait_seconds: float = operations.WAIT_SECONDS,
    **fields: Any,
) -> Session:
    """Make and start a session that the actor owns. It takes the arguments of `prepare_session`."""
    create = prepare_session(tenant, actor=actor, **fields)
    session, _ = (once or without_key(actor)).make(Session, create)
    renewal.renew_before_waking(session)
    settle(session, wait_seconds, queue_seconds=wait_seconds)
    return session


def find_or_create(tenant: Tenant, name: str, *, actor: Actor, **fields: Any) -> tuple[Session, bool]:
    """The actor's own session of that name, and whether it is new."""
    usable = access.sessions_for(actor).exclude(state__in=(Session.State.STOPPING, Session.State.ENDED))
    named = usable.filter(tenant=tenant, owner=actor.user, name=validation.name(name)).order_by("-created_at")
    if found := named.first():
        return found, False
    create = prepare_session(tenant, actor=actor, name=name, **fields)
    with transaction.atomic():
        # Or two calls at once would each make one.
        locks.hold(locks.request(f"session {tenant.pk} {actor.name} {name}"))
        if found := named.first():
            return found, False
        session = create()
    renewal.renew_before_waking(session)
    settle(session, operations.WAIT_SECONDS, queue_seconds=operations.WAIT_SECONDS)
    return session, True


def prepare_session(
    tenant: Tenant,
    *,
    actor: Actor,
    name: str | None = None,
    image: str | None = None,
    runtime_class: str | None = None,
    limits: dict[str, float] | None = None,
    idle_seconds: int | None = None,
    max_awake_seconds: int | None = None,
    expires_at: datetime | None = None,
    env: dict[str, str] | None = None,
    labels: dict[str, str] | None = None,
    credentials: list[str] | None = None,
    egress: list[str] | None = None,
    inputs: list[str] | None = None,
    priority: str = Session.Priority.INTERACTIVE,
    checkpoint: Checkpoint | None = None,
    template: str | None = None,
) -> Callable[..., Session]:
    """Asks the node what it offers, and returns the part that must run in a transaction.

    The caller has checked that the actor may use `checkpoint`. `template` is a name or an id.
    """
    owner, offered, likely_node = actor.user, available.current(), placement.likely_node(checkpoint)
    assert owner is not None
    if priority not in Session.Priority.values:
        raise Invalid("priority", "Choose interactive or batch.")
    if checkpoint and template:
        raise Invalid("template", "Give either `checkpoint` or `template`.")

    def from_an_image() -> dict[str, Any]:
        chosen_image, sized = offered.image(image, tenant), available.complete_limits(limits or {})
        chosen_class = offered.runtime_class(
            runtime_class or next(iter(available.classes_open_to(tenant.runtime_classes)), None)
        )
        admission.admit(tenant, owner, chosen_class.name)
        of_its_class, build = chosen_class.for_a_session(), offered.build(chosen_class.driver)
        admission.require_unrevoked(chosen_image, build, offered)
        available.require_compatible(chosen_image, chosen_class)
        return of_its_class | {
            "image": chosen_image.name,
            "image_digest": chosen_image.digest,
            "runtime_build": build.digest,
            "egress": narrowed(tenant, egress),
            "limits": sized,
            "env": validation.env(env or {}),
        }

    def create(key: UUID | None = None, inherited: dict[str, Credential] | None = None) -> Session:
        """A fork chooses its copies' ids, and may pass on credentials in place of naming them."""
        locks.hold(locks.tenant(tenant.pk, shared=True))
        chosen = None if template is None else templates.to_start(actor, tenant, template)
        if source := chosen.checkpoint if chosen else checkpoint:
            asked = copies.Asked(image, runtime_class, limits or {}, env or {}, narrowed(tenant, egress))
            fields = copies.fields_from(source, tenant, offered, asked, actor=actor)
        else:
            fields = from_an_image()
        sized, granted = fields["limits"], credentials or list(inherited or ())
        times = {
            "idle_seconds": idle_seconds,
            "max_awake_seconds": max_awake_seconds,
            "expires_at": expires_at,
        }
        session = Session(
            id=key or uuid4(),
            tenant=tenant,
            owner=owner,
            node_id=likely_node,
            template=chosen.name if chosen else "",
            priority=priority,
            cpus=sized["cpus"],
            memory_mb=int(sized["memory_mb"]),
            host_memory_mb=host_memory_mb(int(sized["memory_mb"]), fields["runtime"]["overhead_mb"]),
            gpus=int(sized["gpus"]),
            charged=True,
            admitted_at=timezone.now(),
            order=to_builtins(StoredOrder("launch")),
            changed_at=timezone.now(),
            deadline=timezone.now() + TRANSITION_DEADLINE,
            **fields,
            **_checked({"name": name, "labels": labels, **times}),
        )
        available.require_gpus(session, session.gpus)
        if source:
            session.order = to_builtins(copies.first_order(session, offered))
        locks.hold(locks.session_count(tenant.pk))
        if isinstance(placed := queue.apply(session, likely_node, usage.usage_of(tenant)), Wait):
            session.state, session.charged, session.deadline = Session.State.QUEUED, False, None
            session.generation = session.operation = 0
        else:
            session.node_id = placed
            if not source:
                spares.claim(session, has_inputs=bool(inputs))
        session.save(force_insert=True)
        if granted:
            grants.set_grants(session, granted, actor=actor, inherited=inherited)
        if inputs:
            attach_inputs(session, inputs, actor=actor)
        event_detail: dict[str, Any] = {
            "inputs": inputs or [],
            "limits": session.limits,
            "credentials": granted,
            "egress": session.egress,
            **({"checkpoint": str(checkpoint.id)} if checkpoint else {}),
            **({"template": str(chosen.id), "template_name": chosen.name} if chosen else {}),
        }
        audit.record("session_created", session, actor=actor, image=session.image, **event_detail)
        if isinstance(placed, Wait):
            queue.join(session, placed, actor=actor)
        return session

    return create


@transaction.atomic
def change_session(session: Session, *, actor: Actor, **requested: Any) -> Session:
    """Takes name, labels, idle_seconds, max_awake_seconds, expires_at, credentials and egress."""
    locks.hold(locks.tenant(session.tenant_id, shared=True), locks.session(session.pk))
    operations.require_not_ended(session)
    authority = {name: requested.pop(name) for name in ("credentials", "egress") if name in requested}
    changes = _checked(requested)
    if "egress" in authority:
        changes |= ceilings.changes_for(session, narrowed(session.tenant, authority["egress"]), actor=actor)
    if "credentials" in authority:
        grants.set_grants(session, authority["credentials"] or [], actor=actor)
    Session.objects.filter(pk=session.pk).update(**changes)
    assign(session, changes)
    event_detail = authority | {
        name: str(value) if isinstance(value, datetime) else value
        for name, value in changes.items()
        if name != "egress_ceiling"
    }
    if event_detail:
        event = audit.record("session_changed", session, actor=actor, **event_detail)
        if authority:
            hooks.announce_authority(event)
    return session


def hold_session(session: Session, seconds: int, *, actor: Actor) -> Session:
    """Keep it awake for that long from now, waking it if need be. Zero lifts the hold."""
    operations.require_not_ended(session)
    until = (
        timezone.now() + timedelta(seconds=seconds)
        if validation.seconds("seconds", seconds, least=0)
        else None
    )
    if until:
        operations.while_awake(
            session, lambda: node_of(session).call(HoldAwake(session.id, until.timestamp())), actor=actor
        )
    elif not session.in_bucket:
        with suppress(node.NotRunning):
            node_of(session).call(HoldAwake(session.id, until=0))
    with transaction.atomic():
        Session.objects.filter(pk=session.pk).update(hold_until=until)
        session.hold_until = until
        audit.record("session_held", session, actor=actor, seconds=seconds)
    return session


def matching(
    sessions: QuerySet[Session], *, states: list[str], labels: list[str], name: str | None = None
) -> QuerySet[Session]:
    """A label is `key=value`, or `key` for any value."""
    if unknown := set(states) - set(Session.State.values):
        raise Invalid("state", f"{min(unknown)!r} is not one of: {', '.join(Session.State.values)}.")
    if len(labels) > validation.MAX_LABELS:
        raise Invalid("label", f"Give at most {validation.MAX_LABELS}.")
    if states:
        sessions = sessions.filter(state__in=states)
    for number, label in enumerate(labels):
        key, exact, value = label.partition("=")
        sessions = sessions.filter(labels__has_key=validation.label_key(key, "label"))
        if exact:
            text = Cast(KeyTextTransform(key, "labels"), TextField())
            sessions = sessions.alias(**{f"label_{number}": text}).filter(**{f"label_{number}": value})
    return sessions if name is None else sessions.filter(name=name)


@dataclass(frozen=True)
class LiveState:
    """What a session's row does not say: the node's view of one that runs, or the place of one that waits."""

    awake_because: list[str] = field(default_factory=list)
    suspends_at: datetime | None = None
    frozen: bool = False
    memory_bytes: int | None = None
    place: queue.Place | None = None
    revocation: revocations.Revocation | None = None
    node_lost: Loss | None = None


def live_states(sessions: list[Session]) -> list[LiveState]:
    """Also brings each session up to date. With the node down, they stay as last recorded."""
    reachable = set(node.reachable_names())
    try:
        statuses = operations.refresh([each for each in sessions if each.node_id in reachable])
    except Unavailable:
        statuses = {}
    waits = any(session.state == Session.State.QUEUED or session.awaits_thaw for session in sessions)
    places = queue.places() if waits else {}
    revoked, losses = revocations.of(sessions), node.losses_of(sessions)
    return [
        replace(
            _live_state(each, statuses.get(each.id), places.get(each.pk)),
            revocation=revoked.get(each.pk),
            node_lost=losses.get(each.pk),
        )
        for each in sessions
    ]


def _live_state(session: Session, status: Status | None, place: queue.Place | None) -> LiveState:
    if session.state == Session.State.QUEUED:
        # With no place, it was given capacity a moment ago.
        return LiveState(place=place or queue.Place(1, session.reason, "turn", session.reason_detail))
    if session.state != Session.State.RUNNING or not (status and (running := status.running)):
        return LiveState()
    if session.awaits_thaw:
        return LiveState(frozen=running.frozen, memory_bytes=running.memory_bytes, place=place)
    reasons = running.awake_because + (["snapshot_failed"] if session.snapshot_error else [])
    idle_at = timezone.now() + timedelta(seconds=max(0, session.idle_seconds - running.quiet_seconds))
    return LiveState(reasons, None if reasons else idle_at, running.frozen, running.memory_bytes)
