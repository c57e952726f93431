"""The entries of the nodes' stores in the bucket. Each is uploaded once, and fetched where it is needed."""

from contextlib import suppress
from datetime import timedelta
from functools import partial

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from runtimes.protocol.shared import ORIGIN_KEYS, FetchEntry, GetHoldings, StoreEntry
from sessions.core import background, locks
from sessions.core.errors import Conflict, Refusal, Unavailable
from sessions.models import Checkpoint, ImageName, Session, SharedEntry, StoredState, TenantImage
from sessions.nodes.node import node_named, reachable_names
from sessions.stored import keys, states

NODE_SECONDS = 5
RETRY_AFTER = timedelta(seconds=3)
# An operator who replaced an image by mistake has a day to notice, as in a node's store.
UNUSED_KEPT = timedelta(days=1)
_DAMAGE = ("state_damaged", "state_missing")


def store(digest: str, node: str, tenant_id: int | None) -> bool:
    """Whether it is in the bucket. If not, `node` begins to upload it. Raises if a try has just failed."""
    entry, _ = SharedEntry.objects.get_or_create(digest=digest, defaults={"tenant_id": tenant_id})
    # Conditional, since a collection may have found it unused just now.
    if entry.needed_at < timezone.now() - UNUSED_KEPT / 2 and not touch(digest):
        return False
    if entry.stored_id is None:
        _start_upload(entry, node)
    return entry.stored_id is not None


def touch(digest: str) -> bool:
    return bool(SharedEntry.objects.filter(pk=digest).update(needed_at=timezone.now()))


def uploads_under_way() -> QuerySet[StoredState]:
    return StoredState.objects.filter(
        state=StoredState.State.UPLOADING,
        check_at__gt=timezone.now(),
        node__in=reachable_names(),
    )


def _is_uploading(entry: SharedEntry) -> bool:
    return entry.upload is not None and uploads_under_way().filter(pk=entry.upload).exists()


def _start_upload(entry: SharedEntry, node: str) -> None:
    if entry.failed_at and entry.failed_at > timezone.now() - RETRY_AFTER:
        raise Unavailable("image_unavailable", f"{entry} could not be copied to the bucket. {entry.error}")
    if not _is_uploading(entry):
        background.start((StoreEntry, entry.digest, node), partial(_upload, entry, node))


def _upload(entry: SharedEntry, node: str) -> None:
    """It replaces the state that `entry` has, if any."""
    row = SharedEntry.objects.filter(pk=entry.pk, stored=entry.stored_id)
    state = states.begin(entry.tenant_id, node, None)
    ours = row.filter(upload=state.id)
    try:
        if row.filter(upload=entry.upload).update(upload=state.id):
            stored = states.wait(state, node_named(node), StoreEntry(entry.digest, keys.ref_of(state)))
            with transaction.atomic():
                locks.hold(locks.stored(entry.tenant_id, shared=True))
                if states.commit(state, stored):
                    won = ours.update(stored=state, upload=None, failed_at=None, error="")
                    states.release(entry.stored_id if won else state.id)
    except Refusal as refusal:
        ours.update(upload=None, failed_at=timezone.now(), error=refusal.detail)
    finally:
        states.abandon(state)


def fetch(digest: str, node: str, tenant_id: int | None, timeout: float) -> bool:
    """Whether `node`, which lacked it, has it now. Raises Conflict if no copy can be had."""
    entry = SharedEntry.objects.select_related("stored").filter(pk=digest).first()
    if entry and _is_uploading(entry):
        return False
    if not (entry and entry.stored):
        store(digest, _holder(digest, node, "It is on no node, and not in the bucket."), tenant_id)
        return False
    try:
        node_named(node).call(FetchEntry(digest, keys.ref_of(entry.stored)), timeout)
    except Refusal as refusal:
        if refusal.code == "node_slow":
            return False
        if refusal.code not in _DAMAGE:
            raise
        _start_upload(entry, _holder(digest, node, f"{refusal.detail} No node has a copy."))
        return False
    return True


def _holder(digest: str, lacking: str, why_not: str) -> str:
    others = [name for name in reachable_names() if name != lacking]
    silent = set(others)
    for name in others:
        with suppress(Unavailable):
            if not node_named(name).call(GetHoldings([digest]), timeout=NODE_SECONDS).missing:
                return name
            silent.remove(name)
    if silent:
        raise Unavailable("image_awaited", f"Its image, {digest}, may be on a node that does not answer.")
    raise Conflict(
        "image_unavailable",
        f"Its image or guest agent, {digest}, cannot be fetched. {why_not} The operator can put it back, or "
        "revoke the image, which moves the session to its replacement.",
    )


@transaction.atomic
def forget(unused: QuerySet[SharedEntry]) -> None:
    """Their states are erased from the bucket."""
    for digest, state in unused.values_list("digest", "stored"):
        if unused.filter(pk=digest, stored=state).select_for_update().first():
            SharedEntry.objects.filter(pk=digest).delete()
            states.release(state)


def collect() -> None:
    old = SharedEntry.objects.filter(needed_at__lt=timezone.now() - UNUSED_KEPT)
    if not (digests := set(old.values_list("digest", flat=True))):
        return
    ready = StoredState.objects.filter(state=StoredState.State.READY)
    for names in (
        ImageName.objects.values_list("digest"),
        TenantImage.objects.values_list("digest"),
        Session.objects.filter(state__in=Session.UNENDED).values_list("image_digest"),
        Checkpoint.objects.filter(state__in=Checkpoint.STORED).values_list("image_digest"),
        ready.values_list(*(f"origin__{key}" for key in ORIGIN_KEYS)),
    ):
        if needed := digests & {digest for row in names.distinct() for digest in row}:
            # So that these tables are read once a day.
            old.filter(pk__in=needed).update(needed_at=timezone.now())
    forget(old)
