"""Reads the queue and the capacity in use from the database, for `fairness`."""

import json
import math
import time
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.db.models import F, JSONField, Max, QuerySet, Value, Window
from django.db.models.functions import RowNumber

from runtimes import drivers
from sessions.capacity import fairness, placement, quotas
from sessions.capacity.host_state import (
    NOTHING,
    OVERDUE_SECONDS,
    Claim,
    HostState,
    Line,
    Resources,
    Sites,
    TenantPolicy,
    summed,
)
from sessions.capacity.placement import Pool
from sessions.catalog import available
from sessions.core import backlog, sql
from sessions.models import Installation, Session, Tenant

# A decision needs only the front of each line, however long that is.
MAX_PER_PASS = 16
# Tenants that cannot run side by side take turns of this many minimum run times.
RUNS_PER_TURN = 20

_CANNOT_FREEZE = [name for name, driver in drivers.DRIVERS.items() if not driver.can_freeze]
_CHARGES = """
SELECT tenant_id, priority, CAST(runtime AS TEXT), snapshot_error <> '', frozen_mb IS NOT NULL,
    COUNT(*), SUM(cpus), SUM(memory_mb), SUM(COALESCE(frozen_mb, host_memory_mb)), SUM(gpus)
FROM sandboxes_session WHERE charged {only} GROUP BY 1, 2, 3, 4, 5
"""


def turn_seconds() -> float:
    return settings.MIN_RUN_SECONDS * RUNS_PER_TURN


def can_freeze(session: Session) -> bool:
    return session.runtime.get("driver") not in _CANNOT_FREEZE


def _pins(size: Resources, *, keeps_memory: bool | None, driver: str | None) -> Resources:
    """None is what a session from before runtime classes has."""
    if driver in _CANNOT_FREEZE:
        return size._replace(memory_mb=0, gpus=0)
    return NOTHING if keeps_memory in (True, None) else Resources(host_memory_mb=size.host_memory_mb)


def claim_of(session: Session) -> Claim:
    size = Resources(1, session.cpus, session.memory_mb, session.host_memory_mb, session.gpus)
    since = session.changed_at.timestamp() if session.state == Session.State.QUEUED else time.time()
    line = Line(session.tenant_id, session.priority == Session.Priority.BATCH)
    keeps_memory = session.keeps == Session.Kept.SNAPSHOT and not session.snapshot_error
    pins = _pins(size, keeps_memory=keeps_memory, driver=session.runtime.get("driver"))
    return Claim(session.pk, line, size, since, pins, node=session.node_id if session.charged else "")


def _thaws(pool: Pool) -> list[Claim]:
    frozen = Session.objects.filter(Session.AWAITS_THAW, state=Session.State.RUNNING)
    columns = "pk", "tenant", "priority", "changed_at", "cpus", "host_memory_mb", "frozen_mb", "node"
    claims = []
    for pk, tenant, priority, since, cpus, whole_mb, kept_mb, name in frozen.values_list(*columns):
        line, memory = Line(tenant, priority == Session.Priority.BATCH), whole_mb - kept_mb
        size, pins = Resources(1, cpus, 0, memory), Resources(host_memory_mb=memory)
        claims.append(Claim(pk, line, size, since.timestamp(), pins, thaws=True, sites=pool.staying_on(name)))
    return claims


def _queued(pool: Pool, *, front_only: bool) -> QuerySet[Session]:
    queued = Session.objects.filter(Session.AWAITS_ROOM)
    if not front_only:
        return queued
    # Or those at the front that no node can run would hide the rest of their line.
    lane = [F("tenant"), F("priority"), *([] if pool.is_one_machine else placement.SAME_NEEDS)]
    place = Window(RowNumber(), partition_by=lane, order_by="changed_at")
    return Session.objects.filter(
        pk__in=queued.annotate(place=place).filter(place__lte=MAX_PER_PASS).values("pk")
    )


def awaiting_machines() -> QuerySet[Session, tuple[Any, ...]]:
    awaiting = Session.objects.filter(Session.AWAITS_MACHINE).order_by("changed_at")
    return awaiting.values_list("pk", "reason", "reason_detail")


def awaiting_images() -> QuerySet[Session, tuple[Any, ...]]:
    awaiting = Session.objects.filter(Session.AWAITS_IMAGE).order_by("changed_at")
    return awaiting.values_list("pk", "reason", "reason_detail")


def waiting(pool: Pool, *, front_only: bool) -> list[Claim]:
    """Only the front has its `pins`, since only it can start."""
    if not backlog.has("waiting"):
        return []
    claims, queued = _thaws(pool), _queued(pool, front_only=front_only)
    columns = "pk", "tenant", "priority", "changed_at", "cpus", "memory_mb", "host_memory_mb", "gpus"
    rows = list(queued.values_list("runtime" if front_only else Value(None, JSONField()), *columns))
    sites = pool.sites_among(queued) if rows else {}
    for runtime, pk, tenant, priority, since, *amounts in rows:
        line, size, runtime = (
            Line(tenant, priority == Session.Priority.BATCH),
            Resources(1, *amounts),
            runtime or {},
        )
        pins = _pins(size, keeps_memory=runtime.get("keeps_memory"), driver=runtime.get("driver"))
        # One may have left the queue between the two queries.
        if pool.is_one_machine or pk in sites:
            claims.append(Claim(pk, line, size, since.timestamp(), pins, sites=sites.get(pk, Sites())))
    return claims


def _charges(
    tenants: tuple[int, ...] = (),
) -> tuple[dict[Line, Resources], dict[int, Resources], dict[int, Resources]]:
    """What each line holds. By tenant, what cannot be taken back without loss, and what of that is frozen."""
    in_use, pinned, frozen = dict[Line, Resources](), dict[int, Resources](), dict[int, Resources]()
    rows = sql.rows(_CHARGES.format(only="AND tenant_id IN %(ids)s" if tenants else ""), ids=tenants)
    for tenant, priority, text, failed, is_frozen, count, cpus, memory_mb, host_mb, gpus in rows:
        line, runtime = Line(tenant, priority == Session.Priority.BATCH), json.loads(text)
        memory = Resources(host_memory_mb=int(host_mb))
        whole = memory._replace(running=count, cpus=cpus)
        size = (memory if is_frozen else whole)._replace(memory_mb=int(memory_mb), gpus=gpus)
        in_use[line] = in_use.get(line, NOTHING).plus(size)
        if failed or is_frozen or runtime.get("keeps_memory") is False:
            pins = whole if runtime.get("driver") in _CANNOT_FREEZE else memory
            pinned[tenant] = pinned.get(tenant, NOTHING).plus(pins)
            frozen[tenant] = frozen.get(tenant, NOTHING).plus(memory if is_frozen else NOTHING)
    return in_use, pinned, frozen


def _yielded() -> dict[int, float]:
    lately = datetime.fromtimestamp(time.time() - max(turn_seconds(), OVERDUE_SECONDS), UTC)
    if not sql.rows("SELECT 1 FROM sandboxes_session WHERE yielded_at > %(lately)s LIMIT 1", lately=lately):
        return {}
    times = Session.objects.filter(yielded_at__gt=lately).values_list("tenant", "yielded_at")
    return {tenant: at.timestamp() for tenant, at in times.order_by("yielded_at") if at}


def _batch_ended(claims: Collection[Claim]) -> dict[int, float]:
    """Only where that can change a rank, so that most decisions need no query."""
    lately = time.time() - OVERDUE_SECONDS
    if not (tenants := {claim.line.tenant for claim in claims if claim.line.batch and claim.since <= lately}):
        return {}
    ended = Session.objects.filter(
        state__in=(Session.State.SUSPENDED, Session.State.ENDED),
        tenant__in=tenants,
        priority=Session.Priority.BATCH,
        changed_at__gt=datetime.fromtimestamp(lately, UTC),
        generation__gt=0,
    )
    return {tenant: at.timestamp() for tenant, at in ended.values_list("tenant").annotate(Max("changed_at"))}


def _policies(ids: Iterable[int], installation: Installation) -> dict[int, TenantPolicy]:
    policies = {}
    for tenant in sql.objects(Tenant, "WHERE id IN %(ids)s", ids=tuple(ids)):
        quota = quotas.quota_of(tenant, installation)
        policies[tenant.pk] = TenantPolicy(
            Resources(quota.max_running, quota.cpus, quota.memory_mb, math.inf, quota.gpus), quota.weight
        )
    return policies


def uncontested_node(
    claim: Claim, others: list[Claim], likely: str, installation: Installation, pool: Pool
) -> str | None:
    """Its node, if that can be told from one node's sessions and a few tenants', as it usually can.

    The full decision reads every running session, while each other start waits for the lock.
    """
    if not (names := claim.sites.nodes):
        return None
    at_hand = [name for name in names if claim.sites.data and not claim.sites.missing_on(name)]
    name = likely if likely in (at_hand or names) else min(at_hand, default=None)
    heads = [lane[0] for lane in fairness.lanes_of(others).values() if not lane[0].sites.wait]
    if name is None or claim.line.batch or any(head.line.tenant == claim.line.tenant for head in heads):
        return None
    tenants = tuple({each.line.tenant for each in (claim, *heads)})
    in_use, pinned, _ = _charges(tenants)
    if claim.line.tenant in pinned:
        return None
    policies, nodes = _policies(tenants, installation), pool.nodes(installation, only=name)
    state = HostState(time.time(), *summed(nodes.values()), policies, in_use, nodes=nodes)
    # One that waits for its own quota reserves nothing against another tenant.
    if state.quota_shortage(claim) or not all(map(state.quota_shortage, heads)):
        return None
    return state.choose_node(claim, [name])


def state_for(claims: Collection[Claim], installation: Installation, pool: Pool) -> HostState:
    """With the terms of the tenants that run, and of those that these claims belong to."""
    if pool.is_one_machine:
        nodes, (host,) = None, pool.rows
        capacity, disk_mb = placement.capacity_of(host, installation), placement.snapshot_room_mb(host)
    else:
        nodes = pool.nodes(installation)
        capacity, disk_mb = summed(nodes.values())
    (in_use, pinned, frozen), usual = _charges(), available.default_limits()
    policies = _policies({line.tenant for line in (*in_use, *(each.line for each in claims))}, installation)
    return HostState(
        now=time.time(),
        capacity=capacity,
        disk_mb=disk_mb,
        policies=policies,
        held=in_use,
        batch_ended=_batch_ended(claims),
        yielded=_yielded(),
        pinned=pinned,
        frozen=frozen,
        least_share=Resources(1, usual["cpus"], usual["memory_mb"], math.inf),
        has_other_tenants=len(sql.rows("SELECT 1 FROM sandboxes_tenant WHERE active LIMIT 2")) > 1,
        nodes=nodes,
    )
