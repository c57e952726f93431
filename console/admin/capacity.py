"""The queue, and the host's capacity."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from console.admin.limit_forms import CapacityForm
from console.pages import gauges
from console.pages.base import UserRequest, is_fetch, post_data, render_page
from sessions.capacity import host_capacity
from sessions.core import locks
from sessions.models import Installation


def show_queue(request: UserRequest) -> HttpResponse:
    report = host_capacity.report()
    form = CapacityForm(post_data(request), Installation.current(), "capacity", report.defaults)
    if form.is_valid():
        with form.refusals_as_errors():
            form.save(
                lambda changes: host_capacity.change_capacity(changes, actor=request.actor), locks.ADMISSION
            )
            messages.success(request, "Saved the host capacity.")
            return redirect("admin:queue")
    now: dict[str, Any] = {
        "report": report,
        "bars": gauges.host_bars(report),
        "waiting": gauges.waiting(request, None),
    }
    if is_fetch(request):
        return render(request, "admin/queue_parts.html", now)
    return render_page(request, "admin/queue.html", status=form.status, form=form, **now)
