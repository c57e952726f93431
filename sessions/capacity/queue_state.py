"""Reads the queue and the capacity in use from the database, for `fairness`."""

import math
import time
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.db.models import Count, F, Max, QuerySet, Sum, Window
from django.db.models.functions import RowNumber

from runtimes import drivers
from sessions.capacity import host_capacity, quotas
from sessions.capacity.fairness import OVERDUE_SECONDS, Claim, HostState, Line, Resources, TenantPolicy
from sessions.models import Installation, Session, Tenant
from sessions.nodes import node

# A decision needs only the front of each line, however long that is.
MAX_PER_PASS = 16


def claim_of(session: Session) -> Claim:
    size = Resources(1, session.cpus, session.memory_mb, session.host_memory_mb)
    since = session.changed_at.timestamp() if session.state == Session.State.QUEUED else time.time()
    return Claim(session.pk, Line(session.tenant_id, session.priority == Session.Priority.BATCH), size, since)


def _queued(*, front_only: bool) -> QuerySet[Session, tuple[Any, ...]]:
    queued = Session.objects.filter(Session.AWAITS_ROOM)
    if front_only:
        place = Window(RowNumber(), partition_by=[F("tenant"), F("priority")], order_by="changed_at")
        queued = Session.objects.filter(
            pk__in=queued.annotate(place=place).filter(place__lte=MAX_PER_PASS).values("pk")
        )
    return queued.values_list("pk", "tenant", "priority", "changed_at", "cpus", "memory_mb", "host_memory_mb")


def awaiting_machines() -> QuerySet[Session, tuple[Any, ...]]:
    awaiting = Session.objects.filter(Session.AWAITS_MACHINE).order_by("changed_at")
    return awaiting.values_list("pk", "reason", "reason_detail")


def held() -> dict[Line, Resources]:
    lines = Session.objects.filter(charged=True).values_list("tenant", "priority")
    totals = lines.annotate(Count("tenant"), Sum("cpus"), Sum("memory_mb"), Sum("host_memory_mb"))
    return {
        Line(tenant, priority == Session.Priority.BATCH): Resources(*size)
        for tenant, priority, *size in totals
    }


def waiting(*, front_only: bool) -> list[Claim]:
    return [
        Claim(pk, Line(tenant, priority == Session.Priority.BATCH), Resources(1, *size), since.timestamp())
        for pk, tenant, priority, since, *size in _queued(front_only=front_only)
    ]


def _batch_ended(claims: Collection[Claim]) -> dict[int, float]:
    """Only where that can change a rank, so that most decisions need no query."""
    lately = time.time() - OVERDUE_SECONDS
    if not (tenants := {claim.line.tenant for claim in claims if claim.line.batch and claim.since <= lately}):
        return {}
    ended = Session.objects.filter(
        state__in=(Session.State.SUSPENDED, Session.State.ENDED),
        tenant__in=tenants,
        priority=Session.Priority.BATCH,
        changed_at__gt=datetime.fromtimestamp(lately, UTC),
        generation__gt=0,
    )
    return {tenant: at.timestamp() for tenant, at in ended.values_list("tenant").annotate(Max("changed_at"))}


def state_for(claims: Collection[Claim], installation: Installation) -> HostState:
    """With the terms of the tenants that these claims belong to."""
    host = node.local_node()
    limits = host_capacity.limits_on(host, installation)
    policies, disk_mb = {}, host.disk_free_mb - settings.MIN_FREE_DISK_MB
    ids = {claim.line.tenant for claim in claims}
    for tenant in Tenant.objects.filter(pk__in=ids).only("quota"):
        quota = quotas.quota_of(tenant, installation)
        policies[tenant.pk] = TenantPolicy(
            Resources(quota.max_running, quota.cpus, quota.memory_mb, math.inf), quota.weight
        )
    return HostState(
        now=time.time(),
        capacity=Resources(limits.max_running, limits.cpus, math.inf, limits.memory_mb),
        # A cluster's sessions leave no snapshot to reserve disk for.
        disk_mb=math.inf if disk_mb > 0 and not drivers.use_host_capacity() else disk_mb,
        policies=policies,
        held=held(),
        batch_ended=_batch_ended(claims),
    )
