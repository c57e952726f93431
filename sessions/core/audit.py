"""The audit trail. Call `record` inside the transaction that makes the change.

On PostgreSQL an event can commit after one with a higher id. So whatever remembers an id, to go on from it
later, must read through `settled`.
"""

import contextvars
import logging
import time
from functools import partial
from typing import Any

from django.db import connection, transaction
from django.db.models import QuerySet

from sessions.core import slots, sql
from sessions.core.actors import Actor
from sessions.core.errors import Unavailable
from sessions.models import Event, Session, Tenant

SETTLE_SECONDS, FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 30, 0.002, 0.05
REVOCATIONS_LOCK = 0x53544B03

# A transaction has this lock from before it is given an id until after it has committed.
_WRITERS = """SELECT virtualtransaction FROM pg_locks
WHERE relation = 'sandboxes_event'::regclass AND mode = 'RowExclusiveLock' AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND pid <> pg_backend_pid()"""
_RENUMBER = """UPDATE sandboxes_event SET id = DEFAULT
WHERE id = %(id)s AND EXISTS (SELECT FROM sandboxes_event WHERE revokes AND id > %(id)s) RETURNING id"""

logger = logging.getLogger(__name__)

# Other details, such as a command's text or a file's name, may hold a tenant's secrets.
LOGGED_DETAILS = {
    *("username", "role", "access", "owner", "slug", "method", "address", "reason", "state", "digest"),
    *(
        "via_token",
        "token",
        "credential",
        "invitation",
        "command",
        "terminal",
        "job",
        "publication",
        "upload",
        "checkpoint",
        "preview",
    ),
}


def record(kind: str, on: Session | Tenant | None, *, actor: Actor, **detail: Any) -> Event:
    event = Event(kind=kind, actor=actor.name, detail=detail)
    if actor.token:
        detail["via_token"] = str(actor.token.id)
    if isinstance(on, Session):
        event.session, event.tenant_id, event.generation = on, on.tenant_id, on.generation
        event.session_name = on.name
    else:
        event.tenant = on
    event.save()
    if logger.isEnabledFor(logging.INFO):
        # A shared transaction commits in another request, whose id the line would get.
        context = contextvars.copy_context()
        transaction.on_commit(lambda: context.run(_log, event), robust=True)
    return event


def _log(event: Event) -> None:
    fields = {
        "event": event.pk,
        "kind": event.kind,
        "actor": event.actor,
        "tenant": Tenant.objects.filter(pk=event.tenant_id or 0).values_list("slug", flat=True).first(),
        "session": event.session_id,
    }
    details = {name: value for name, value in event.detail.items() if name in LOGGED_DETAILS}
    logger.info("audit", extra={"fields": fields | details})


def settled(events: QuerySet[Event]) -> QuerySet[Event]:
    """Those up to the newest that has committed, once no earlier one can still appear. No writer waits."""
    if connection.vendor == "sqlite":
        return events
    # First, so that whoever has a lower id is among the writers, or has finished.
    newest = sql.rows("SELECT MAX(id) FROM sandboxes_event")[0][0] or 0
    writers, pause = set(sql.rows(_WRITERS)), FIRST_POLL_SECONDS
    deadline = time.monotonic() + SETTLE_SECONDS
    while writers:
        if time.monotonic() > deadline or slots.client_gone():
            raise Unavailable(
                "audit_busy", "An earlier event is still being recorded. Try again in a moment."
            )
        slots.pause(pause)
        pause = min(2 * pause, LONGEST_POLL_SECONDS)
        writers.intersection_update(sql.rows(_WRITERS))
    return events.filter(id__lte=newest)


def mark_as_revocation(event: Event) -> None:
    if connection.vendor == "sqlite":
        Event.objects.filter(pk=event.pk).update(revokes=True)
    else:
        connection.before_commit(partial(_mark_as_latest, event))  # type: ignore[attr-defined]


def _mark_as_latest(event: Event) -> None:
    """Revocations commit one at a time, and one that has been overtaken takes a new id."""
    with connection.cursor() as cursor:
        # Foreign keys first, so that it waits for nothing while it holds the lock.
        cursor.execute(f"SET CONSTRAINTS ALL IMMEDIATE; SELECT pg_advisory_xact_lock({REVOCATIONS_LOCK})")
    for (new_id,) in sql.rows(_RENUMBER, id=event.pk):
        event.pk = new_id
    Event.objects.filter(pk=event.pk).update(revokes=True)


def latest_revocation() -> int:
    """It rises with each one that commits."""
    return sql.rows("SELECT MAX(id) FROM sandboxes_event WHERE revokes")[0][0] or 0
