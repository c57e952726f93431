"""Usage over time, as charts and as CSV, for one tenant or for all."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Any

from django.db.models import Sum
from django.http import StreamingHttpResponse
from django.utils import timezone

from console.pages import charts
from console.pages.base import UserRequest
from console.pages.csv_export import csv_download
from sessions.capacity import usage
from sessions.core.errors import Invalid
from sessions.models import Tenant

# For each number of days: its label, and the period of one chart step.
SPANS = {
    1: ("24 hours", timedelta(minutes=10)),
    7: ("7 days", timedelta(hours=1)),
    30: ("30 days", timedelta(hours=6)),
    90: ("90 days", timedelta(hours=12)),
}
MEASURES: dict[str, tuple[str, charts.Formatter]] = {
    "running": ("Running sessions", charts.plain),
    "queued": ("Queued sessions", charts.plain),
    "cpus": ("CPUs", charts.plain),
    "memory_mb": ("Memory", charts.size),
    "sessions": ("All sessions", charts.plain),
    "storage_mb": ("Storage", charts.size),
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
    request: UserRequest, tenant: Tenant | None, span: Span, limits: list[charts.Bar]
) -> dict[str, charts.Chart]:
    """Each step is the highest sample in its period. With no samples there are no charts."""
    start, period = span.start, SPANS[span.days][1]
    count = math.ceil(timedelta(days=span.days) / period)
    samples = usage.history(request.actor, tenant, start).order_by("at")
    steps: list[list[Any]] = [[] for _ in range(count)]
    for at, *amounts in samples.values_list("at").annotate(*map(Sum, MEASURES)):
        if (index := (at - start) // period) < count:
            steps[index].append(amounts)
    if not any(steps):
        return {}
    limit_of = {bar.name.removeprefix("max_"): bar.limit for bar in limits}
    return {
        name: charts.chart(
            title,
            [max((amounts[column] for amounts in step), default=None) for step in steps],
            start=start,
            period=period,
            formatter=formatter,
            limit=limit_of.get(name),
        )
        for column, (name, (title, formatter)) in enumerate(MEASURES.items())
    }


def export(request: UserRequest, tenant: Tenant | None) -> StreamingHttpResponse:
    """Every sample of the span or, with `days=all`, every one that is kept."""
    everything = request.GET.get("days") == "all"
    since = timezone.now() - usage.SAMPLES_KEPT_FOR if everything else Span.from_request(request).start
    columns = {"at": "at", "tenant": "tenant.slug", **{name: name for name in usage.SAMPLED}}
    return csv_download(
        request,
        f"usage-{tenant}.csv" if tenant else "usage.csv",
        lambda actor: usage.history(actor, tenant, since).select_related("tenant"),
        {heading: attrgetter(field) for heading, field in columns.items()},
    )
