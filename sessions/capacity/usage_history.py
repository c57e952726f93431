"""Usage over time, as a row for each tenant and five minutes. Reading it never touches the sessions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from operator import add, itemgetter
from typing import Any, NamedTuple

from django.db import connection, transaction
from django.db.models import BigIntegerField, Expression, Func, Max, QuerySet
from django.utils import timezone

from sessions.capacity import usage
from sessions.core import access, locks, records
from sessions.core.actors import Actor
from sessions.models import DeletedTenant, Tenant, UsageInterval, UsageSample

PERIOD = timedelta(minutes=5)
KEPT_FOR = timedelta(days=400)
DELETED_AT_ONCE = 5000
_HISTORY = locks.named("usage history")
SAMPLED = ("running", "queued", "sessions", "cpus", "memory_mb", "storage_mb")
# Each with the level that it sums over time, or is the highest of.
TOTALS = {
    "running_seconds": "running",
    "allocated_cpu_seconds": "cpus",
    "used_cpu_seconds": "used_cpus",
    "memory_mb_seconds": "memory_mb",
}
PEAKS = {
    "peak_running": "running",
    "peak_queued": "queued",
    "peak_cpus": "cpus",
    "peak_memory_mb": "memory_mb",
}


class _Levels(NamedTuple):
    running: float = 0
    queued: float = 0
    cpus: float = 0
    memory_mb: float = 0
    used_cpus: float = 0


def samples_for(
    actor: Actor, tenant: Tenant | DeletedTenant | None, since: datetime
) -> QuerySet[UsageSample]:
    """Oldest first. A manager reads their tenant's, and only the operator reads any other."""
    if isinstance(tenant, Tenant):
        tenant = access.tenant_for(actor, tenant.slug, manage=True)
    else:
        access.require_operator(actor)
    samples = UsageSample.objects.filter(at__gte=since).order_by("at", "tenant")
    return samples.filter(records.of(tenant)) if tenant else samples


class _UnixTime(Func):
    template = "EXTRACT(EPOCH FROM %(expressions)s)::bigint"
    output_field = BigIntegerField()

    def as_sqlite(self, compiler: Any, connection: Any, **context: Any) -> Any:
        # From the Julian day.
        template = "CAST(ROUND((julianday(%(expressions)s) - 2440587.5) * 86400) AS INTEGER)"
        return self.as_sql(compiler, connection, template=template, **context)


def highest_by_step(
    samples: QuerySet[UsageSample], sums: Sequence[Expression], start: datetime, step: timedelta
) -> dict[int, list[float]]:
    """By the number of steps from `start`: the highest that each sum over the tenants was in that step."""
    named = {f"sum_{number}": each for number, each in enumerate(sums)}
    # Of an aggregate, or the database would group by it too, and lose the use of its index.
    index = (_UnixTime(Max("at")) - int(start.timestamp())) / int(step.total_seconds())
    moments = samples.order_by().values("at").annotate(**named).annotate(step=index)
    # The ORM cannot group twice, and reading every moment into Python takes longer than the query.
    sql, parameters = moments.query.sql_with_params()
    highest = ", ".join(f"MAX({name})" for name in named)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT step, {highest} FROM ({sql}) moments GROUP BY step", parameters)
        return {number: list(map(float, amounts)) for number, *amounts in cursor.fetchall()}


def _period_of(moment: datetime) -> datetime:
    return moment - (moment - datetime.fromtimestamp(0, UTC)) % PERIOD


def _sample(tenant_id: int, at: datetime, used: usage.Usage) -> UsageSample:
    return UsageSample(tenant_id=tenant_id, at=at, **{name: getattr(used, name) for name in SAMPLED})


def take_sample() -> None:
    """For each tenant that has none of this period yet."""
    at = _period_of(timezone.now())
    missing = Tenant.objects.exclude(samples__at=at)
    if missing.exists():
        usages = usage.usage_by_tenant()
        with transaction.atomic():
            locks.hold(_HISTORY)
            keys = missing.values_list("pk", flat=True)
            UsageSample.objects.bulk_create(_sample(key, at, usages[key]) for key in keys)


def _steps(intervals: list[UsageInterval]) -> Iterator[tuple[datetime, datetime, _Levels]]:
    """The sum of the intervals, as times in which it is level. None crosses the edge of a period."""
    edges: list[tuple[datetime, int, _Levels]] = []
    for each in intervals:
        used_cpus = each.used_cpu_seconds / (each.ended - each.began).total_seconds()
        own = _Levels(each.running, each.queued, each.cpus, each.memory_mb, used_cpus)
        edges += (each.began, 1, own), (each.ended, -1, own)
    edges.sort(key=itemgetter(0))
    levels, count = _Levels(), 0
    for (began, sign, own), (ended, _, _) in pairwise(edges):
        count += sign
        levels = _Levels(*map(add, levels, (sign * level for level in own)))
        while count and began < ended:
            until = min(ended, _period_of(began) + PERIOD)
            yield began, until, levels
            began = until


@transaction.atomic
def add_intervals(unstored: Sequence[UsageInterval] = ()) -> None:
    """Add these and the stored intervals to the samples, and forget them."""
    locks.hold(_HISTORY)
    closed, by_tenant = UsageInterval.objects.in_bulk(), defaultdict(list)
    for interval in (*closed.values(), *unstored):
        by_tenant[interval.tenant_id].append(interval)
    if not by_tenant:
        return
    # Only these, since more may have been stored meanwhile.
    ids = list(closed)
    for start in range(0, len(ids), DELETED_AT_ONCE):
        UsageInterval.objects.filter(pk__in=ids[start : start + DELETED_AT_ONCE]).delete()
    since = _period_of(min(each.began for intervals in by_tenant.values() for each in intervals))
    stored = UsageSample.objects.filter(tenant__in=by_tenant, at__gte=since)
    samples = {(each.tenant_id, each.at): each for each in stored}
    changed, usages = {}, None
    for tenant_id, intervals in by_tenant.items():
        for began, ended, levels in _steps(intervals):
            key = tenant_id, at = tenant_id, _period_of(began)
            if key not in samples:
                # The worker was away, or the tenant is new.
                usages = usages or usage.usage_by_tenant()
                samples[key] = _sample(tenant_id, at, usages[tenant_id])
                for level in PEAKS.values():
                    setattr(samples[key], level, round(getattr(levels, level), 3) if began == at else 0)
            changed[key] = samples[key]
            _add(samples[key], levels, (ended - began).total_seconds())
    # In order of time, which exports take from the ids.
    for sample in sorted(changed.values(), key=lambda sample: sample.at):
        sample.save()


def _add(sample: UsageSample, levels: _Levels, seconds: float) -> None:
    for name, level in TOTALS.items():
        setattr(sample, name, round(getattr(sample, name) + max(0, getattr(levels, level)) * seconds, 6))
    for name, level in PEAKS.items():
        setattr(sample, name, max(getattr(sample, name), round(getattr(levels, level), 3)))


def forget_old_samples() -> None:
    UsageSample.objects.filter(at__lt=timezone.now() - KEPT_FOR).delete()
