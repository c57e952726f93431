"""Sending deliveries. Each webhook with something due gets a thread, so none waits for another's receiver."""

import logging
import random
import threading
import time
from datetime import timedelta
from typing import NoReturn

from django.db import connection, transaction
from django.db.models import Exists, F, OuterRef, QuerySet
from django.utils import timezone

from runtimes.gateway import fetch
from runtimes.protocol.leases import Denied
from sessions.core import audit, locks, vault
from sessions.core.actors import SYSTEM
from sessions.models import Delivery, Webhook
from sessions.webhooks import outbox
from sessions.webhooks.managing import OWNER_MANAGES

# The wait after each failure: three days in all.
RETRY_SECONDS = (5, 30, 300, 1800, *(hours * 3600 for hours in (2, 5, 10, 14, 20, 24)))
JITTER = 0.1
# One request, and time to store the answer. After this, a killed worker's delivery is sent again.
CLAIM = timedelta(seconds=fetch.SECONDS + 5)
# After a failure. A full queue for a dead receiver would otherwise keep the database busy.
REST = timedelta(seconds=5)
POLL_SECONDS = 0.5
# While there is no webhook at all, in case the wake-up for the first is lost or goes to another worker.
IDLE_POLL_SECONDS = 60
# In each worker. Webhooks whose last attempt failed may take only half.
MAX_SENDERS = 512
# After this, a sender gives its thread back.
TURN_SECONDS = 5

_PRIVATE = "Its host has a private or local address, which only the operator can allow, with `private`."

log = logging.getLogger(__name__)
wake_up = threading.Event()
_senders: list[threading.Thread] = []


def keep_sending() -> NoReturn:
    """Each worker runs this in a thread of its own."""
    while True:
        wake_up.clear()
        try:
            if not Webhook.objects.exists():
                wake_up.wait(IDLE_POLL_SECONDS)
                continue
            send_due()
        except Exception:
            log.exception("Webhooks could not be sent")
            connection.close()
        time.sleep(POLL_SECONDS)


def _active() -> QuerySet[Webhook]:
    return Webhook.objects.filter(OWNER_MANAGES, gone=False, tenant__active=True)


def send_due() -> None:
    """One pass. It waits for no receiver."""
    outbox.read_events()
    _senders[:] = [sender for sender in _senders if sender.is_alive()]
    now = timezone.now()
    due = Delivery.objects.filter(webhook=OuterRef("pk"), next_attempt_at__lte=now)
    for webhook in _active().filter(Exists(due), claimed_until__lte=now).order_by("claimed_until"):
        if len(_senders) < (MAX_SENDERS // 2 if webhook.error else MAX_SENDERS) and _claim(webhook):
            _senders.append(threading.Thread(target=_take_turn, args=[webhook], daemon=True))
            _senders[-1].start()


def _claim(webhook: Webhook) -> bool:
    """Take or extend the claim, unless it has been paused or another worker has claimed it since."""
    row = _active().filter(pk=webhook.pk, claimed_until=webhook.claimed_until)
    if won := row.update(claimed_until=(until := timezone.now() + CLAIM)):
        webhook.claimed_until = until
    return bool(won)


def _take_turn(webhook: Webhook) -> None:
    end = time.monotonic() + TURN_SECONDS
    try:
        while _send_next(webhook) and time.monotonic() < end and _claim(webhook):
            pass
        outbox.forget_oldest(webhook)
        ours = Webhook.objects.filter(pk=webhook.pk, claimed_until=webhook.claimed_until)
        ours.update(claimed_until=timezone.now() + (REST if webhook.error else timedelta()))
    except Exception:
        log.exception("Webhook %s could not be sent", webhook.pk)
    finally:
        connection.close()


def _send_next(webhook: Webhook) -> bool:
    """Whether one was due, and was delivered."""
    due = webhook.deliveries.filter(next_attempt_at__lte=timezone.now())
    if (delivery := due.order_by("next_attempt_at", "event").first()) is None:
        return False
    try:
        with locks.snapshot():
            # Read again, since the key may have been rotated.
            if (current := Webhook.objects.filter(pk=webhook.pk).first()) is None:
                return False
            secrets = vault.unseal(current)
        status = _post(delivery, secrets["url"], secrets["secret"], private=webhook.private)
        redirect = " Redirects are not followed." if 300 <= status < 400 else ""
        error = "" if 200 <= status < 300 else f"The receiver answered {status}.{redirect}"
    except vault.Unreadable as failure:
        status, error = None, failure.detail
    except Denied as denial:
        status, error = None, _PRIVATE if denial.reason == "private_address" else str(denial)
    _store_attempt(webhook, delivery, status, error)
    return not error


def _post(delivery: Delivery, url: str, secret: str, *, private: bool) -> int:
    import standardwebhooks

    now = timezone.now()
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "Stockade",
        "webhook-id": str(delivery.id),
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(secret).sign(str(delivery.id), now, delivery.body),
    }
    return fetch.notify(url, headers, delivery.body.encode(), private=private)


@transaction.atomic
def _store_attempt(webhook: Webhook, delivery: Delivery, status: int | None, error: str) -> None:
    locks.hold(locks.tenant(webhook.tenant_id, shared=True))
    now, row = timezone.now(), Delivery.objects.filter(pk=delivery.pk)
    if not row.update(attempts=F("attempts") + 1, last_attempt_at=now, status=status, error=error):
        return
    # A redelivery that was asked for meanwhile still stands.
    row = row.filter(next_attempt_at=delivery.next_attempt_at)
    if not error:
        row.update(state=Delivery.State.DELIVERED, next_attempt_at=None)
    elif delivery.failures >= len(RETRY_SECONDS):
        row.update(state=Delivery.State.FAILED, next_attempt_at=None)
    else:
        wait = timedelta(seconds=RETRY_SECONDS[delivery.failures] * random.uniform(1, 1 + JITTER))
        row.update(failures=delivery.failures + 1, next_attempt_at=now + wait)
    webhook.error = error
    Webhook.objects.filter(pk=webhook.pk).update(error=error, gone=status == 410)
    if status == 410:
        audit.record(
            "webhook_paused", webhook.tenant, actor=SYSTEM, webhook=str(webhook.id), host=webhook.host
        )
