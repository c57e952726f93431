"""A manager's view of what their tenant uses."""

from typing import Any

from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import render

from console.pages import gauges, usage_history
from console.pages.base import UserRequest, is_fetch, page, render_page
from sessions.capacity import quotas, usage
from sessions.core import access


@page("GET")
def show_usage(request: UserRequest, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug, manage=True)
    used, span = usage.usage_of(tenant), usage_history.Span.from_request(request)
    bars = gauges.quota_bars(used, quotas.quota_of(tenant))
    now: dict[str, Any] = {"bars": bars, "used": used, "waiting": gauges.waiting(request, tenant)}
    if is_fetch(request):
        return render(request, "usage/now.html", now)
    charts = usage_history.charts_of(request, tenant, span, bars)
    totals = usage_history.totals_of(request, tenant, span)
    return render_page(request, "usage/tenant.html", tenant, span=span, charts=charts, totals=totals, **now)


@page("GET")
def export_usage(request: UserRequest, slug: str) -> StreamingHttpResponse:
    return usage_history.export(request, access.tenant_for(request.actor, slug, manage=True))
