"""Charges a tenant once for each block that its sessions and checkpoints share."""

import time
from contextlib import suppress

from django.db import transaction
from django.db.models import Count, Max, Q, QuerySet, Sum
from django.db.models.functions import Greatest

from runtimes.protocol.checkpoints import MeasureSharing
from sessions.core.errors import Refusal
from sessions.models import Checkpoint, Session
from sessions.nodes.node import LOCAL, node_named

NODE_SECONDS = 600
# A tenant with thousands of copies would otherwise keep the node measuring all the time.
REST_PER_SECOND = 10

# By tenant: what its rows were like at the last measurement, and the earliest time for the next.
_measured: dict[int, tuple[object, float]] = {}


def _sessions() -> QuerySet[Session]:
    related = Q(parent__isnull=False) | Q(pk__in=Checkpoint.objects.values("session"))
    return Session.objects.filter(
        related, tenant__in=Checkpoint.objects.values("tenant"), state__in=Session.UNENDED, generation__gt=0
    )


def _checkpoints() -> QuerySet[Checkpoint]:
    return Checkpoint.objects.filter(state=Checkpoint.State.READY)


def measure_changing() -> None:
    """What is shared changes only while a session runs, or when one of them comes or goes."""
    totals = (
        _sessions()
        .values_list("tenant")
        .annotate(
            Count("pk"), Max("changed_at"), Sum("volume_bytes"), running=Count("pk", filter=Q(charged=True))
        )
    )
    sessions = {row[0]: row[1:] for row in totals}
    stored = _checkpoints().values_list("tenant").annotate(Count("pk"), Max("created_at"))
    checkpoints = {row[0]: row[1:] for row in stored}
    for tenant in sessions.keys() | checkpoints.keys():
        rows, began = (sessions.get(tenant), checkpoints.get(tenant)), time.monotonic()
        last_rows, due = _measured.get(tenant, (None, 0.0))
        any_runs = tenant in sessions and sessions[tenant][-1]
        if began >= due and (any_runs or rows != last_rows):
            with suppress(Refusal):
                _measure(tenant)
                _measured[tenant] = rows, began + REST_PER_SECOND * (time.monotonic() - began)


def _measure(tenant: int) -> None:
    repeated = dict(
        _sessions().filter(tenant=tenant).order_by("created_at").values_list("pk", "repeated_bytes")
    )
    charged = dict(
        _checkpoints().filter(tenant=tenant).order_by("created_at").values_list("pk", "charged_bytes")
    )
    found = node_named(LOCAL).call(MeasureSharing(list(repeated), list(charged)), NODE_SECONDS)
    sessions = {key: size for key, size in found.repeated_bytes.items() if size != repeated[key]}
    checkpoints = {key: size for key, size in found.checkpoint_bytes.items() if size != charged[key]}
    if sessions or checkpoints:
        with transaction.atomic():
            for key, size in sessions.items():
                _sessions().filter(pk=key).update(repeated_bytes=size)
            for key, size in checkpoints.items():
                _checkpoints().filter(pk=key).update(
                    charged_bytes=size, size_bytes=Greatest("size_bytes", size)
                )
