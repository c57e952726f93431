"""Usage over time, as charts and as CSV, for one tenant or for all."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Any

from django.db.models import Max, Sum
from django.db.models.functions import Greatest
from django.http import StreamingHttpResponse
from django.utils import timezone

from console.pages import charts
from console.pages.base import UserRequest
from console.pages.csv_export import csv_download
from sessions.capacity import usage_history
from sessions.core.errors import Invalid
from sessions.models import DeletedTenant, Tenant

# None is every tenant.
Whose = Tenant | DeletedTenant | None

# For each number of days: its label, and the period of one chart step.
SPANS = {
    1: ("24 hours", timedelta(minutes=10)),
    7: ("7 days", timedelta(hours=1)),
    30: ("30 days", timedelta(hours=6)),
    90: ("90 days", timedelta(hours=12)),
}
MEASURES: dict[str, tuple[str, charts.Formatter, Any]] = {
    "running": ("Running sessions", charts.plain, Sum("peak_running")),
    "queued": ("Queued sessions", charts.plain, Sum("peak_queued")),
    "cpus": ("CPUs allocated", charts.plain, Sum("peak_cpus")),
    "used_cpus": (
        "CPUs used, 5-minute mean",
        charts.plain,
        Sum("used_cpu_seconds") / usage_history.PERIOD.total_seconds(),
    ),
    "memory_mb": ("Memory", charts.size, Sum("peak_memory_mb")),
    # The count at one moment misses those that came and went.
    "sessions": ("All sessions", charts.plain, Sum(Greatest("sessions", "peak_running"))),
    "storage_mb": ("Storage", charts.size, Sum("storage_mb")),
}
_TOTALS = {
    "cpu_hours": Sum("allocated_cpu_seconds") / 3600,
    "used_cpu_hours": Sum("used_cpu_seconds") / 3600,
    "gb_hours": Sum("memory_mb_seconds") / (3600 * 1024),
    "most_running": Max("peak_running"),
    "most_queued": Max("peak_queued"),
    "most_storage_mb": Max("storage_mb"),
}


@dataclass(frozen=True)
class Span:
    days: int

    @classmethod
    def from_request(cls, request: UserRequest) -> "Span":
        if (days := request.GET.get("days", "1")) not in map(str, SPANS):
            raise Invalid("days", f"Choose a number of days from: {', '.join(map(str, SPANS))}.")
        return cls(int(days))

    @property
    def start(self) -> datetime:
        """The span ends on the next hour or at the next midnight, so that its labels are round."""
        unit = 3600 if self.days == 1 else 86400
        end = datetime.fromtimestamp((timezone.now().timestamp() // unit + 1) * unit, UTC)
        return end - timedelta(days=self.days)

    @property
    def choices(self) -> list[tuple[int, str]]:
        return [(days, name) for days, (name, _) in SPANS.items()]


def charts_of(
    request: UserRequest, tenant: Whose, span: Span, limits: list[charts.Bar]
) -> dict[str, charts.Chart]:
    """Each step is the highest sample in its period. With no samples there are no charts."""
    start, period = span.start, SPANS[span.days][1]
    count = math.ceil(timedelta(days=span.days) / period)
    samples = usage_history.samples_for(request.actor, tenant, start)
    amounts = [amount for _, _, amount in MEASURES.values()]
    if not (steps := usage_history.highest_by_step(samples, amounts, start, period)):
        return {}
    limit_of = {bar.name.removeprefix("max_"): bar.limit for bar in limits}
    return {
        name: charts.chart(
            title,
            [steps[index][column] if index in steps else None for index in range(count)],
            start=start,
            period=period,
            formatter=formatter,
            limit=limit_of.get(name),
        )
        for column, (name, (title, formatter, _)) in enumerate(MEASURES.items())
    }


def totals_of(request: UserRequest, tenant: Whose, span: Span) -> list[dict[str, Any]]:
    """A row for each tenant, the largest first."""
    samples, rows = usage_history.samples_for(request.actor, tenant, span.start).order_by(), []
    # Apart, since grouping by both columns would sort every row.
    for field, owners in ("tenant", Tenant.objects), ("deleted_tenant", DeletedTenant.objects):
        totals = samples.filter(**{f"{field}__isnull": False}).values(field).annotate(**_TOTALS)
        by_id = owners.in_bulk([row[field] for row in totals])
        rows += [row | {"owner": by_id[row[field]]} for row in totals if row[field] in by_id]
    return sorted(rows, key=lambda row: (-row["cpu_hours"], row["owner"].slug))


def export(request: UserRequest, tenant: Whose) -> StreamingHttpResponse:
    """Every sample of the span or, with `days=all`, every one that is kept."""
    everything = request.GET.get("days") == "all"
    since = timezone.now() - usage_history.KEPT_FOR if everything else Span.from_request(request).start
    figures = (*usage_history.SAMPLED, *usage_history.TOTALS, *usage_history.PEAKS)
    columns = {"at": "at", "tenant": "tenant_slug", **{name: name for name in figures}}
    columns["deleted_tenant"] = "deleted_tenant_key"
    return csv_download(
        request,
        f"usage-{tenant.slug}.csv" if tenant else "usage.csv",
        lambda actor: usage_history.samples_for(actor, tenant, since).select_related(
            "tenant", "deleted_tenant"
        ),
        {heading: attrgetter(field) for heading, field in columns.items()},
    )
