"""Turning audit events into deliveries.

A webhook's cursor passes only events that are settled, and moves in the transaction that adds its
deliveries. So none is missed, whichever process is killed.
"""

import logging

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet

from sessions.core import audit, locks
from sessions.models import Delivery, Event, Webhook
from sessions.webhooks import kinds, messages

# For each webhook. Later events wait in the audit trail.
MAX_PENDING = 1000
MAX_FINISHED = 1000
# Of events in one transaction, during which nobody else can write to SQLite.
BATCH = 200

log = logging.getLogger(__name__)


def room_in(webhook: Webhook) -> int:
    return max(0, MAX_PENDING - webhook.deliveries.filter(next_attempt_at__isnull=False).count())


def forget_oldest(webhook: Webhook) -> None:
    finished = webhook.deliveries.filter(next_attempt_at=None).order_by("-last_attempt_at")
    if oldest := list(finished.values_list("pk", flat=True)[MAX_FINISHED:]):
        Delivery.objects.filter(pk__in=oldest).delete()


def read_events() -> None:
    unread = Event.objects.filter(tenant=OuterRef("tenant"), id__gt=OuterRef("cursor"))
    if not (webhooks := Webhook.objects.filter(Exists(unread)).select_related("tenant")):
        return
    settled = audit.settled(Event.objects.all())
    for webhook in webhooks:
        try:
            _read_for(webhook, settled)
        except (LookupError, TypeError, ValueError):
            # One event that cannot be rendered must not stop every other webhook.
            log.exception("Events could not be read for webhook %s", webhook.pk)


def _read_for(webhook: Webhook, settled: QuerySet[Event]) -> None:
    if not (room := room_in(webhook)):
        return
    unread = settled.filter(tenant=webhook.tenant_id, id__gt=webhook.cursor).order_by("id")
    # First, so that an event which commits between the two queries is not passed over.
    cursor = unread.values_list("id", flat=True).last() or webhook.cursor
    sources = {source for kind in webhook.kinds for source in kinds.sources_of(kind)}
    events = list(unread.filter(id__lte=cursor, kind__in=sources)[: (most := min(room, BATCH))])
    if len(events) == most:
        cursor = events[-1].pk
    made = [messages.delivery_for(webhook, kind, event) for event in events for kind in webhook.kinds]
    with transaction.atomic():
        locks.hold(locks.tenant(webhook.tenant_id, shared=True))
        if Webhook.objects.filter(pk=webhook.pk, cursor=webhook.cursor).update(cursor=cursor):
            Delivery.objects.bulk_create(filter(None, made))
