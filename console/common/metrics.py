"""GET /metrics, for Prometheus. The gauges are read from the database at each scrape."""

import hmac
from collections import Counter
from collections.abc import Iterator, Mapping

from django.conf import settings
from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.views.decorators.http import require_safe
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from console.common import problems, revocation, traffic
from runtimes.base.sizes import MIB
from sessions.capacity import demand, host_capacity, quotas, usage
from sessions.core import access
from sessions.core.errors import Refusal, Unauthenticated
from sessions.models import Artifact, Installation, Node, Session, Tenant
from sessions.people import tokens
from sessions.stored import uploading

TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


def _gauge(name: str, summary: str, value: float) -> Metric:
    return GaugeMetricFamily(f"stockade_{name}", summary, value=float(value))


def _gauges(name: str, summary: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"stockade_{name}", summary, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _sessions() -> Iterator[Metric]:
    counts = dict(Session.objects.values_list("state").annotate(Count("state")))
    by_state = {state: counts.get(state, 0) for state in Session.State.values}
    yield _gauges("sessions", "Sessions in each state.", "state", by_state)


def _tenants() -> Iterator[Metric]:
    used = GaugeMetricFamily("stockade_tenant_usage", "Current usage.", labels=["tenant", "resource"])
    allowed = GaugeMetricFamily("stockade_tenant_quota", "Quota limits.", labels=["tenant", "resource"])
    tenants, installation = list(Tenant.objects.all()), Installation.current()
    usages = usage.usage_by_tenant()
    for tenant in tenants:
        now, quota = usages[tenant.pk], quotas.quota_of(tenant, installation)
        for resource, (amount, limit) in {
            "running": (now.running, quota.max_running),
            "queued": (now.queued, quota.max_queued),
            "sessions": (now.sessions, quota.max_sessions),
            "cpus": (now.cpus, quota.cpus),
            "memory_bytes": (now.memory_mb * MIB, quota.memory_mb * MIB),
            "gpus": (now.gpus, quota.gpus),
            "storage_bytes": (now.storage_bytes, quota.storage_mb * MIB),
        }.items():
            used.add_metric([tenant.slug, resource], amount)
            allowed.add_metric([tenant.slug, resource], limit)
    yield from (used, allowed)
    pending = Artifact.objects.filter(state=Artifact.State.PENDING).values_list("session__tenant")
    counts = dict(pending.annotate(Count("pk")))
    by_slug = {tenant.slug: counts.get(tenant.pk, 0) for tenant in tenants}
    yield _gauges("pending_artifacts", "Artifacts that wait for a review.", "tenant", by_slug)


def _host() -> Iterator[Metric]:
    host, now = host_capacity.report(), timezone.now()
    for name, summary, running, cpus, memory_mb in (
        (
            "capacity",
            "Host capacity limits.",
            host.limits.max_running,
            host.limits.cpus,
            host.limits.memory_mb,
        ),
        ("usage", "Host capacity allocated to sessions.", host.running, host.cpus, host.memory_mb),
    ):
        amounts = {"running": running, "cpus": cpus, "memory_bytes": memory_mb * MIB}
        yield _gauges(f"host_{name}", summary, "resource", amounts)
    yield _gauge("host_disk_bytes", "The size of the nodes' disks.", host.disk_mb * MIB)
    yield _gauge("host_disk_free_bytes", "Free space on the nodes' disks.", host.disk_free_mb * MIB)
    yield _gauge("queue_length", "Queued sessions.", host.queued)
    waited = now - (host.oldest_queued_at or now)
    yield _gauge("queue_oldest_wait_seconds", "The longest current wait.", waited.total_seconds())
    yield _gauge("quarantined_sessions", "Sessions whose stop was not confirmed.", host.quarantined)
    yield _gauge("node_up", "1 if a node answers.", host.node_healthy)
    yield _gauge("worker_up", "1 if the worker has reported lately.", host.worker_healthy)


def _nodes() -> Iterator[Metric]:
    reports, labels = host_capacity.nodes_with_use(), ["node", "resource"]
    capacity = GaugeMetricFamily("stockade_node_capacity", "Each node's limits.", labels=labels)
    used = GaugeMetricFamily("stockade_node_usage", "What its sessions are charged.", labels=labels)
    for each in reports:
        for family, amounts in (capacity, each.limits), (used, each.used):
            family.add_metric([each.node.name, "running"], amounts.max_running)
            family.add_metric([each.node.name, "cpus"], amounts.cpus)
            family.add_metric([each.node.name, "memory_bytes"], amounts.memory_mb * MIB)
    yield from (capacity, used)
    rows = [each.node for each in reports]
    states = Counter(row.shown_state for row in rows)
    by_state = {state: states[state] for state in (*Node.State.values, "lost")}
    yield _gauges("nodes", "Nodes in each state.", "state", by_state)
    answers = {row.name: row.answers and not row.lost_at for row in rows}
    yield _gauges("node_answers", "1 if it answered when it was last asked.", "node", answers)
    free = {row.name: row.disk_free_mb * MIB for row in rows}
    yield _gauges("node_disk_free_bytes", "Free space on each node's disk.", "node", free)
    now = demand.current()
    yield _gauge("sessions_awaiting_nodes", "Queued sessions that another node would start.", now.waiting)
    yield _gauge("nodes_wanted", "How many nodes the running sessions and those would fill.", now.nodes)


def _bucket() -> Iterator[Metric]:
    if not settings.HAS_BUCKET:
        return
    waiting = uploading.backlog()
    yield _gauge("store_backlog", "Sleeping sessions and checkpoints not yet in the bucket.", waiting.count)
    yield _gauge(
        "store_backlog_oldest_seconds", "The longest current wait.", waiting.oldest_wait.total_seconds()
    )
    yield _gauge("store_failing", "Sessions and checkpoints whose uploads keep failing.", waiting.failing)


class _InstallationCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        for part in (_sessions, _tenants, _host, _nodes, _bucket):
            yield from part()


_registry = CollectorRegistry()
for _collector in (_InstallationCollector(), traffic.REQUESTS, traffic.DURATIONS):
    _registry.register(_collector)
ProcessCollector(registry=_registry)


def _authorise(request: HttpRequest) -> None:
    secret = revocation.bearer_secret(request.headers.get("Authorization"))
    if not secret:
        raise Unauthenticated(
            "token_required", "Send STOCKADE_METRICS_TOKEN, or an operator's token, as a bearer token."
        )
    if not (settings.METRICS_TOKEN and hmac.compare_digest(secret.encode(), settings.METRICS_TOKEN.encode())):
        request.auth = actor = tokens.authenticate(secret)  # type: ignore[attr-defined]
        access.require_operator(actor)


@require_safe
def metrics(request: HttpRequest) -> HttpResponse:
    try:
        _authorise(request)
    except Refusal as refusal:
        return problems.problem_for(refusal)
    return HttpResponse(generate_latest(_registry), content_type=TEXT_FORMAT)
