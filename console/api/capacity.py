"""The host's capacity, the default quota, usage over time, and orphans."""

from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.utils import timezone
from ninja import Query, Router, Schema, Status
from pydantic import AwareDatetime, Field

from console.api.conventions import Body, Page, Paging, Request, page_of
from console.api.tenants import QuotaChange, QuotaOut
from sessions.capacity import host_capacity, quotas, usage_history
from sessions.core import access, records, validation
from sessions.lifecycle import orphans

router = Router(tags=["Capacity"])


class CapacityChange(Body):
    """Each applies to every node. Null resets a field to its configured or detected value."""

    max_running: int | None = None
    cpus: float | None = None
    memory_mb: int | None = None


class CapacityLimits(Schema):
    max_running: int
    cpus: float
    memory_mb: int


class CapacityOut(Schema):
    nodes: int = Field(description="Those that accept sessions. `limits` and the hosts' figures sum theirs.")
    limits: CapacityLimits
    defaults: CapacityLimits = Field(description="The largest node's limits, as configured or detected.")
    running: int = Field(description="Sessions that count as running, including quarantined ones.")
    cpus: float
    memory_mb: int = Field(description="Includes overhead. As much disk is reserved for snapshots.")
    queued: int
    oldest_queued_at: datetime | None
    quarantined: int
    spares: int = Field(
        description="Pre-booted sandboxes. They are discarded when a session needs the capacity."
    )
    spares_wanted: int = Field(description="How many recent demand calls for, if there is room.")
    host_cores: int
    host_memory_mb: int
    disk_mb: int
    disk_free_mb: int
    node_healthy: bool = Field(description="Whether any node answers.")
    node_error: str | None
    worker_healthy: bool
    worker_seen_at: datetime | None


class SampleOut(Schema):
    """The first six figures are those at `at`. The totals and peaks cover the five minutes from then."""

    at: datetime
    running: int
    queued: int
    sessions: int
    cpus: float
    memory_mb: int
    storage_mb: int
    running_seconds: float = Field(description="Summed over the sessions that counted as running.")
    allocated_cpu_seconds: float = Field(description="Their `limits.cpus`, times those seconds.")
    used_cpu_seconds: float = Field(description="The CPU that they used, as the host measured it.")
    memory_mb_seconds: float
    peak_running: int
    peak_queued: int
    peak_cpus: float
    peak_memory_mb: int


class OrphanOut(Schema):
    id: UUID
    node: str
    size_bytes: int


@router.get("/capacity", response=CapacityOut)
def get_capacity(request: Request) -> host_capacity.Report:
    """Operator only."""
    access.require_operator(request.auth)
    return host_capacity.report()


@router.patch("/capacity", response=CapacityOut)
def change_capacity(request: Request, body: CapacityChange) -> host_capacity.Report:
    """Operator only. Lowering a limit does not stop running sessions."""
    host_capacity.change_capacity(body.model_dump(exclude_unset=True), actor=request.auth)
    return host_capacity.report()


@router.get("/default-quota", response=QuotaOut)
def get_default_quota(request: Request) -> quotas.Quota:
    """Operator only."""
    access.require_operator(request.auth)
    return quotas.default_quota()


@router.patch("/default-quota", response=QuotaOut)
def change_default_quota(request: Request, body: QuotaChange) -> quotas.Quota:
    """Operator only. Applies to every field that a tenant does not override."""
    return quotas.change_default_quota(body.model_dump(exclude_unset=True), actor=request.auth)


@router.get("/tenants/{slug}/usage", response=Page[SampleOut])
def list_usage(
    request: Request, slug: str, paging: Query[Paging], since: AwareDatetime | None = None
) -> dict[str, Any]:
    """Managers only. A sample for every five minutes, oldest first, by default of the last day."""
    tenant = records.tenant_or_deleted(request.auth, slug)
    start = validation.utc("since", since) if since else timezone.now() - timedelta(days=1)
    samples = usage_history.samples_for(request.auth, tenant, start)
    return page_of(samples, paging, order="at")


@router.get("/orphans", response=Page[OrphanOut])
def list_orphans(request: Request) -> dict[str, Any]:
    """Operator only. Volumes that no session owns. Their sandboxes have been stopped."""
    return {"items": orphans.find(request.auth), "next": None}


@router.delete("/orphans/{session_id}", response={204: None})
def erase_orphan(request: Request, session_id: str) -> Status[None]:
    """Operator only."""
    orphans.erase(session_id, actor=request.auth)
    return Status(204, None)
