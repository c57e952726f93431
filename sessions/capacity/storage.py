"""Measuring what tenants store, and refusing more once they are past their quota."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import Sum
from django.utils import timezone
from msgspec import structs

from runtimes.base.sizes import MIB
from runtimes.protocol.lifecycle import PackSnapshot
from runtimes.protocol.node import GetSizes, SetStorageQuotas, StorageQuota
from sessions.capacity import host_disk, quotas, usage
from sessions.core import sql
from sessions.core.errors import Refusal, TooMany, Unavailable
from sessions.core.fields import assign
from sessions.models import Artifact, Installation, Session, Tenant
from sessions.nodes import node
from sessions.nodes.node import node_of

MEASURED_AT_ONCE = 500
PACK_SECONDS = 1800
RETRY_AFTER_SECONDS = 300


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
    """Ask the node what these sessions hold on its disk. If it is away, the worker asks again."""
    with suppress(Unavailable):
        found = {
            key: structs.asdict(sizes)
            for client, ids in node.by_node(sessions)
            for key, sizes in client.call(GetSizes(ids)).items()
        }
        changed = [
            session
            for session in sessions
            if not (session.measured and found[session.id].items() <= vars(session).items())
        ]
        if changed:
            with transaction.atomic():
                for session in changed:
                    # A figure from before a suspension must not replace the one from after it.
                    unmoved = Session.objects.filter(
                        pk=session.pk, state=session.state, operation=session.operation
                    )
                    if session.parent_id and not session.volume_bytes:
                        # Until `shared_blocks` has measured it, or ten new copies would look like ten disks.
                        found[session.id]["repeated_bytes"] = found[session.id]["volume_bytes"]
                    unmoved.update(measured=True, **found[session.id])
                    assign(session, found[session.id])


def measure_changing() -> None:
    """A session that sleeps was measured when it fell asleep, and does not change."""
    sessions = Session.objects.values_list("pk", flat=True)
    ids = list({*sessions.filter(charged=True), *sessions.filter(measured=False)})
    for start in range(0, len(ids), MEASURED_AT_ONCE):
        measure(list(Session.objects.filter(pk__in=ids[start : start + MEASURED_AT_ONCE])))
    if running := list(Tenant.objects.filter(pk__in=Session.objects.filter(charged=True).values("tenant"))):
        with suppress(Unavailable):
            node.node_named(node.LOCAL).call(SetStorageQuotas(node_quotas(running)))


def node_quotas(tenants: Sequence[Tenant]) -> list[StorageQuota]:
    """What the node needs in order to hold running sessions to `storage_mb`."""
    volumes: dict[int, dict[UUID, int]] = defaultdict(dict)
    charged = sql.rows(
        "SELECT tenant_id, id, volume_bytes FROM sandboxes_session WHERE charged AND tenant_id IN %(ids)s",
        ids=tuple(tenant.pk for tenant in tenants),
    )
    # Read before the totals, so that growth that is measured in between counts twice, and is not missed.
    for tenant_id, key, size in charged:
        volumes[tenant_id][UUID(str(key))] = size
    usages, installation = usage.usage_by_tenant(tenants), Installation.current()
    return [
        StorageQuota(
            str(tenant.pk),
            quotas.quota_of(tenant, installation).storage_mb * MIB,
            usages[tenant.pk].storage_bytes,
            host_disk.bucket_bytes(usages[tenant.pk]),
            volumes[tenant.pk],
        )
        for tenant in tenants
    ]


def pack_cold_snapshots() -> None:
    """One at a time, the oldest first."""
    cold = timezone.now() - timedelta(seconds=settings.COMPRESS_AFTER_SECONDS)
    while (
        session := Session.objects.filter(to_pack=True, changed_at__lte=cold).order_by("changed_at").first()
    ):
        try:
            if session.state in Session.ASLEEP:
                node_of(session).call(PackSnapshot(session.id), timeout=PACK_SECONDS)
        except Refusal as refusal:
            if refusal.code == "node_unavailable":
                return
        # Also after a failure, as on a full disk: it is whole, and must not hold up the others.
        Session.objects.filter(pk=session.pk, operation=session.operation).update(
            to_pack=False, measured=False
        )


def recount_artifacts(tenant_id: int) -> None:
    """Kept on the tenant, since admission cannot wait for a sum over a million artifacts."""
    kept = Artifact.objects.filter(session__tenant=tenant_id, expired=False)
    Tenant.objects.filter(pk=tenant_id).update(artifact_bytes=kept.aggregate(total=Sum("size"))["total"] or 0)
