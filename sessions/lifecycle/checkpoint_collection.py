"""Finishes or undoes the checkpoints that killed processes left, and erases those that nothing needs."""

from contextlib import suppress
from datetime import timedelta
from functools import partial

from django.conf import settings
from django.utils import timezone

from runtimes.protocol.checkpoints import EraseCheckpoint, HasCheckpoint, ListCheckpoints
from sessions.core import background
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Refusal
from sessions.lifecycle import checkpoint_store, orphans
from sessions.lifecycle.checkpoint_store import NODE_SECONDS
from sessions.models import Checkpoint
from sessions.nodes.node import node_named, reachable_names

# By then the process that recorded a checkpoint has asked the node for it, or is dead.
ASKED_WITHIN = timedelta(seconds=30)


def collect() -> None:
    checkpoint_store.erase_unneeded(Checkpoint.objects.all())
    for name in reachable_names():
        if settings.HAS_BUCKET:
            background.start(("checkpoints", name), partial(_collect_on, name))
        else:
            _collect_on(name)


def _collect_on(name: str) -> None:
    # A rollback and a recovery each finish their own.
    taking = Checkpoint.objects.filter(state=Checkpoint.State.TAKING, node=name).exclude(
        kind__in=(Checkpoint.Kind.BEFORE_ROLLBACK, Checkpoint.Kind.BEFORE_RECOVERY)
    )
    for checkpoint in taking.filter(created_at__lt=timezone.now() - ASKED_WITHIN):
        with suppress(Refusal):
            _settle_interrupted(checkpoint)
    with suppress(Refusal):
        _erase_unrecorded(name)


def _settle_interrupted(checkpoint: Checkpoint) -> None:
    """It is never taken late, when it would hold a later state than its maker meant to save."""
    # For one that is still being taken this times out, and a later pass asks again.
    if node_named(checkpoint.node_id).call(HasCheckpoint(checkpoint.id), timeout=2):
        checkpoint_store.complete(
            checkpoint, actor=Actor(checkpoint.maker), ask=checkpoint_store.ask_own_node
        )
    else:
        checkpoint_store.abandon(checkpoint, "The request was interrupted.", actor=SYSTEM)


def _erase_unrecorded(name: str) -> None:
    # The node first: whatever it has by now has had its row committed.
    keys = node_named(name).call(ListCheckpoints())
    unrecorded, recorded = set(keys), Checkpoint.objects.filter(state__in=Checkpoint.STORED)
    for start in range(0, len(keys), orphans.LOOKED_UP_AT_ONCE):
        found = recorded.filter(pk__in=keys[start : start + orphans.LOOKED_UP_AT_ONCE])
        unrecorded.difference_update(found.values_list("pk", flat=True))
    # Orphaned volumes are kept in case it is the database that is wrong. These may be theirs.
    if unrecorded and not orphans.unowned(name):
        for key in unrecorded:
            node_named(name).call(EraseCheckpoint(key), NODE_SECONDS)
