"""Finishes or undoes the checkpoints that killed processes left, and erases those that nothing needs."""

from contextlib import suppress
from datetime import timedelta

from django.utils import timezone

from runtimes.protocol.checkpoints import EraseCheckpoint, HasCheckpoint, ListCheckpoints
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Refusal
from sessions.lifecycle import checkpoint_store, orphans
from sessions.lifecycle.checkpoint_store import NODE_SECONDS
from sessions.models import Checkpoint
from sessions.nodes.node import LOCAL, node_named

# By then the process that recorded a checkpoint has asked the node for it, or is dead.
ASKED_WITHIN = timedelta(seconds=30)


def collect() -> None:
    # A rollback finishes its own.
    taking = Checkpoint.objects.filter(state=Checkpoint.State.TAKING).exclude(
        kind=Checkpoint.Kind.BEFORE_ROLLBACK
    )
    for checkpoint in taking.filter(created_at__lt=timezone.now() - ASKED_WITHIN):
        with suppress(Refusal):
            _settle_interrupted(checkpoint)
    checkpoint_store.erase_unneeded(Checkpoint.objects.all())
    with suppress(Refusal):
        _erase_unrecorded()


def _settle_interrupted(checkpoint: Checkpoint) -> None:
    """It is never taken late, when it would hold a later state than its maker meant to save."""
    # For one that is still being taken this times out, and a later pass asks again.
    if node_named(checkpoint.node_id).call(HasCheckpoint(checkpoint.id), timeout=2):
        checkpoint_store.complete(checkpoint, actor=Actor(checkpoint.maker))
    else:
        checkpoint_store.abandon(checkpoint, "The request was interrupted.", actor=SYSTEM)


def _erase_unrecorded() -> None:
    # The node first: whatever it has by now has had its row committed.
    unrecorded = set(node_named(LOCAL).call(ListCheckpoints()))
    unrecorded -= set(Checkpoint.objects.filter(state__in=Checkpoint.STORED).values_list("pk", flat=True))
    # Orphaned volumes are kept in case it is the database that is wrong. These may be theirs.
    if unrecorded and not orphans.unowned(LOCAL):
        for key in unrecorded:
            node_named(LOCAL).call(EraseCheckpoint(key), NODE_SECONDS)
