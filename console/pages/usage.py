"""A manager's view of what their tenant uses."""

from typing import Any

from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import render

from console.pages import gauges, history
from console.pages.base import Visit, from_script, page, show
from sessions.capacity import quotas, usage
from sessions.core import access


@page("GET")
def show_usage(request: Visit, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug, manage=True)
    used, span = usage.usage_of(tenant), history.Span.asked(request)
    bars = gauges.quota_bars(used, quotas.quota_of(tenant))
    now: dict[str, Any] = {"bars": bars, "used": used, "waiting": gauges.waiting(request, tenant)}
    if from_script(request):
        return render(request, "usage/now.html", now)
    charts = history.charts_of(request, tenant, span, bars)
    return show(request, "usage/tenant.html", tenant, span=span, charts=charts, **now)


@page("GET")
def export_usage(request: Visit, slug: str) -> StreamingHttpResponse:
    return history.export(request, access.tenant_for(request.actor, slug, manage=True))
