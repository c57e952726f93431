"""A node's disk: how full it is, and each tenant's share of what is left."""

from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum

from django.conf import settings
from django.db.models import Sum
from django.utils import timezone

from runtimes import drivers
from runtimes.base import disk_space
from runtimes.base.sizes import MIB
from runtimes.protocol.node import GetDiskState, GetHost
from sessions.capacity import answering
from sessions.capacity.usage import Usage
from sessions.core import sql
from sessions.core.errors import OutOfSpace
from sessions.models import Artifact, Checkpoint, Node, Session, Tenant, Transfer
from sessions.nodes import node
from sessions.nodes.node import LOCAL, node_named

NODE_SECONDS = 5

_ON_NODES = """
SELECT tenant_id, node_id, SUM(size) FROM (
    SELECT tenant_id, node_id, volume_bytes - repeated_bytes + snapshot_bytes + output_bytes AS size
    FROM sandboxes_session WHERE tenant_id IN %(ids)s AND on_node AND state IN %(unended)s
    UNION ALL SELECT tenant_id, node_id, charged_bytes
    FROM sandboxes_checkpoint WHERE tenant_id IN %(ids)s AND on_node AND state IN %(stored)s
) AS sizes GROUP BY 1, 2
"""


class Condition(StrEnum):
    OK = "ok"
    # Some tenants cannot write, or sessions are queued for lack of it.
    LOW = "low"
    # No session can start.
    FULL = "full"


@dataclass(frozen=True)
class Disk:
    free_mb: int
    # What the snapshots of the running sessions may need.
    reserved_mb: int
    refused_tenants: int
    # Only the database's own room is left.
    exhausted: bool

    @property
    def below_minimum(self) -> bool:
        return self.free_mb <= settings.MIN_FREE_DISK_MB

    @property
    def snapshots_fit(self) -> bool:
        return self.free_mb - settings.MIN_FREE_DISK_MB >= self.reserved_mb

    @property
    def condition(self) -> Condition:
        if self.exhausted or self.below_minimum:
            return Condition.FULL
        return Condition.LOW if self.refused_tenants or not self.snapshots_fit else Condition.OK


def measure(name: str) -> Disk:
    client = node_named(name)
    state = client.call(GetDiskState(), timeout=NODE_SECONDS)
    free_mb = client.call(GetHost(), timeout=NODE_SECONDS).disk_free_mb
    return Disk(free_mb, _snapshot_bytes(name) // MIB, state.refused_tenants, state.full)


def fullest() -> Disk | None:
    """Of the nodes that answer."""
    disks = answering.ask_each(node.reachable_names(), measure).values()
    order = list(Condition)
    return max(disks, key=lambda disk: (order.index(disk.condition), -disk.free_mb), default=None)


def require_share(tenant: Tenant, used: Usage, adding_bytes: int) -> None:
    """For uploads and artifacts, by the rule that the node applies to volumes. A pool's are on no node."""
    host = Node.objects.filter(name=LOCAL, disk_mb__gt=0).first()
    if host is None:
        return
    stored = (
        bytes_on_nodes((tenant.pk,)).get((tenant.pk, LOCAL), 0) if settings.HAS_BUCKET else used.storage_bytes
    )
    # Other drivers keep their volumes on another disk.
    stored = max(0, stored - (0 if drivers.need_root() else used.volume_bytes))
    # Each transfer under way will be written once more, from its temporary file.
    incoming = Transfer.objects.aggregate(total=Sum("size", default=0))["total"]
    free, adding = host.disk_free_mb * MIB - _reserve_bytes() - incoming, max(1, adding_bytes)
    if adding <= disk_space.tenant_room(free - _snapshot_bytes(LOCAL), stored):
        return
    if adding > free // disk_space.LIGHT_WRITER_SHARE - _added_lately(tenant):
        raise OutOfSpace(
            "storage_full",
            f"The server's disk is nearly full, and {tenant} has used its share. "
            "Delete sessions or uploads, or ask the operator to free some.",
        )


def bytes_on_nodes(tenants: tuple[int, ...]) -> dict[tuple[int, str], int]:
    """By tenant and node. With a bucket, the rest of what a tenant stores is there."""
    rows = sql.rows(_ON_NODES, ids=tenants, unended=Session.UNENDED, stored=Checkpoint.STORED)
    return {(tenant, name): int(size) for tenant, name, size in rows}


def _reserve_bytes() -> int:
    return max(settings.MIN_FREE_DISK_MB * MIB, disk_space.HOST_RESERVE_BYTES)


def _snapshot_bytes(name: str) -> int:
    if not drivers.use_host_capacity():
        return 0
    charged = Session.objects.filter(charged=True, node=name)
    return MIB * charged.aggregate(mb=Sum("host_memory_mb", default=0))["mb"]


def _added_lately(tenant: Tenant) -> int:
    since = timezone.now() - timedelta(seconds=disk_space.LIGHT_WRITER_WINDOW_SECONDS)
    return sum(
        rows.filter(created_at__gte=since).aggregate(total=Sum("size", default=0))["total"]
        for rows in (tenant.uploads.all(), Artifact.objects.filter(session__tenant=tenant))
    )
