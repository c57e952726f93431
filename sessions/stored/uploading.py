"""Choosing what each node uploads next, in the background of whichever process asks."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Count, Min, Q, QuerySet
from django.utils import timezone

from sessions.core import background, locks
from sessions.models import Checkpoint, Session, StoredState
from sessions.stored import states
from sessions.stored.uploads import CheckpointUpload, SessionUpload, Upload

# Before this many in a row, a failure may be no more than a restart.
LASTING_FAILURES = 3

# By node: the tenant that it served last.
_turns: dict[str, int] = {}


def _sessions() -> QuerySet[Session]:
    # Written as the index's condition is, or SQLite would not use that.
    return Session.objects.filter(Q(store_at__isnull=False) & ~Q(state=Session.State.ENDED))


def _checkpoints() -> QuerySet[Checkpoint]:
    return Checkpoint.objects.filter(store_at__isnull=False, state=Checkpoint.State.READY)


def _due(node: str) -> tuple[QuerySet[Checkpoint], QuerySet[Session]]:
    due = {"node": node, "store_at__lte": timezone.now()}
    unsettled = (*Session.IN_TRANSIT, Session.State.QUARANTINED)
    return _checkpoints().filter(**due), _sessions().filter(**due).exclude(state__in=unsettled)


def _under_way() -> QuerySet[StoredState]:
    return StoredState.objects.filter(state=StoredState.State.UPLOADING, check_at__gt=timezone.now())


def start(node: str) -> None:
    """Have one more thread upload whatever is due on that node. It returns at once."""
    for slot in range(settings.MAX_STORES if settings.HAS_BUCKET else 0):
        if not background.is_running(key := ("upload", node, slot)):
            background.start(key, partial(_work, node))
            return


def start_after_commit(node: str) -> None:
    if settings.HAS_BUCKET:
        transaction.on_commit(partial(start, node), robust=True)


def _work(node: str) -> None:
    while upload := _choose(node):
        if claimed := _claim(upload):
            start(node)
            # While the bucket or the node is away, the worker's beat sets the pace.
            if not claimed.run():
                return


def _tenants_with_room(node: str) -> Q | None:
    """None if the node is at its limit. No tenant may take its last place, unless it has only one."""
    busy = list(
        _under_way().filter(node=node).exclude(key__tenant=None).values_list("key__tenant", flat=True)
    )
    if len(busy) >= settings.MAX_STORES:
        return None
    return ~Q(tenant__in={tenant for tenant in busy if busy.count(tenant) >= settings.MAX_STORES - 1})


def _choose(node: str) -> Upload | None:
    """Tenants take turns. A tenant's checkpoints come first, since a copy may be waiting for one."""
    if (with_room := _tenants_with_room(node)) is None:
        return None
    for after in dict.fromkeys((_turns.get(node, 0), 0)):
        firsts: list[Any] = [
            rows.filter(with_room, tenant__gt=after).order_by("tenant", "store_at").first()
            for rows in _due(node)
        ]
        if row := min(filter(None, firsts), key=lambda row: row.tenant_id, default=None):
            _turns[node] = row.tenant_id
            return _upload_of(row)
    return None


def _upload_of(row: Session | Checkpoint) -> Upload:
    return SessionUpload(row) if isinstance(row, Session) else CheckpointUpload(row)


@transaction.atomic
def _claim(chosen: Upload) -> Upload | None:
    node = chosen.row.node_id
    locks.hold(*chosen.locks, locks.named(f"states: claims on {node}"))
    if (with_room := _tenants_with_room(node)) is None:
        return None
    due = _due(node)[isinstance(chosen, SessionUpload)]
    if not (row := due.filter(with_room, pk=chosen.row.pk).first()):
        return None
    upload = _upload_of(row)
    if not upload.is_needed():
        upload.rows.update(store_at=None)
    elif row.upload and _under_way().filter(pk=row.upload).exists():
        # That one says what is due as it ends.
        upload.rows.update(store_at=timezone.now() + states.CLAIM)
    else:
        upload.begin()
        return upload
    return None


def start_if_due(node: str) -> None:
    if any(rows.exists() for rows in _due(node)):
        start(node)


@dataclass(frozen=True)
class Backlog:
    """The sleeping sessions and the checkpoints that have yet to reach the bucket."""

    count: int
    oldest_wait: timedelta
    # Those, and running sessions, whose uploads keep failing; and the cause for one of them.
    failing: int
    error: str


def backlog() -> Backlog:
    now, count, oldest = timezone.now(), 0, list[datetime]()
    # By exclusion, or SQLite would go through every sleeping session.
    awake = [state for state in Session.State.values if state not in Session.ASLEEP]
    asleep = _sessions().filter(generation__gt=0, in_bucket=False).exclude(state__in=awake)
    for rows, since in ((asleep, "changed_at"), (_checkpoints(), "created_at")):
        totals = rows.aggregate(count=Count("pk"), oldest=Min(since))
        count += totals["count"]
        oldest.append(totals["oldest"] or now)
    failing = [rows.filter(store_failures__gte=LASTING_FAILURES) for rows in (_sessions(), _checkpoints())]
    errors = [error for rows in failing for error in rows.values_list("store_error", flat=True)[:1]]
    return Backlog(count, now - min(oldest), sum(rows.count() for rows in failing), next(iter(errors), ""))
