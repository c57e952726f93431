"""Keeps a few sandboxes booted for new default sessions. They use only capacity that is free."""

import hashlib
import json
import logging
import math
import time
from datetime import timedelta
from functools import reduce

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from runtimes.protocol.lifecycle import BootSpare, EraseSpare, ListSpares
from runtimes.protocol.specs import host_memory_mb
from sessions import admission
from sessions.capacity import host_capacity, queue_state
from sessions.capacity.host_state import Resources
from sessions.catalog import available
from sessions.core.errors import Refusal, Unavailable
from sessions.models import Installation, Session, Spare
from sessions.nodes import node
from sessions.nodes.node import LOCAL, node_named

State = Spare.State

# So that one is not booted while the session that took the last is getting its first answer.
BOOT_DELAY = timedelta(seconds=0.5)
BOOT_SECONDS = 300
# How often to see whether the usual kind has changed, and how long to wait after a failure.
REVIEW_SECONDS = 10

log = logging.getLogger(__name__)
_review_at = _retry_at = 0.0


def _all() -> list[Spare]:
    return list(Spare.objects.order_by("created_at"))


def _fingerprint(session: Session) -> str:
    made_with = [session.image, session.image_digest, session.runtime_build, session.runtime]
    limits = {name: float(value) for name, value in session.limits.items()}
    return hashlib.sha256(json.dumps([made_with, limits], sort_keys=True).encode()).hexdigest()


def claim(session: Session) -> None:
    """Give a new session a spare's id. The transaction that saves the session must hold the installation."""
    fit = _fingerprint(session)
    if spare := next((each for each in _all() if (each.state, each.fit) == (State.READY, fit)), None):
        session.id = spare.id
        spare.delete()


def _has_room(more: Resources) -> bool:
    """For the sessions that are charged, the spares, and this much more."""
    sizes = (
        *queue_state.held().values(),
        *(Resources(1, each.cpus, 0, each.host_memory_mb) for each in _all()),
    )
    most = host_capacity.limits_on(node.local_node(), Installation.current())
    return not reduce(Resources.plus, sizes, more).past(
        Resources(most.max_running, most.cpus, math.inf, most.memory_mb)
    )


def evict_excess() -> None:
    """Before a launch, which then never shares its capacity with a spare. Raises if one cannot be erased."""
    while (kept := _all()) and (not _has_room(Resources()) or queue_state.awaiting_machines()):
        _erase(kept[-1])


def _erase(spare: Spare) -> None:
    # Whoever changes the row first has it: this, or a session that claims it.
    with transaction.atomic():
        Installation.locked()
        ours = Spare.objects.filter(pk=spare.pk).update(state=State.ERASING)
    if ours:
        node_named(LOCAL).call(EraseSpare(spare.id))
        Spare.objects.filter(pk=spare.pk).delete()


def _default_session() -> Session | None:
    offered, limits = available.current(), available.default_limits()
    try:
        image, chosen = offered.image(None), offered.runtime_class(None)
        fields, build = chosen.for_a_session(), offered.build(chosen.driver)
        admission.require_unrevoked(image, build, offered)
    except Refusal:
        return None
    return Session(
        image=image.name,
        image_digest=image.digest,
        runtime_build=build.digest,
        limits=limits,
        cpus=limits["cpus"],
        host_memory_mb=host_memory_mb(int(limits["memory_mb"]), chosen.overhead_mb),
        **fields,
    )


def replenish() -> None:
    global _review_at, _retry_at
    kept, now = _all(), time.monotonic()
    if not (kept or settings.SPARES) or now < _retry_at:
        return
    try:
        there = node_named(LOCAL).call(ListSpares())
        whole = len(kept) == settings.SPARES and all(
            row.state == State.READY and row.id in there for row in kept
        )
        if whole and now < _review_at and not queue_state.awaiting_machines():
            return
        _review_at, usual = now + REVIEW_SECONDS, _default_session()
        for number, row in enumerate(kept):
            lost = row.state == State.READY and row.id not in there
            if (
                lost
                or row.state == State.ERASING
                or not usual
                or row.fit != _fingerprint(usual)
                or number >= settings.SPARES
            ):
                _erase(row)
            elif row.state == State.BOOTING:
                _boot(row, usual)
        evict_excess()
        if usual and (new := _reserve(usual)):
            _boot(new, usual)
    except Unavailable:
        return
    except Refusal as refusal:
        _retry_at = time.monotonic() + REVIEW_SECONDS
        log.warning("A spare sandbox could not be prepared: %s", refusal.detail)


def _reserve(usual: Session) -> Spare | None:
    unsettled = Session.objects.filter(
        state__in=(Session.State.QUEUED, Session.State.STARTING, Session.State.RESUMING)
    ).exclude(Session.AWAITS_IMAGE)
    just_made = Session.objects.filter(created_at__gt=timezone.now() - BOOT_DELAY)
    if Spare.objects.count() >= settings.SPARES or unsettled.exists() or just_made.exists():
        return None
    host = host_capacity.observe()
    with transaction.atomic():
        Installation.locked()
        # With capacity left for one more, or the next session that it does not fit would only erase it.
        roomy = (
            _has_room(Resources(2, 2 * usual.cpus, 0, 2 * usual.host_memory_mb))
            and host.disk_free_mb > settings.MIN_FREE_DISK_MB
        )
        if roomy and Spare.objects.count() < settings.SPARES:
            return Spare.objects.create(
                fit=_fingerprint(usual), cpus=usual.cpus, host_memory_mb=usual.host_memory_mb
            )
    return None


def _boot(spare: Spare, usual: Session) -> None:
    node_named(LOCAL).call(BootSpare(spare.id, usual.spec), timeout=BOOT_SECONDS)
    Spare.objects.filter(pk=spare.pk, state=State.BOOTING).update(state=State.READY)
