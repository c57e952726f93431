"""Charges a tenant once for each block that its sessions and checkpoints share on a node."""

import time
from contextlib import suppress

from django.db import transaction
from django.db.models import Count, Max, Q, QuerySet, Sum
from django.db.models.functions import Greatest

from runtimes.protocol.checkpoints import MeasureSharing
from sessions.capacity import answering
from sessions.core import locks
from sessions.core.errors import Refusal
from sessions.models import Checkpoint, Session
from sessions.nodes.node import node_named

NODE_SECONDS = 600
# A tenant with thousands of copies would otherwise keep the node measuring all the time.
REST_PER_SECOND = 10

# By tenant and node: what its rows were like at the last measurement, and the earliest time for the next.
_measured: dict[tuple[int, str], tuple[object, float]] = {}
_background = answering.SlowWork("sharing")


def _sessions() -> QuerySet[Session]:
    related = Q(parent__isnull=False) | Q(pk__in=Checkpoint.objects.values("session"))
    # One that has been evicted keeps its last figure.
    present = Session.objects.filter(state__in=Session.UNENDED, generation__gt=0, on_node=True)
    return present.filter(related, tenant__in=Checkpoint.objects.values("tenant"))


def _checkpoints() -> QuerySet[Checkpoint]:
    return Checkpoint.objects.filter(state=Checkpoint.State.READY, on_node=True)


def measure_changing() -> None:
    """What is shared changes only while a session runs, or when one of them comes or goes."""
    totals = (
        _sessions()
        .values_list("tenant", "node")
        .annotate(
            Count("pk"), Max("changed_at"), Sum("volume_bytes"), running=Count("pk", filter=Q(charged=True))
        )
    )
    sessions = {row[:2]: row[2:] for row in totals}
    stored = _checkpoints().values_list("tenant", "node").annotate(Count("pk"), Max("created_at"))
    checkpoints = {row[:2]: row[2:] for row in stored}
    keys = sessions.keys() | checkpoints.keys()

    def measure_on(name: str) -> None:
        for key in (key for key in keys if key[1] == name):
            rows, began = (sessions.get(key), checkpoints.get(key)), time.monotonic()
            last_rows, due = _measured.get(key, (None, 0.0))
            any_runs = key in sessions and sessions[key][-1]
            if began >= due and (any_runs or rows != last_rows):
                with suppress(Refusal):
                    _measure(*key)
                    _measured[key] = rows, began + REST_PER_SECOND * (time.monotonic() - began)

    _background.start((name for _, name in keys), measure_on)


def _measure(tenant: int, name: str) -> None:
    its_own = {"tenant": tenant, "node": name}
    repeated = dict(_sessions().filter(**its_own).order_by("created_at").values_list("pk", "repeated_bytes"))
    charged = dict(_checkpoints().filter(**its_own).order_by("created_at").values_list("pk", "charged_bytes"))
    found = node_named(name).call(MeasureSharing(list(repeated), list(charged)), NODE_SECONDS)
    sessions = {key: size for key, size in found.repeated_bytes.items() if size != repeated[key]}
    checkpoints = {key: size for key, size in found.checkpoint_bytes.items() if size != charged[key]}
    if sessions or checkpoints:
        with transaction.atomic():
            owners = Checkpoint.objects.filter(pk__in=checkpoints).values_list("session", flat=True)
            locks.hold(locks.tenant(tenant, shared=True), *map(locks.session, {*sessions, *owners}))
            for key, size in sessions.items():
                _sessions().filter(pk=key, node=name).update(repeated_bytes=size)
            for key, size in checkpoints.items():
                _checkpoints().filter(pk=key).update(
                    charged_bytes=size, size_bytes=Greatest("size_bytes", size)
                )
