"""Keeps sandboxes booted for the new sessions that are expected. They use only capacity that is free."""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from functools import cache, reduce
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from msgspec import json

from runtimes.drivers import DRIVERS, fixed_at_boot
from runtimes.protocol.lifecycle import BootSpare, EraseSpare, ListSpares
from runtimes.protocol.specs import host_memory_mb
from sessions import admission
from sessions.capacity import answering, host_capacity, placement, queue_state, spare_demand
from sessions.capacity.host_state import NOTHING, Resources
from sessions.capacity.spare_demand import Kind
from sessions.catalog import available
from sessions.core import locks, sql
from sessions.core.errors import Refusal, Unavailable
from sessions.models import Installation, Node, Session, Spare
from sessions.nodes import node
from sessions.nodes.node import node_named
from sessions.stored import images

State = Spare.State

# So that one is not booted while the session that took the last is getting its first answer.
BOOT_DELAY = timedelta(seconds=0.5)
BOOT_SECONDS = 300
# How often to see whether the plan has changed by itself, and how long to wait after a failure.
REVIEW_SECONDS = 10

log = logging.getLogger(__name__)
_background = answering.SlowWork("spares")


@dataclass
class _Progress:
    """Of one node's spares."""

    review_at: float = 0
    retry_at: float = 0
    # The spares and the latest session, when the plan was last seen to be met.
    reviewed: object = None
    # By fingerprint, the kinds that would not boot, and when to try each again.
    failed: dict[str, float] = field(default_factory=dict)


_progress: dict[str, _Progress] = defaultdict(_Progress)


def _all(name: str) -> list[Spare]:
    return list(Spare.objects.filter(node=name).order_by("created_at"))


def _fingerprint(session: Session, host: Node | None = None) -> str:
    made_with: list[object] = [fixed_at_boot(session.spec), session.runtime_build]
    if settings.HAS_BUCKET:
        # A sandbox boots on its own node's current build.
        made_with += (host or session.node).builds.get(session.spec.driver, [])[:1]
    return hashlib.sha256(json.encode(made_with, order="sorted")).hexdigest()


def claim(session: Session, *, has_inputs: bool) -> None:
    """Give a new session a spare's id. Its node has been chosen, in the transaction that saves it."""
    if not settings.SPARES or (has_inputs and not DRIVERS[session.spec.driver].mounts_input):
        return
    ready = Spare.objects.filter(node=session.node_id, state=State.READY, fit=_fingerprint(session))
    if spare := ready.order_by("created_at").first():
        session.id = spare.id
        spare.delete()


def _size(of: Session | Spare) -> Resources:
    return Resources(1, of.cpus, 0, of.host_memory_mb)


def _held(host: Node) -> Resources:
    return host_capacity.use_by_node(host.name)[0].get(host.name, NOTHING)


def _capacity(host: Node) -> Resources:
    return placement.capacity_of(host, Installation.current())


def _has_room(host: Node, spares: Iterable[Session | Spare]) -> bool:
    """For these, beside the sessions that are charged."""
    return not reduce(Resources.plus, map(_size, spares), _held(host)).past(_capacity(host))


def _machine_is_awaited() -> bool:
    return any(DRIVERS[name].awaits_placement for name in settings.RUNTIMES) and bool(
        queue_state.awaiting_machines()
    )


def evict_excess(name: str) -> None:
    """Before a launch, which then never shares its capacity with a spare. Raises if one cannot be erased."""
    while kept := _all(name):
        if (
            _has_room(sql.objects(Node, "WHERE name = %(name)s", name=name)[0], kept)
            and not _machine_is_awaited()
        ):
            return
        _erase(kept[-1])


def _erase(spare: Spare) -> None:
    # Whoever changes the row first has it: this, or a session that claims it.
    with transaction.atomic():
        locks.hold(locks.ADMISSION)
        ours = Spare.objects.filter(pk=spare.pk).update(state=State.ERASING)
    if ours:
        node_named(spare.node_id).call(EraseSpare(spare.id))
        Spare.objects.filter(pk=spare.pk).delete()


def _session_of(kind: Kind, offered: available.Catalog) -> Session | None:
    """As one of that kind would be made now, if it could be."""
    try:
        image, chosen = offered.image(kind.image), offered.runtime_class(kind.runtime_class)
        fields, build = chosen.for_a_session(), offered.build(chosen.driver)
        admission.require_unrevoked(image, build, offered)
    except Refusal:
        return None
    if not image.digest:
        return None
    return Session(
        image=image.name,
        image_digest=image.digest,
        runtime_build=build.digest,
        limits=asdict(kind.limits),
        cpus=kind.limits.cpus,
        host_memory_mb=host_memory_mb(kind.limits.memory_mb, chosen.overhead_mb),
        **fields,
    )


def _wanted() -> list[Session | None]:
    """A model of each spare that a node should keep, the most needed first."""
    kinds, offered = spare_demand.wanted(), available.current()
    models = {kind: _session_of(kind, offered) for kind in set(kinds)}
    return [models[kind] for kind in kinds]


def _plan(host: Node, wanted: list[Session | None]) -> list[Session]:
    planned: list[Session] = []
    held, most = _held(host), _capacity(host)
    for number, model in enumerate(wanted):
        if model and (not settings.HAS_BUCKET or host.classes.get(model.runtime_class) == ""):
            # Half of what is free stays so, or one tenant's spares would be in the way of another's start.
            doubled = 2 * [_size(each) for each in (*planned, model)]
            if number < settings.SPARES or not reduce(Resources.plus, doubled, held).past(most):
                planned.append(model)
    return planned


def replenish() -> None:
    if settings.SPARES or Spare.objects.exists():
        # Once for all the nodes, and only if one of them needs it.
        wanted, last_created_at = cache(_wanted), _last_created_at()
        _background.start(node.reachable_names(), lambda name: _replenish(name, wanted, last_created_at))


def _replenish(
    name: str, wanted: Callable[[], list[Session | None]], last_created_at: datetime | None
) -> None:
    progress, kept, now = _progress[name], _all(name), time.monotonic()
    if not (kept or settings.SPARES) or now < progress.retry_at:
        return
    try:
        there = node_named(name).call(ListSpares())
        seen = ([(row.id, row.state, row.id in there) for row in kept], last_created_at)
        if seen == progress.reviewed and now < progress.review_at and not _machine_is_awaited():
            return
        if (host := Node.objects.filter(name=name).first()) is None:
            return
        planned = _plan(host, wanted()) if host.state == Node.State.READY else []
        missing = _keep_only(host, planned, kept, there)
        evict_excess(name)
        progress.review_at, progress.reviewed = now + REVIEW_SECONDS, None if missing else seen
        progress.failed = {fit: until for fit, until in progress.failed.items() if until > now}
        for model in missing:
            if _fingerprint(model, host) in progress.failed or not images.provide(name, model.image_digest):
                continue
            if not (new := _reserve(host, model, most=len(planned))):
                break
            _boot(new, model)
    except Unavailable:
        return
    except Refusal as refusal:
        progress.retry_at = time.monotonic() + REVIEW_SECONDS
        log.warning("The spare sandboxes of node %s could not be kept up: %s", name, refusal.detail)


def _keep_only(host: Node, planned: list[Session], kept: list[Spare], there: list[UUID]) -> list[Session]:
    """Erases the others, and returns those of the plan that have no spare."""
    usable = [
        row for row in kept if row.state == State.BOOTING or (row.state == State.READY and row.id in there)
    ]
    matched, missing = {}, []
    for model in planned:
        fit = _fingerprint(model, host)
        if row := next((each for each in usable if each.fit == fit and each not in matched), None):
            matched[row] = model
        else:
            missing.append(model)
    for row in kept:
        if row not in matched:
            _erase(row)
        elif row.state == State.BOOTING:
            _boot(row, matched[row])
    return missing


def _last_created_at() -> datetime | None:
    return Session.objects.order_by("created_at").values_list("created_at", flat=True).last()


def _reserve(host: Node, model: Session, most: int) -> Spare | None:
    unsettled = host.sessions.filter(
        state__in=(Session.State.QUEUED, Session.State.STARTING, Session.State.RESUMING)
    ).exclude(Session.AWAITS_IMAGE | Q(reason="no_node"))
    just_made = host.sessions.filter(created_at__gt=timezone.now() - BOOT_DELAY)
    if unsettled.exists() or just_made.exists():
        return None
    host_capacity.observe(host)
    with transaction.atomic():
        locks.hold(locks.ADMISSION)
        kept = _all(host.name)
        # With capacity left for one more, or the next session that it does not fit would only erase it.
        roomy = _has_room(host, [*kept, model, model]) and host.disk_free_mb > settings.MIN_FREE_DISK_MB
        # Another worker may be filling the pool too.
        if roomy and len(kept) < most and Node.objects.filter(Node.ACCEPTS_SESSIONS, pk=host.pk).exists():
            size = {"cpus": model.cpus, "host_memory_mb": model.host_memory_mb}
            return host.spares.create(fit=_fingerprint(model, host), **size)
    return None


def _boot(spare: Spare, model: Session) -> None:
    try:
        node_named(spare.node_id).call(BootSpare(spare.id, model.spec), timeout=BOOT_SECONDS)
    except Unavailable:
        raise
    except Refusal as refusal:
        log.warning("A spare sandbox could not be prepared: %s", refusal.detail)
        # For this kind alone, or one tenant's limits could keep everyone's spares from booting.
        _progress[spare.node_id].failed[spare.fit] = time.monotonic() + REVIEW_SECONDS
        _erase(spare)
    else:
        Spare.objects.filter(pk=spare.pk, state=State.BOOTING).update(state=State.READY)
