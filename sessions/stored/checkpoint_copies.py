"""Bringing a checkpoint to a node other than the one that took it, or back after its eviction."""

import time
from functools import partial

from django.db import transaction
from django.utils import timezone

from runtimes.protocol.bucket import FetchCheckpoint
from sessions.core import background, locks
from sessions.core.errors import Conflict, Unavailable
from sessions.models import Checkpoint, CheckpointCopy
from sessions.nodes import node
from sessions.stored import keys, states, uploading
from sessions.stored.fetching import KEPT

POLL_SECONDS = 0.1


def bring(checkpoint: Checkpoint, name: str, timeout: float) -> None:
    """If another node has its only copy, this first waits for that to be uploaded."""
    deadline = time.monotonic() + timeout
    checkpoint.refresh_from_db()
    if not checkpoint.stored_id and checkpoint.on_node and checkpoint.node_id == name:
        return
    _wait_until_stored(checkpoint, deadline)
    assert checkpoint.stored
    _keep_cached(checkpoint, name)
    request = FetchCheckpoint(checkpoint.id, keys.ref_of(checkpoint.stored))
    with background.repeating(partial(_keep_cached, checkpoint, name), states.RENEW_SECONDS):
        node.node_named(name).call(request, deadline - time.monotonic())


def _wait_until_stored(checkpoint: Checkpoint, deadline: float) -> None:
    failures, row = checkpoint.store_failures, Checkpoint.objects.filter(pk=checkpoint.pk)
    if not checkpoint.stored_id and row.filter(upload=None, stored=None).update(store_at=timezone.now()):
        uploading.start(checkpoint.node_id)
    while not checkpoint.stored_id:
        if checkpoint.state != Checkpoint.State.READY:
            raise _deleted()
        if checkpoint.store_failures > failures:
            raise _not_stored(checkpoint, checkpoint.store_error)
        if not checkpoint.store_at or node.is_lost(checkpoint.node_id) or time.monotonic() > deadline:
            raise _not_stored(checkpoint, "Try again later, or ask the operator.")
        time.sleep(POLL_SECONDS)
        checkpoint.refresh_from_db()


def _deleted() -> Conflict:
    return Conflict("checkpoint_deleted", "The checkpoint has just been deleted.")


def _not_stored(checkpoint: Checkpoint, why: str) -> Unavailable:
    detail = f"The checkpoint is only on the node {checkpoint.node_id}, and has not reached the bucket. {why}"
    return Unavailable("checkpoint_unavailable", detail)


@transaction.atomic
def _keep_cached(checkpoint: Checkpoint, name: str) -> None:
    locks.hold(locks.session(checkpoint.session_id))
    if not Checkpoint.objects.filter(pk=checkpoint.pk, state=Checkpoint.State.READY).exists():
        raise _deleted()
    kept = {"cached_until": timezone.now() + KEPT}
    CheckpointCopy.objects.update_or_create(checkpoint=checkpoint, node_id=name, defaults=kept)
