"""What each node can run, how much of that is in use, and whether the nodes and the worker are well."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.conf import settings
from django.db import transaction
from django.db.models import Count, Min
from django.utils import timezone
from msgspec import structs

from runtimes import drivers
from runtimes.base.sizes import MIB
from runtimes.protocol.node import GetHost
from sessions.capacity import quotas, spare_demand
from sessions.capacity.host_state import NOTHING, Resources, total
from sessions.core import access, audit, hooks, locks, sql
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
# How long a node has to answer, and how long when a session is waiting and could go to another.
ANSWER_SECONDS, QUICK_SECONDS = 5, 2
WORKER_LATE_AFTER = timedelta(seconds=20)
RANGES = {"max_running": (1, 100_000), "cpus": (0.1, 1_000_000), "memory_mb": (128, 10**10)}

_USE = """
SELECT node_id, COUNT(*) FILTER (WHERE frozen_mb IS NULL), SUM(cpus) FILTER (WHERE frozen_mb IS NULL),
    SUM(COALESCE(frozen_mb, host_memory_mb)),
    SUM(volume_bytes + snapshot_bytes + output_bytes) FILTER (WHERE NOT on_node)
FROM sandboxes_session WHERE charged {only} GROUP BY node_id
"""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Amounts:
    max_running: int
    cpus: float
    memory_mb: int


class NodeReport(NamedTuple):
    node: Node
    limits: Amounts
    used: Amounts


@dataclass(frozen=True)
class Report:
    """The limits and the hosts' figures are summed over the nodes that accept sessions."""

    nodes: int
    limits: Amounts
    # What the largest node's limits would be without the operator's own values, which are in `overrides`.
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


def observe(row: Node, *, timeout: float = ANSWER_SECONDS) -> None:
    """Take in a node's figures, so that admission can read them inside its transaction."""
    try:
        host = structs.asdict(node_named(row.name).call(GetHost(), timeout=timeout))
    except Unavailable:
        if row.answers:
            note_silence(row.name)
        raise
    if not row.answers or any(
        abs(value - getattr(row, name)) >= DISK_STEP_MB if "disk" in name else value != getattr(row, name)
        for name, value in host.items()
    ):
        Node.objects.filter(pk=row.pk).update(**host, answers=True)
        assign(row, host | {"answers": True})


def note_silence(name: str) -> None:
    """In a pool it is given no sessions until it answers again."""
    if Node.objects.filter(pk=name, answers=True).update(answers=False) and settings.HAS_BUCKET:
        log.warning("The node %s does not answer, and is given no sessions until it does", name)


def measured(rows: Iterable[Node]) -> list[Node]:
    """Nothing is known of one that has never answered."""
    return [row for row in rows if row.memory_mb]


def shared(rows: Iterable[Node]) -> list[Node]:
    """Those whose capacity tenants share. If all are cordoned, their sessions still wake."""
    present = [row for row in measured(rows) if not row.lost_at]
    ready = [row for row in present if row.state == Node.State.READY]
    return ready or [row for row in present if row.state == Node.State.CORDONED]


def use_by_node(only: str = "") -> tuple[dict[str, Resources], dict[str, float]]:
    """What each node is charged, and the megabytes that it has yet to fetch."""
    used, fetching_mb = {}, {}
    statement = _USE.format(only="AND node_id = %(name)s" if only else "")
    for name, running, cpus, memory_mb, fetching in sql.rows(statement, name=only):
        used[name] = Resources(running, cpus or 0, host_memory_mb=int(memory_mb))
        fetching_mb[name] = int(fetching or 0) / MIB
    return used, fetching_mb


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


def _amounts(used: Resources) -> Amounts:
    return Amounts(int(used.running), round(used.cpus, 3), int(used.host_memory_mb))


def nodes_with_use(rows: Iterable[Node] | None = None) -> list[NodeReport]:
    """As last seen. It asks no node."""
    installation, (used, _) = Installation.current(), use_by_node()
    return [
        NodeReport(
            row,
            limits_on(row, installation) if row.memory_mb else _amounts(NOTHING),
            _amounts(used.get(row.name, NOTHING)),
        )
        for row in (node.all_nodes() if rows is None else rows)
    ]


def _health(rows: list[Node]) -> tuple[bool, str | None]:
    """Whether any node answers, and what is wrong. Of several none is asked, since one may be slow."""
    if len(rows) == 1 and not rows[0].lost_at:
        try:
            observe(rows[0])
        except Unavailable as refusal:
            return False, refusal.detail
    silent = [row.name for row in rows if row.lost_at or not row.answers]
    if not rows:
        return False, "There is no node."
    return len(silent) < len(rows), f"These nodes do not answer: {', '.join(silent)}." if silent else None


def report() -> Report:
    """It answers when the nodes do not, with the figures last seen."""
    rows, installation, sessions = node.all_nodes(), Installation.current(), Session.objects
    healthy, node_error = _health(rows)
    hosts = shared(rows) if settings.HAS_BUCKET else rows
    limits = [limits_on(host, installation) for host in hosts]
    present = {row.name for row in rows if not row.lost_at}
    held = _amounts(total(each for name, each in use_by_node()[0].items() if name in present))
    waiting = sessions.filter(state=Session.State.QUEUED).aggregate(
        queued=Count("pk"), oldest_queued_at=Min("changed_at")
    )
    seen_at = installation.worker_seen_at
    return Report(
        nodes=len(hosts),
        limits=_amounts(total(Resources(each.max_running, each.cpus, 0, each.memory_mb) for each in limits)),
        defaults=defaults_on(max(rows, key=lambda row: row.memory_mb, default=Node())),
        overrides=installation.capacity,
        running=held.max_running,
        cpus=held.cpus,
        memory_mb=held.memory_mb,
        **waiting,
        quarantined=sessions.filter(state=Session.State.QUARANTINED).count(),
        spares=Spare.objects.filter(state=Spare.State.READY, node__lost_at=None).count(),
        spares_wanted=len(spare_demand.wanted()) * len(hosts),
        host_cores=sum(host.cores for host in hosts),
        host_memory_mb=sum(host.memory_mb for host in hosts),
        disk_mb=sum(host.disk_mb for host in hosts),
        disk_free_mb=sum(host.disk_free_mb for host in hosts),
        node_healthy=healthy,
        node_error=node_error,
        worker_healthy=seen_at is not None and timezone.now() - seen_at < WORKER_LATE_AFTER,
        worker_seen_at=seen_at,
    )


@transaction.atomic
def change_capacity(changes: quotas.Changes, *, actor: Actor) -> None:
    """Takes max_running, cpus and memory_mb, for each node. Lowering one stops nothing that runs."""
    access.require_operator(actor)
    locks.hold(locks.ADMISSION)
    installation = Installation.current()
    if (changed := quotas.merged(installation.capacity, changes, "", RANGES)) != installation.capacity:
        Installation.objects.update(capacity=changed)
        audit.record("capacity_changed", None, actor=actor, **dict[str, Any](changes))
        hooks.announce_room()


def note_worker() -> None:
    Installation.objects.filter(pk=Installation.current().pk).update(worker_seen_at=timezone.now())
