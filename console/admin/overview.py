"""The admin's front page: alerts and host usage."""

from operator import attrgetter

from django.http import HttpResponse

from console.admin.health import health_context
from console.pages import gauges, usage_history
from console.pages.base import UserRequest, render_page
from sessions.capacity import quotas, usage
from sessions.core import access
from sessions.models import Installation

SHOWN = 6


def show_overview(request: UserRequest) -> HttpResponse:
    health, used, installation = health_context(), usage.usage_by_tenant(), Installation.current()
    top_usage = [
        (
            tenant,
            max(
                gauges.quota_bars(used[tenant.pk], quotas.quota_of(tenant, installation)),
                key=attrgetter("share"),
            ),
        )
        for tenant in access.tenants_for(request.actor).order_by("slug")
    ]
    top_usage.sort(key=lambda pair: -pair[1].share)
    charts = usage_history.charts_of(request, None, usage_history.Span(days=1), health["bars"])
    return render_page(
        request,
        "admin/overview.html",
        charts=[charts[name] for name in ("running", "queued") if charts],
        top_usage=[(tenant, bar) for tenant, bar in top_usage[:SHOWN] if bar.used],
        events=access.events_for(request.actor).order_by("-id")[:SHOWN],
        **health,
    )
