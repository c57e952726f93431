"""Erasing the content that no upload or artifact has any more. Until then its tenant is charged for it.

A blob is claimed in one transaction, deleted from the storage outside any, and forgotten in another. So no
writer waits for a bucket. A transfer that wants a claimed blob waits until it is gone, and stores it anew.
"""

import math
import time
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from runtimes.base.pinning import try_lock_for_erasing
from sessions.content import blobs
from sessions.core import locks
from sessions.models import Artifact, Blob, ErasureHold, Transfer, UploadedFile

AT_ONCE = 128
# No deletion starts later than this into a claim. The rest of the claim outlasts a bucket's timeouts and
# retries, or a late deletion could remove content that has been stored again.
START_WITHIN_SECONDS = 30
CLAIMED_FOR = timedelta(minutes=3)

_SAME = {"sha256": OuterRef("sha256")}
_UNREFERENCED = ~Exists(
    Artifact.objects.filter(**_SAME, session__tenant=OuterRef("tenant_id"), expired=False)
) & ~Exists(UploadedFile.objects.filter(**_SAME, upload__tenant=OuterRef("tenant_id")))
_IN_NO_TRANSFER = ~Exists(Transfer.blobs.through.objects.filter(blob=OuterRef("pk")))


def mark_unused(candidates: QuerySet[Blob]) -> None:
    """Call it in the transaction that takes away a reference to them, with their tenant's lock."""
    candidates.filter(_UNREFERENCED).update(unused=True)


def release(tenant_id: int, digests: set[str]) -> None:
    """`mark_unused`, for content whose rows are gone."""
    ordered = sorted(digests)
    for start in range(0, len(ordered), 10 * AT_ONCE):
        mark_unused(
            Blob.objects.filter(tenant_id=tenant_id, sha256__in=ordered[start : start + 10 * AT_ONCE])
        )


def find_unused() -> None:
    """For the content of a deleted tenant, and what an earlier release had yet to erase."""
    unmarked = Blob.objects.filter(_UNREFERENCED, _IN_NO_TRANSFER, unused=False)
    found = list(unmarked.order_by("tenant_id").values_list("pk", "tenant_id"))
    for start in range(0, len(found), AT_ONCE):
        tenants = dict(found[start : start + AT_ONCE])
        with transaction.atomic():
            locks.hold(*map(locks.tenant, tenants.values()))
            mark_unused(Blob.objects.filter(pk__in=tenants))


def erase_unused(tenant_id: int | None = None, seconds: float = math.inf) -> None:
    """One tenant's, or everyone's. While a backup is being taken, it does nothing."""
    deadline = time.monotonic() + seconds
    scope = Blob.objects.all() if tenant_id is None else Blob.objects.filter(tenant_id=tenant_id)
    while time.monotonic() < deadline and _erase_some(scope):
        pass


def _erase_some(scope: QuerySet[Blob]) -> bool:
    unclaimed = Q(erasing_until=None) | Q(erasing_until__lt=timezone.now())
    erasable = scope.filter(unclaimed, _UNREFERENCED, _IN_NO_TRANSFER, unused=True)
    if not (candidates := list(erasable[:AT_ONCE])):
        return False
    # Raises while the bucket is away. A claim made then would keep this content out for minutes afterwards.
    blobs.stored_size(candidates[0].tenant_id, candidates[0].sha256)
    start_by = time.monotonic() + START_WITHIN_SECONDS
    # A backup that begins after the claim has no reference to these, so it need not wait for the deletions.
    with transaction.atomic(), try_lock_for_erasing(settings.LAYOUT) as free:
        if not free:
            return False
        locks.hold(*(locks.tenant(blob.tenant_id) for blob in candidates))
        claimed = list(erasable.filter(pk__in=[blob.pk for blob in candidates]))
        # After that reading: a backup whose hold is not seen here finds these unreferenced.
        if ErasureHold.objects.filter(until__gt=timezone.now()).exists():
            return False
        claim = {"erasing_until": timezone.now() + CLAIMED_FOR}
        Blob.objects.filter(pk__in=[blob.pk for blob in claimed]).update(**claim)
    erased = []

    def erase(blob: Blob) -> None:
        if time.monotonic() < start_by:
            blobs.delete(blob.tenant_id, blob.sha256)
            erased.append(blob.pk)

    try:
        blobs.for_each(erase, claimed)
    finally:
        Blob.objects.filter(pk__in=erased, **claim).delete()
    return True


def remove_drafts() -> None:
    """A transfer holds a blob before it begins to write it, so a draft that none holds is abandoned."""

    def in_use(sha256: str) -> bool:
        return Transfer.blobs.through.objects.filter(blob__sha256=sha256).exists()

    blobs.remove_drafts(in_use)
