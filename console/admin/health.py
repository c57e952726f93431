"""How the node and the worker are doing, and what the node holds that no session owns."""

from contextlib import suppress
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from console.pages import gauges
from console.pages.base import Visit, from_script, reporting_refusals, show
from sessions.capacity import host_capacity
from sessions.catalog import available
from sessions.core.errors import Unavailable
from sessions.lifecycle import orphans


def vital_signs() -> dict[str, Any]:
    """What admin/alerts.html needs."""
    report = host_capacity.report()
    return {
        "report": report,
        "bars": gauges.host_bars(report),
        "disk_is_short": report.disk_mb
        and report.disk_free_mb < settings.MIN_FREE_DISK_MB + report.memory_mb,
    }


def show_health(request: Visit) -> HttpResponse:
    context: dict[str, Any] = vital_signs() | {"min_free_mb": settings.MIN_FREE_DISK_MB}
    if context["report"].node_healthy:
        with suppress(Unavailable):
            context["offered"] = available.current()
    if from_script(request):
        return render(request, "admin/health_parts.html", context)
    return show(request, "admin/health.html", **context)


def list_orphans(request: Visit) -> HttpResponse:
    try:
        found = orphans.find(request.actor)
    except Unavailable as refusal:
        return show(request, "admin/orphans.html", node_down=refusal.detail)
    return show(request, "admin/orphans.html", orphans=found)


def erase_orphan(request: Visit, session_id: str) -> HttpResponse:
    with reporting_refusals(request):
        orphans.erase(session_id, actor=request.actor)
        messages.success(request, "Erased the orphan.")
    return redirect("admin:orphans")
