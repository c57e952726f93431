"""What the host can run, how much of that is in use, and whether the node and the worker are well."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Count, Min, Q, Sum
from django.db.models.functions import Coalesce
from django.utils import timezone
from msgspec import structs

from runtimes import drivers
from runtimes.protocol.node import GetHost
from sessions.capacity import quotas, spare_demand
from sessions.core import access, audit, hooks
from sessions.core.actors import Actor
from sessions.core.errors import Unavailable
from sessions.core.fields import assign
from sessions.models import Installation, Node, Session, Spare
from sessions.nodes import node
from sessions.nodes.node import node_named

# A quiet session is frozen and uses none, so CPUs can be promised many times over. Memory cannot.
CPUS_PER_CORE = 8
# Left to Stockade itself and to the system.
SPARE_MEMORY_SHARE, MIN_SPARE_MEMORY_MB = 0.1, 512
# Smaller changes of the free space are not worth a write.
DISK_STEP_MB = 64
WORKER_LATE_AFTER = timedelta(seconds=20)
RANGES = {"max_running": (1, 100_000), "cpus": (0.1, 1_000_000), "memory_mb": (128, 10**10)}


@dataclass(frozen=True)
class Amounts:
    max_running: int
    cpus: float
    memory_mb: int


@dataclass(frozen=True)
class Report:
    limits: Amounts
    # What the limits would be without the operator's own values, which are in `overrides`.
    defaults: Amounts
    overrides: dict[str, float]
    running: int
    cpus: float
    # With each runtime's overhead. As much disk is kept free for their snapshots.
    memory_mb: int
    queued: int
    oldest_queued_at: datetime | None
    quarantined: int
    spares: int
    spares_wanted: int
    host_cores: int
    host_memory_mb: int
    disk_mb: int
    disk_free_mb: int
    node_healthy: bool
    node_error: str | None
    worker_healthy: bool
    worker_seen_at: datetime | None


def observe() -> Node:
    """Take in the node's figures, so that admission can read them inside its transaction."""
    row = node.local_node()
    host = structs.asdict(node_named(row.name).call(GetHost(), timeout=5))
    if any(
        abs(value - getattr(row, name)) >= (DISK_STEP_MB if "disk" in name else 1)
        for name, value in host.items()
    ):
        Node.objects.filter(pk=row.pk).update(**host)
        assign(row, host)
    return row


def defaults_on(host: Node) -> Amounts:
    if not drivers.use_host_capacity():
        # Its scheduler knows what fits, and this host runs none of it.
        most = {
            name: settings.MAX_LIMITS[name] * settings.CAPACITY["max_running"]
            for name in ("cpus", "memory_mb")
        }
        return Amounts(
            settings.CAPACITY["max_running"],
            settings.CAPACITY["cpus"] or most["cpus"],
            settings.CAPACITY["memory_mb"] or 2 * most["memory_mb"],
        )
    spare_mb = max(MIN_SPARE_MEMORY_MB, int(host.memory_mb * SPARE_MEMORY_SHARE))
    return Amounts(
        settings.CAPACITY["max_running"],
        settings.CAPACITY["cpus"] or max(1, host.cores) * CPUS_PER_CORE,
        settings.CAPACITY["memory_mb"] or max(1, host.memory_mb - spare_mb),
    )


def limits_on(host: Node, installation: Installation) -> Amounts:
    return Amounts(**vars(defaults_on(host)) | installation.capacity)


def report() -> Report:
    """It answers when the node does not, with the figures last seen."""
    try:
        host, node_error = observe(), None
    except Unavailable as refusal:
        host, node_error = Node.objects.get(name=node.LOCAL), refusal.detail
    installation, sessions = Installation.current(), Session.objects
    held = sessions.filter(charged=True).aggregate(
        running=Count("pk", filter=Q(frozen_mb=None)),
        held_cpus=Sum("cpus", filter=Q(frozen_mb=None), default=0),
        held_mb=Sum(Coalesce("frozen_mb", "host_memory_mb"), default=0),
    )
    waiting = sessions.filter(state=Session.State.QUEUED).aggregate(
        queued=Count("pk"), oldest_queued_at=Min("changed_at")
    )
    seen_at = installation.worker_seen_at
    return Report(
        limits=limits_on(host, installation),
        defaults=defaults_on(host),
        overrides=installation.capacity,
        running=held["running"],
        cpus=round(held["held_cpus"], 3),
        memory_mb=held["held_mb"],
        **waiting,
        quarantined=sessions.filter(state=Session.State.QUARANTINED).count(),
        spares=Spare.objects.filter(state=Spare.State.READY).count(),
        spares_wanted=len(spare_demand.wanted()),
        host_cores=host.cores,
        host_memory_mb=host.memory_mb,
        disk_mb=host.disk_mb,
        disk_free_mb=host.disk_free_mb,
        node_healthy=node_error is None,
        node_error=node_error,
        worker_healthy=seen_at is not None and timezone.now() - seen_at < WORKER_LATE_AFTER,
        worker_seen_at=seen_at,
    )


@transaction.atomic
def change_capacity(changes: quotas.Changes, *, actor: Actor) -> None:
    """Takes max_running, cpus and memory_mb. Lowering one stops nothing that runs."""
    access.require_operator(actor)
    installation = Installation.locked()
    if (changed := quotas.merged(installation.capacity, changes, "", RANGES)) != installation.capacity:
        Installation.objects.update(capacity=changed)
        audit.record("capacity_changed", None, actor=actor, **dict[str, Any](changes))
        hooks.announce_room()


def note_worker() -> None:
    Installation.objects.filter(pk=Installation.current().pk).update(worker_seen_at=timezone.now())
