"""Celery's tasks. A broker can lose one, so each is only a wake-up, and the work is in the database."""

import threading

from celery import shared_task

from sessions import egress, idempotency, renewal
from sessions import reconcile as reconciler

_reconciling = threading.Lock()


@shared_task
def reconcile() -> None:
    # Behind a slow node, passes would pile up and take every thread.
    if _reconciling.acquire(blocking=False):
        try:
            reconciler.reconcile()
        finally:
            _reconciling.release()


@shared_task
def renew_credentials() -> None:
    renewal.start_due_renewals()


@shared_task
def tidy() -> None:
    idempotency.forget_old_keys()
    egress.forget_old_denials()
