"""Usage over time, for the whole installation or any one tenant."""

from django.db.models import FloatField, Max, Sum
from django.http import HttpResponse, StreamingHttpResponse

from console.pages import gauges, usage_history
from console.pages.base import UserRequest, render_page
from sessions.capacity import quotas, usage
from sessions.core import access
from sessions.models import Tenant

_SAMPLE_HOURS = usage.SAMPLE_SECONDS / 3600


def _chosen(request: UserRequest) -> Tenant | None:
    slug = request.GET.get("in")
    return access.tenant_for(request.actor, slug) if slug else None


def show_usage(request: UserRequest) -> HttpResponse:
    chosen, span = _chosen(request), usage_history.Span.from_request(request)
    limits = gauges.quota_bars(usage.Usage(), quotas.quota_of(chosen)) if chosen else []
    totals = (
        usage.history(request.actor, chosen, span.start)
        .values("tenant__slug")
        .annotate(
            cpu_hours=Sum("cpus") * _SAMPLE_HOURS,
            gb_hours=Sum("memory_mb", output_field=FloatField()) * (_SAMPLE_HOURS / 1024),
            most_running=Max("running"),
            most_queued=Max("queued"),
            most_storage_mb=Max("storage_mb"),
        )
        .order_by("-cpu_hours", "tenant__slug")
    )
    charts = usage_history.charts_of(request, chosen, span, limits)
    return render_page(request, "admin/usage.html", span=span, charts=charts, totals=totals)


def export_usage(request: UserRequest) -> StreamingHttpResponse:
    return usage_history.export(request, _chosen(request))
