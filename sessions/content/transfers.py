"""Content on its way in or out. A transfer keeps its blobs from being erased, and is charged to its tenant.

To add content: within `storing`, `charge` for it, `store` it, and `commit` with the rows that refer to it.
A transfer lasts while its process renews it, so a crash half way leaks nothing.
"""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from itertools import islice

from django.db import Error, connection, transaction
from django.db.models import QuerySet
from django.utils import timezone

from runtimes.base.sizes import MIB
from sessions.capacity import storage
from sessions.content import blobs, erasing
from sessions.core import locks
from sessions.core.errors import TooMany, Unavailable
from sessions.models import Blob, Tenant, Transfer

LEASE = timedelta(seconds=60)
RENEW_SECONDS = 10
AT_ONCE = 500
# Or each chunk of a body of unknown length would take a transaction.
MAX_CHARGED_AHEAD_BYTES = 32 * MIB
ERASURE_WAIT_SECONDS, POLL_SECONDS = 30, 0.05

log = logging.getLogger(__name__)
_renewed: set[int] = set()


@cache
def _start_renewing() -> None:
    def renew() -> None:
        while True:
            time.sleep(RENEW_SECONDS)
            try:
                if ids := _renewed.copy():
                    Transfer.objects.filter(pk__in=ids).update(expires_at=timezone.now() + LEASE)
            except Error as error:
                log.warning("Transfers could not be renewed: %s", error)
            connection.close()

    threading.Thread(target=renew, daemon=True).start()


def _begin(tenant_id: int) -> Transfer:
    transfer = Transfer.objects.create(tenant_id=tenant_id, expires_at=timezone.now() + LEASE)
    _renewed.add(transfer.pk)
    _start_renewing()
    return transfer


def stop_renewing(transfer: Transfer) -> None:
    """It makes no query, so an event loop may call it."""
    _renewed.discard(transfer.pk)


def _row(transfer: Transfer) -> QuerySet[Transfer]:
    return Transfer.objects.filter(pk=transfer.pk)


def require_alive(transfer: Transfer) -> None:
    """It stays so, and the tenant's other content stays as it is, until the transaction ends."""
    locks.hold(locks.tenant(transfer.tenant_id))
    if not _row(transfer).exists():
        raise Unavailable("storage_unavailable", "The server stalled, so nothing was stored. Try again.")


def _abandon(transfers: QuerySet[Transfer]) -> bool:
    if not (tenants := dict(transfers.values_list("pk", "tenant_id"))):
        return False
    transfers = transfers.filter(pk__in=tenants)
    with transaction.atomic():
        locks.hold(*map(locks.tenant, tenants.values()))
        erasing.mark_unused(Blob.objects.filter(transfers__in=transfers))
        transfers.delete()
    return True


def abandon_lapsed() -> bool:
    """Whether there were any."""
    return _abandon(Transfer.objects.filter(expires_at__lt=timezone.now()))


def reading(tenant_id: int, digests: Iterable[str]) -> Transfer:
    """Keeps them until `stop_renewing`. Call it with the tenant's lock, having seen rows refer to them."""
    transfer, waiting = _begin(tenant_id), iter(digests)
    while batch := list(islice(waiting, AT_ONCE)):
        transfer.blobs.add(*Blob.objects.filter(tenant_id=tenant_id, sha256__in=batch))
    return transfer


@contextmanager
def storing(tenant: Tenant) -> Iterator[Transfer]:
    """Unless it is committed within the block, what it stored is erased."""
    transfer = _begin(tenant.id)
    try:
        yield transfer
    finally:
        stop_renewing(transfer)
        # It lapses anyway, and this error must not replace the cause.
        with suppress(Error):
            _abandon(_row(transfer))


def charge(transfer: Transfer, tenant: Tenant, size: int, *, growing: bool = False) -> None:
    """Raise its charge to `size` before the bytes are written, or refuse them."""
    if size <= transfer.size:
        return
    if growing:
        with suppress(TooMany):
            charge(transfer, tenant, size + min(size // 2, MAX_CHARGED_AHEAD_BYTES))
            return
    with transaction.atomic():
        require_alive(transfer)
        storage.require_room(tenant, size - transfer.size)
        _row(transfer).update(size=size)
    transfer.size = size


def store(transfer: Transfer, contents: Iterable[blobs.Content]) -> None:
    """It is durable after `blobs.flush`."""
    waiting = iter(contents)
    while batch := {content[0]: content for content in islice(waiting, AT_ONCE)}:
        sizes = {sha256: size for sha256, size, _ in batch.values()}
        _hold(transfer, sizes)
        try:
            blobs.for_each(partial(blobs.put, transfer.tenant_id), batch.values())
        finally:
            # If it has lapsed, these may have been written after their rows were erased.
            if not _row(transfer).exists():
                _add_rows(transfer, sizes, unused=True)


@transaction.atomic
def _add_rows(transfer: Transfer, sizes: dict[str, int], *, unused: bool) -> None:
    locks.hold(locks.tenant(tenant_id := transfer.tenant_id))
    rows = [Blob(tenant_id=tenant_id, sha256=key, size=size, unused=unused) for key, size in sizes.items()]
    Blob.objects.bulk_create(rows, ignore_conflicts=True)


def _hold(transfer: Transfer, sizes: dict[str, int]) -> None:
    rows = Blob.objects.filter(tenant_id=transfer.tenant_id, sha256__in=sizes)
    deadline = time.monotonic() + ERASURE_WAIT_SECONDS
    while time.monotonic() < deadline:
        with transaction.atomic():
            require_alive(transfer)
            if not rows.filter(erasing_until__gte=timezone.now()).exists():
                rows.exclude(erasing_until=None).update(erasing_until=None)
                _add_rows(transfer, sizes, unused=False)
                transfer.blobs.add(*rows.values_list("pk", flat=True))
                return
        time.sleep(POLL_SECONDS)
    raise Unavailable(
        "storage_unavailable",
        "An earlier copy of this content is still being erased. Try again soon.",
    )


def commit(transfer: Transfer) -> None:
    """End it and its charge. Call it in the transaction that makes rows for all that it stored."""
    require_alive(transfer)
    transfer.blobs.filter(unused=True).update(unused=False)
    _row(transfer).delete()
