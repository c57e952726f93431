"""The queue, and the host's capacity."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from console.admin.limit_forms import CapacityForm
from console.pages import gauges
from console.pages.base import Visit, from_script, posted, show
from sessions.capacity import host_capacity


def show_queue(request: Visit) -> HttpResponse:
    report = host_capacity.report()
    form = CapacityForm(posted(request), report.overrides, report.defaults)
    if form.is_valid():
        with form.showing_refusals():
            host_capacity.change_capacity(form.changes(), actor=request.actor)
            messages.success(request, "Saved the host capacity.")
            return redirect("admin:queue")
    now: dict[str, Any] = {
        "report": report,
        "bars": gauges.host_bars(report),
        "waiting": gauges.waiting(request, None),
    }
    if from_script(request):
        return render(request, "admin/queue_parts.html", now)
    return show(request, "admin/queue.html", status=form.status, form=form, **now)
