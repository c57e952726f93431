"""What tenants use now. It is summed from the rows each time, so it cannot drift."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from django.db.models import BigIntegerField, Count, F, Q, QuerySet, Sum
from django.db.models.functions import Greatest

from runtimes.base.sizes import MIB
from sessions.models import Blob, Checkpoint, Publication, Session, Tenant, Transfer, Upload

State = Session.State


@dataclass
class Usage:
    # The sessions that count against the quota: their sandbox has not been confirmed stopped.
    running: int = 0
    queued: int = 0
    sessions: int = 0
    quarantined: int = 0
    cpus: float = 0
    memory_mb: int = 0
    volume_bytes: int = 0
    snapshot_bytes: int = 0
    output_bytes: int = 0
    checkpoint_bytes: int = 0
    upload_bytes: int = 0
    artifact_bytes: int = 0
    image_bytes: int = 0
    # Uploads and publications in progress, and content that has yet to be erased.
    temporary_bytes: int = 0

    @property
    def storage_bytes(self) -> int:
        of_sessions = self.volume_bytes + self.snapshot_bytes + self.output_bytes + self.checkpoint_bytes
        return of_sessions + self.upload_bytes + self.artifact_bytes + self.image_bytes + self.temporary_bytes

    @property
    def storage_mb(self) -> int:
        return math.ceil(self.storage_bytes / MIB)


def usage_by_tenant(tenants: Iterable[Tenant] | None = None) -> dict[int, Usage]:
    """By tenant id, for these tenants at least, in six queries."""
    ids = [tenant.pk for tenant in tenants or ()]
    scope = Tenant.objects.filter(pk=ids[0]) if len(ids) == 1 else Tenant.objects.all()
    mine = Q(tenant=ids[0]) if len(ids) == 1 else Q()
    unended = Session.objects.filter(mine, state__in=Session.UNENDED).values_list("tenant", "state")
    own = Greatest(F("volume_bytes") - F("repeated_bytes"), 0, output_field=BigIntegerField())
    stored = unended.annotate(
        count=Count("state"), volumes=Sum(own), snapshots=Sum("snapshot_bytes"), output=Sum("output_bytes")
    )
    charged = Session.objects.filter(mine, charged=True).values_list("tenant")
    kept = scope.values_list("pk", "artifact_bytes").annotate(Sum("images__size_bytes"))
    # A tenant that is made meanwhile must not fail the count.
    usages = defaultdict(
        Usage, {pk: Usage(artifact_bytes=size, image_bytes=images or 0) for pk, size, images in kept}
    )
    for tenant, state, count, volumes, snapshots, output in stored:
        usage = usages[tenant]
        usage.sessions += count
        usage.queued += count * (state == State.QUEUED)
        usage.quarantined += count * (state == State.QUARANTINED)
        usage.volume_bytes += volumes
        usage.snapshot_bytes += snapshots
        usage.output_bytes += output
    thawed = Q(frozen_mb=None)
    totals = charged.annotate(
        count=Count("tenant", filter=thawed),
        all_cpus=Sum("cpus", filter=thawed, default=0.0),
        all_memory_mb=Sum("memory_mb"),
    )
    for tenant, count, cpus, memory_mb in totals:
        usages[tenant] = replace(usages[tenant], running=count, cpus=round(cpus, 3), memory_mb=memory_mb)
    for tenant, size in Upload.objects.filter(mine).values_list("tenant").annotate(Sum("size")):
        usages[tenant].upload_bytes = size
    checkpoints = Checkpoint.objects.filter(mine, state__in=Checkpoint.STORED).values_list("tenant")
    for tenant, size in checkpoints.annotate(Sum("charged_bytes")):
        usages[tenant].checkpoint_bytes = size
    for tenant, size in _temporary(ids[0] if len(ids) == 1 else None):
        # A deleted tenant's content outlasts it.
        if tenant in usages:
            usages[tenant].temporary_bytes += size
    return usages


def _temporary(tenant_id: int | None) -> Iterable[tuple[int, int]]:
    """In one query, so that bytes on their way from one of these to the next are not missed."""
    kinds: list[tuple[QuerySet[Any], str, str]] = [
        (Transfer.objects.all(), "tenant_id", "size"),
        (Blob.objects.filter(unused=True), "tenant_id", "size"),
        (Publication.objects.filter(copy_bytes__isnull=False), "session__tenant", "copy_bytes"),
    ]
    first, *others = (
        rows.filter(**{tenant: tenant_id} if tenant_id else {}).values_list(tenant).annotate(Sum(size))
        for rows, tenant, size in kinds
    )
    return first.union(*others, all=True)


def usage_of(tenant: Tenant) -> Usage:
    return usage_by_tenant([tenant])[tenant.pk]
