"""The health of the node and the worker, and orphaned volumes."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.db.models import Q
from django.http import HttpResponse
from django.shortcuts import redirect, render

from console.pages import gauges
from console.pages.base import UserRequest, is_fetch, refusals_as_messages, render_page
from sessions.capacity import host_capacity, host_disk
from sessions.catalog import available
from sessions.core.errors import Unavailable
from sessions.lifecycle import orphans, queue
from sessions.models import Node, Session
from sessions.nodes import managing
from sessions.nodes.node import listed
from sessions.people import identity_checks
from sessions.stored import uploading


def health_context() -> dict[str, Any]:
    """The context for admin/alerts.html."""
    report = host_capacity.report()
    disk = host_disk.fullest() if report.node_healthy else None
    if disk and report.nodes == 1:
        # The stored figure moves in steps, which are large beside what a full disk has left.
        report = replace(report, disk_free_mb=disk.free_mb)
    waiting_for = [place.waiting_for for place in queue.places().values()]
    queued_for_disk, condition = waiting_for.count("disk"), disk and disk.condition
    return {
        "report": report,
        "bars": gauges.host_bars(report),
        "disk": disk,
        "disk_condition": "low" if condition == "ok" and queued_for_disk else condition,
        "unchecked_count": identity_checks.count_unchecked(),
        "unstored": uploading.backlog() if settings.HAS_BUCKET else None,
        "absent_nodes": listed()
        .filter(Q(lost_at__isnull=False) | Q(answers=False))
        .exclude(state=Node.State.DRAINED),
        "stranded_count": Session.objects.filter(stranded=True).count(),
        "queued_for_disk": queued_for_disk,
        # Unlike the report's count, it includes frozen sessions.
        "queue_length": len(waiting_for),
    }


def show_health(request: UserRequest) -> HttpResponse:
    context: dict[str, Any] = health_context() | {"min_free_mb": settings.MIN_FREE_DISK_MB}
    if settings.HAS_BUCKET:
        context["nodes"] = managing.nodes_for(request.actor)
    if context["report"].node_healthy:
        with suppress(Unavailable):
            context["catalog"] = available.current()
    if is_fetch(request):
        return render(request, "admin/health_parts.html", context)
    return render_page(request, "admin/health.html", **context)


def list_orphans(request: UserRequest) -> HttpResponse:
    try:
        found = orphans.find(request.actor)
    except Unavailable as refusal:
        return render_page(request, "admin/orphans.html", node_down=refusal.detail)
    return render_page(request, "admin/orphans.html", orphans=found)


def erase_orphan(request: UserRequest, session_id: str) -> HttpResponse:
    with refusals_as_messages(request):
        orphans.erase(session_id, actor=request.actor)
        messages.success(request, "Erased the orphan.")
    return redirect("admin:orphans")
