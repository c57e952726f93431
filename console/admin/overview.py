"""The first page: what needs the operator, and how full the host is."""

from operator import attrgetter

from django.http import HttpResponse

from console.admin.health import vital_signs
from console.pages import gauges, history
from console.pages.base import Visit, show
from sessions.capacity import quotas, usage
from sessions.core import access
from sessions.models import Installation

SHOWN = 6


def show_overview(request: Visit) -> HttpResponse:
    signs, used, installation = vital_signs(), usage.usage_by_tenant(), Installation.current()
    fullest = [
        (
            tenant,
            max(
                gauges.quota_bars(used[tenant.pk], quotas.quota_of(tenant, installation)),
                key=attrgetter("share"),
            ),
        )
        for tenant in access.tenants_for(request.actor).order_by("slug")
    ]
    fullest.sort(key=lambda pair: -pair[1].share)
    charts = history.charts_of(request, None, history.Span(days=1), signs["bars"])
    return show(
        request,
        "admin/overview.html",
        charts=[charts[name] for name in ("running", "queued") if charts],
        fullest=[(tenant, bar) for tenant, bar in fullest[:SHOWN] if bar.used],
        events=access.events_for(request.actor).order_by("-id")[:SHOWN],
        **signs,
    )
