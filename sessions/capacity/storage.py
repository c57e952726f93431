"""Measuring what tenants store, and refusing more once they are past their quota."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet, Sum
from django.utils import timezone
from msgspec import structs

from runtimes.base.sizes import MIB
from runtimes.protocol.lifecycle import PackSnapshot
from runtimes.protocol.node import GetSizes, SetStorageQuotas, StorageQuota
from sessions.capacity import answering, host_disk, quotas, usage
from sessions.core import access, locks, sql
from sessions.core.errors import Refusal, TooMany, Unavailable
from sessions.core.fields import assign
from sessions.models import Artifact, Installation, Session, Tenant
from sessions.nodes import node
from sessions.nodes.node import node_named, node_of

MEASURED_AT_ONCE = 500
PACK_SECONDS = 1800
RETRY_AFTER_SECONDS = 300

_CHARGED_VOLUMES = """
SELECT tenant_id, node_id, id, volume_bytes FROM sandboxes_session WHERE charged AND tenant_id IN %(ids)s
"""

_packing = answering.SlowWork("packing")


def require_room(tenant: Tenant, adding_bytes: int = 0) -> None:
    current = Tenant.objects.filter(pk=tenant.pk).first() or tenant
    used = usage.usage_of(tenant)
    check(tenant, used.storage_bytes + adding_bytes, quotas.quota_of(current))
    host_disk.require_share(tenant, used, adding_bytes)


def check(tenant: Tenant, stored_bytes: int, quota: quotas.Quota) -> None:
    if stored_bytes > quota.storage_mb * MIB or not quota.storage_mb:
        raise TooMany(
            "storage_quota",
            f"{tenant} has a quota of {quota.storage_mb} MB, and this needs {stored_bytes / MIB:.0f} MB. "
            "Delete sessions or uploads, or ask the operator for more.",
            retry_after_seconds=RETRY_AFTER_SECONDS,
        )


def measure(sessions: Sequence[Session]) -> None:
    """Ask their nodes what these sessions hold. If one is away, the worker asks again."""
    # An evicted session keeps the sizes that it had.
    present = [session for session in sessions if session.on_node]
    found: dict[UUID, dict[str, int]] = {}
    for client, ids in node.by_node(present):
        with suppress(Unavailable):
            answer = client.call(GetSizes(ids), answering.timeout_seconds())
            found |= {key: structs.asdict(sizes) for key, sizes in answer.items()}
    changed = [
        session
        for session in present
        if session.id in found
        and not (session.measured and found[session.id].items() <= vars(session).items())
    ]
    if changed:
        with transaction.atomic():
            locks.hold(*(locks.session(session.pk) for session in changed))
            for session in changed:
                _store_sizes(session, found[session.id])


def _store_sizes(session: Session, sizes: dict[str, int]) -> None:
    # A figure from before a suspension must not replace the one from after it.
    unmoved = Session.objects.filter(
        pk=session.pk, state=session.state, operation=session.operation, node=session.node_id, on_node=True
    )
    if session.parent_id and not session.volume_bytes:
        # Until `shared_blocks` has measured it, or ten new copies would look like ten disks.
        sizes["repeated_bytes"] = sizes["volume_bytes"]
    unmoved.update(measured=True, **sizes)
    assign(session, sizes)


def measure_changing() -> None:
    """A session that sleeps was measured when it fell asleep, and does not change."""
    sessions, ids = Session.objects.values_list("node", "pk", "on_node"), defaultdict(list)
    for name, key, on_node in {*sessions.filter(charged=True), *sessions.filter(measured=False)}:
        ids[name if on_node else ""].append(key)
    if evicted := ids.pop("", None):
        unmeasured = Session.objects.filter(pk__in=evicted[:MEASURED_AT_ONCE], on_node=False, measured=False)
        with transaction.atomic():
            locks.hold_sessions(unmeasured).update(measured=True)

    def measure_on(name: str) -> None:
        for start in range(0, len(ids[name]), MEASURED_AT_ONCE):
            measure(list(Session.objects.filter(pk__in=ids[name][start : start + MEASURED_AT_ONCE])))

    answering.ask_each(ids, measure_on)
    if running := list(Tenant.objects.filter(pk__in=Session.objects.filter(charged=True).values("tenant"))):
        given, seconds = _node_quotas(running), answering.timeout_seconds()
        answering.ask_each(given, lambda name: node_named(name).call(SetStorageQuotas(given[name]), seconds))


def quota_for_launch(session: Session) -> StorageQuota:
    return _node_quotas([access.tenant_by_id(session.tenant_id)], session.node_id)[session.node_id][0]


def _node_quotas(tenants: Sequence[Tenant], only: str = "") -> dict[str, list[StorageQuota]]:
    """By node, what it needs in order to hold running sessions to `storage_mb`.

    What a tenant has left is divided among the nodes by its sessions there, or each would allow all of it.
    """
    ids = tuple(tenant.pk for tenant in tenants)
    volumes: dict[int, dict[str, dict[UUID, int]]] = {key: defaultdict(dict) for key in ids}
    # Read before the totals, so that growth that is measured in between counts twice, and is not missed.
    for tenant_id, name, key, size in sql.rows(_CHARGED_VOLUMES, ids=ids):
        volumes[tenant_id][name][UUID(str(key))] = size
    usages, installation, found = usage.usage_by_tenant(tenants), Installation.current(), defaultdict(list)
    on_nodes = host_disk.bytes_on_nodes(ids) if settings.HAS_BUCKET else {}
    for tenant in tenants:
        stored, by_node = usages[tenant.pk].storage_bytes, volumes[tenant.pk]
        left = quotas.quota_of(tenant, installation).storage_mb * MIB - stored
        count = sum(map(len, by_node.values()))
        for name in [only] if only else list(by_node):
            share = left * len(by_node[name]) // count if left > 0 and count else left
            elsewhere = max(0, stored - on_nodes.get((tenant.pk, name), 0)) if settings.HAS_BUCKET else 0
            found[name].append(StorageQuota(str(tenant.pk), stored + share, stored, elsewhere, by_node[name]))
    return found


def pack_cold_snapshots() -> None:
    """One at a time on each node, the oldest first."""
    cold = timezone.now() - timedelta(seconds=settings.COMPRESS_AFTER_SECONDS)
    due = Session.objects.filter(to_pack=True, changed_at__lte=cold).order_by("changed_at")
    if settings.HAS_BUCKET:
        with transaction.atomic():
            locks.hold_sessions(due.filter(on_node=False)).update(to_pack=False)
    names = due.order_by().values_list("node", flat=True).distinct()
    _packing.start(names, lambda name: _pack(due.filter(node=name)))


def _pack(due: QuerySet[Session]) -> None:
    while session := due.first():
        try:
            if session.state in Session.ASLEEP and session.on_node:
                node_of(session).call(PackSnapshot(session.id), timeout=PACK_SECONDS)
        except Refusal as refusal:
            if refusal.code in ("node_unavailable", "node_lost"):
                return
        # Also after a failure, as on a full disk: it is whole, and must not hold up the others.
        Session.objects.filter(pk=session.pk, operation=session.operation).update(
            to_pack=False, measured=False
        )


def recount_artifacts(tenant_id: int) -> None:
    """Kept on the tenant, since admission cannot wait for a sum over a million artifacts."""
    kept = Artifact.objects.filter(session__tenant=tenant_id, expired=False)
    Tenant.objects.filter(pk=tenant_id).update(artifact_bytes=kept.aggregate(total=Sum("size"))["total"] or 0)
