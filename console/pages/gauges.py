"""Usage bars for quotas and host capacity, and the queue."""

from typing import Any

from django.core.paginator import Paginator
from django.db.models import Q

from console.pages.base import ROWS_PER_PAGE, UserRequest
from console.pages.charts import Bar, size
from sessions.capacity.host_capacity import NodeReport, Report
from sessions.capacity.quotas import Quota
from sessions.capacity.usage import Usage
from sessions.core import access
from sessions.lifecycle import queue
from sessions.models import Session, Tenant


def quota_bars(used: Usage, quota: Quota, *, every: bool = False) -> list[Bar]:
    """Each bar is named after its quota field. Without `every`, a tenant with no GPUs has no bar for them."""
    gpus = [Bar("gpus", "GPUs", used.gpus, quota.gpus)] if every or used.gpus or quota.gpus else []
    return [
        Bar("max_running", "Running", used.running, quota.max_running),
        Bar("max_queued", "Queued", used.queued, quota.max_queued),
        Bar("max_sessions", "Sessions", used.sessions, quota.max_sessions),
        Bar("cpus", "CPUs", used.cpus, quota.cpus),
        Bar("memory_mb", "Memory", used.memory_mb, quota.memory_mb, size),
        Bar("storage_mb", "Storage", used.storage_mb, quota.storage_mb, size),
        *gpus,
    ]


def host_bars(report: Report) -> list[Bar]:
    return [
        Bar("max_running", "Running", report.running, report.limits.max_running),
        Bar("cpus", "CPUs allocated", report.cpus, report.limits.cpus),
        Bar("memory_mb", "Memory allocated", report.memory_mb, report.limits.memory_mb, size),
        Bar("disk_mb", "Disk", report.disk_mb - report.disk_free_mb, report.disk_mb, size),
    ]


def node_bars(report: NodeReport) -> list[Bar]:
    node, used, limits = report.node, report.used, report.limits
    return [
        Bar("max_running", "Running", used.max_running, limits.max_running),
        Bar("cpus", "CPUs allocated", used.cpus, limits.cpus),
        Bar("memory_mb", "Memory allocated", used.memory_mb, limits.memory_mb, size),
        Bar("disk_mb", "Disk", node.disk_mb - node.disk_free_mb, node.disk_mb, size),
    ]


def waiting(request: UserRequest, tenant: Tenant | None) -> dict[str, Any]:
    """One page of the queue, in order: a tenant's part of it, or all."""
    places = queue.places()
    queued = access.sessions_for(request.actor).filter(Q(state=Session.State.QUEUED) | Session.AWAITS_THAW)
    visible = set((queued.filter(tenant=tenant) if tenant else queued).values_list("id", flat=True))
    in_order = sorted(visible & places.keys(), key=lambda key: places[key].position)
    page = Paginator(in_order, ROWS_PER_PAGE).get_page(request.GET.get("p"))
    found = queued.in_bulk(page.object_list)
    return {"page": page, "rows": [(places[key], found[key]) for key in page if key in found]}
