"""Usage over time, for the whole installation or any one tenant."""

from django.http import HttpResponse, StreamingHttpResponse

from console.admin import tenant_choice
from console.pages import gauges, usage_history
from console.pages.base import UserRequest, render_page
from sessions.capacity import quotas, usage
from sessions.models import Tenant


def show_usage(request: UserRequest) -> HttpResponse:
    choice, span = tenant_choice.context(request), usage_history.Span.from_request(request)
    chosen = choice["chosen"]
    limits = gauges.quota_bars(usage.Usage(), quotas.quota_of(chosen)) if isinstance(chosen, Tenant) else []
    charts = usage_history.charts_of(request, chosen, span, limits)
    totals = usage_history.totals_of(request, chosen, span)
    return render_page(request, "admin/usage.html", span=span, charts=charts, totals=totals, **choice)


def export_usage(request: UserRequest) -> StreamingHttpResponse:
    return usage_history.export(request, tenant_choice.chosen(request))
