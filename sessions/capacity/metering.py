"""Cuts each session's life into intervals for the usage history, so that every second is counted once.

An interval is cut in the transaction that changes the session's charge, and by the worker while it lasts.
"""

import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from runtimes.protocol.lifecycle import GetStatuses, Status
from runtimes.protocol.records import Meter
from sessions.capacity import answering, usage_history
from sessions.core import locks
from sessions.models import Session, UsageInterval
from sessions.nodes.node import node_named

State = Session.State

# An update holds up other writers, so the more sessions it has, the longer until the next.
REST_PER_SESSION_SECONDS, LONGEST_REST_SECONDS = 0.1, 60
CUT_AT_ONCE = 500
_READ = (
    *("tenant", "state", "generation", "charged", "frozen_mb", "cpus", "memory_mb"),
    *("metered_at", "metered_cpu_seconds"),
)

_due_at = 0.0


def _cut(session: Session, now: datetime, meter: Meter | None) -> UsageInterval | None:
    """Move the session's two marks forward, in memory, and return what lies between."""
    began, used = session.metered_at, 0.0
    if meter and session.charged:
        # A host that was off for a week has not run its sandboxes for that week.
        if session.state not in (State.QUEUED, State.QUARANTINED):
            now = min(now, datetime.fromtimestamp(meter.alive_at, UTC))
        counted = meter.cpu_seconds if session.metered_cpu_seconds is None else session.metered_cpu_seconds
        used = max(0.0, meter.cpu_seconds - counted)
        if meter.cpu_seconds:
            session.metered_cpu_seconds = max(counted, meter.cpu_seconds)
    session.metered_at = ended = max(began, now)
    if ended > began and (session.charged or session.state == State.QUEUED):
        running = session.charged and not session.awaits_thaw
        return UsageInterval(
            tenant_id=session.tenant_id,
            began=began,
            ended=ended,
            running=running,
            queued=session.state == State.QUEUED,
            cpus=session.cpus * running,
            memory_mb=session.memory_mb * session.charged,
            used_cpu_seconds=used,
        )
    if used:
        # Read from the cgroup of a sandbox that died unseen.
        began -= timedelta(seconds=1)
        return UsageInterval(tenant_id=session.tenant_id, began=began, ended=ended, used_cpu_seconds=used)
    return None


def close_interval(row: QuerySet[Session], meter: Meter | None) -> dict[str, Any]:
    """For the transaction that changes a session's charge. It must also store the fields returned."""
    # Read again, since a freeze or the worker may have cut it since the caller read it.
    if (session := row.only(*_READ).first()) is None:
        return {}
    now = timezone.now()
    if interval := _cut(session, now, meter):
        interval.save()
    return {"metered_at": max(now, session.metered_at), "metered_cpu_seconds": session.metered_cpu_seconds}


def update_when_due() -> None:
    global _due_at
    if time.monotonic() < _due_at:
        return
    now, ids, seconds = timezone.now(), defaultdict(list), answering.timeout_seconds()
    for name, key in Session.objects.filter(charged=True).values_list("node", "pk"):
        ids[name].append(key)
    answers = answering.ask_each(ids, lambda name: node_named(name).call(GetStatuses(ids[name]), seconds))
    statuses = {key: status for found in answers.values() for key, status in found.items()}
    count = update(now, statuses)
    _due_at = time.monotonic() + min(count * REST_PER_SESSION_SECONDS, LONGEST_REST_SECONDS)


def update(now: datetime, statuses: dict[UUID, Status]) -> int:
    """Bring the history up to `now`, which is from before the statuses. Returns the number of sessions."""
    sessions = Session.objects.filter(Q(charged=True) | Q(state=State.QUEUED), metered_at__lt=now)
    ids = list(sessions.values_list("pk", flat=True))
    if not (ids or UsageInterval.objects.exists()):
        return 0
    # A few at a time, since their sessions wait meanwhile. They are added together, or no peak would show.
    for start in range(CUT_AT_ONCE, len(ids), CUT_AT_ONCE):
        with transaction.atomic():
            UsageInterval.objects.bulk_create(
                _cut_all(sessions, ids[start : start + CUT_AT_ONCE], now, statuses)
            )
    with transaction.atomic():
        usage_history.add_intervals(_cut_all(sessions, ids[:CUT_AT_ONCE], now, statuses))
    return len(ids)


def _cut_all(
    due: QuerySet[Session], ids: list[UUID], now: datetime, statuses: dict[UUID, Status]
) -> list[UsageInterval]:
    locks.hold(*map(locks.session, ids))
    sessions, intervals, differing = due.filter(pk__in=ids), [], []
    for session in sessions.only(*_READ):
        status, counted = statuses.get(session.pk), session.metered_cpu_seconds
        # With no word from its node it may be gone, so it waits for a later update.
        meter = status.outcome.meter if status and status.generation == session.generation else Meter()
        if interval := _cut(session, now, meter):
            intervals.append(interval)
        if (session.metered_at, session.metered_cpu_seconds) != (now, counted):
            differing.append(session)
    sessions.update(metered_at=now)
    for session in differing:
        session.save(update_fields=["metered_at", "metered_cpu_seconds"])
    return intervals
