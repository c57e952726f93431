"""Keeps sandboxes booted for the new sessions that are expected. They use only capacity that is free."""

import hashlib
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime, timedelta
from functools import reduce
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.utils import timezone
from msgspec import json

from runtimes.drivers import DRIVERS, fixed_at_boot
from runtimes.protocol.lifecycle import BootSpare, EraseSpare, ListSpares
from runtimes.protocol.specs import host_memory_mb
from sessions import admission
from sessions.capacity import host_capacity, queue_state, spare_demand
from sessions.capacity.host_state import Resources
from sessions.capacity.spare_demand import Kind
from sessions.catalog import available
from sessions.core import locks
from sessions.core.errors import Refusal, Unavailable
from sessions.models import Installation, Session, Spare
from sessions.nodes import node
from sessions.nodes.node import LOCAL, node_named

State = Spare.State

# So that one is not booted while the session that took the last is getting its first answer.
BOOT_DELAY = timedelta(seconds=0.5)
BOOT_SECONDS = 300
# How often to see whether the plan has changed by itself, and how long to wait after a failure.
REVIEW_SECONDS = 10

log = logging.getLogger(__name__)
_review_at = _retry_at = 0.0
# The spares and the latest session, when the plan was last seen to be met.
_reviewed: object = None
# By fingerprint, the kinds that would not boot, and when to try each again.
_failed: dict[str, float] = {}


def _all() -> list[Spare]:
    return list(Spare.objects.order_by("created_at"))


def _fingerprint(session: Session) -> str:
    made_with = [fixed_at_boot(session.spec), session.runtime_build]
    return hashlib.sha256(json.encode(made_with, order="sorted")).hexdigest()


def claim(session: Session, *, has_inputs: bool) -> None:
    """Give a new session a spare's id. The transaction that saves the session must hold the installation."""
    if not settings.SPARES or (has_inputs and not DRIVERS[session.spec.driver].mounts_input):
        return
    ready = Spare.objects.filter(state=State.READY, fit=_fingerprint(session))
    if spare := ready.order_by("created_at").first():
        session.id = spare.id
        spare.delete()


def _size(of: Session | Spare) -> Resources:
    return Resources(1, of.cpus, 0, of.host_memory_mb)


def _held() -> Resources:
    return reduce(Resources.plus, queue_state.held().values(), Resources())


def _capacity() -> Resources:
    most = host_capacity.limits_on(node.local_node(), Installation.current())
    return Resources(most.max_running, most.cpus, math.inf, most.memory_mb)


def _has_room(spares: Iterable[Session | Spare]) -> bool:
    """For these, beside the sessions that are charged."""
    return not reduce(Resources.plus, map(_size, spares), _held()).past(_capacity())


def _machine_is_awaited() -> bool:
    return any(DRIVERS[name].awaits_placement for name in settings.RUNTIMES) and bool(
        queue_state.awaiting_machines()
    )


def evict_excess() -> None:
    """Before a launch, which then never shares its capacity with a spare. Raises if one cannot be erased."""
    while (kept := _all()) and (not _has_room(kept) or _machine_is_awaited()):
        _erase(kept[-1])


def _erase(spare: Spare) -> None:
    # Whoever changes the row first has it: this, or a session that claims it.
    with transaction.atomic():
        locks.hold(locks.ADMISSION)
        ours = Spare.objects.filter(pk=spare.pk).update(state=State.ERASING)
    if ours:
        node_named(LOCAL).call(EraseSpare(spare.id))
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


def _plan() -> list[Session]:
    """A model of each spare to keep, the most needed first."""
    kinds, offered = spare_demand.wanted(), available.current()
    models = {kind: _session_of(kind, offered) for kind in set(kinds)}
    planned: list[Session] = []
    held, most = _held(), _capacity()
    for number, kind in enumerate(kinds):
        if model := models[kind]:
            # Half of what is free stays so, or one tenant's spares would be in the way of another's start.
            doubled = 2 * [_size(each) for each in (*planned, model)]
            if number < settings.SPARES or not reduce(Resources.plus, doubled, held).past(most):
                planned.append(model)
    return planned


def replenish() -> None:
    global _review_at, _retry_at, _reviewed, _failed
    kept, now = _all(), time.monotonic()
    if not (kept or settings.SPARES) or now < _retry_at:
        return
    try:
        there = node_named(LOCAL).call(ListSpares())
        seen = ([(row.id, row.state, row.id in there) for row in kept], _last_created_at())
        if seen == _reviewed and now < _review_at and not _machine_is_awaited():
            return
        planned = _plan()
        missing = _keep_only(planned, kept, there)
        evict_excess()
        _review_at, _reviewed = now + REVIEW_SECONDS, None if missing else seen
        _failed = {fit: until for fit, until in _failed.items() if until > now}
        for model in missing:
            if _fingerprint(model) in _failed:
                continue
            if not (new := _reserve(model, most=len(planned))):
                break
            _boot(new, model)
    except Unavailable:
        return
    except Refusal as refusal:
        _retry_at = time.monotonic() + REVIEW_SECONDS
        log.warning("A spare sandbox could not be erased: %s", refusal.detail)


def _keep_only(planned: list[Session], kept: list[Spare], there: list[UUID]) -> list[Session]:
    """Erases the others, and returns those of the plan that have no spare."""
    usable = [
        row for row in kept if row.state == State.BOOTING or (row.state == State.READY and row.id in there)
    ]
    matched, missing = {}, []
    for model in planned:
        fit = _fingerprint(model)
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


def _reserve(model: Session, most: int) -> Spare | None:
    unsettled = Session.objects.filter(
        state__in=(Session.State.QUEUED, Session.State.STARTING, Session.State.RESUMING)
    ).exclude(Session.AWAITS_IMAGE)
    just_made = Session.objects.filter(created_at__gt=timezone.now() - BOOT_DELAY)
    if unsettled.exists() or just_made.exists():
        return None
    host = host_capacity.observe()
    with transaction.atomic():
        locks.hold(locks.ADMISSION)
        # With capacity left for one more, or the next session that it does not fit would only erase it.
        roomy = _has_room([*_all(), model, model]) and host.disk_free_mb > settings.MIN_FREE_DISK_MB
        # Another worker may be filling the pool too.
        if roomy and Spare.objects.count() < most:
            return Spare.objects.create(
                fit=_fingerprint(model), cpus=model.cpus, host_memory_mb=model.host_memory_mb
            )
    return None


def _boot(spare: Spare, model: Session) -> None:
    try:
        node_named(LOCAL).call(BootSpare(spare.id, model.spec), timeout=BOOT_SECONDS)
    except Unavailable:
        raise
    except Refusal as refusal:
        log.warning("A spare sandbox could not be prepared: %s", refusal.detail)
        # For this kind alone, or one tenant's limits could keep everyone's spares from booting.
        _failed[spare.fit] = time.monotonic() + REVIEW_SECONDS
        _erase(spare)
    else:
        Spare.objects.filter(pk=spare.pk, state=State.BOOTING).update(state=State.READY)
