"""What the database needs at the first start after a restore."""

import uuid
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from sessions.core import audit, hooks, locks
from sessions.core.actors import Actor
from sessions.lifecycle.recovery import recover_session
from sessions.lifecycle.transitions import TRANSITION_DEADLINE
from sessions.models import Checkpoint, ErasureHold, Event, Installation, Node, Session, StrandedCopy
from sessions.nodes import loss, node, removal


def record_restore(
    *, taken_at: str, restored_at: str, by: str, without_nodes: bool = False, actor: Actor
) -> None:
    """Safe to repeat. `without_nodes` is for a backup that has the bucket's states, and no node's disk."""
    if without_nodes:
        _forget_nodes()
        for session in Session.objects.filter(loss.WAITING).exclude(stored=None):
            recover_session(session, actor=actor)
        # These wait for a disk to return, and none of those is ever accepted.
        StrandedCopy.objects.all().delete()
        Checkpoint.objects.filter(
            kind=Checkpoint.Kind.BEFORE_RECOVERY, state=Checkpoint.State.TAKING
        ).delete()
    _record(taken_at=taken_at, restored_at=restored_at, by=by, actor=actor)


@transaction.atomic
def _forget_nodes() -> None:
    """They may still be running the original's sessions."""
    locks.hold(locks.EVERYTHING)
    for each in node.listed():
        removal.write_off(each)
        each.delete()
    Installation.objects.update(identity=uuid.uuid4())
    # The backup's own.
    ErasureHold.objects.all().delete()
    if settings.NODE_ADDRESS:
        # A new row would accept whichever node is at that address, without asking whose it is.
        Node.objects.create(name=node.LOCAL, disk_id=uuid.uuid4().hex, lost_at=timezone.now())
    transaction.on_commit(node.forget_routes)


@transaction.atomic
def _record(*, taken_at: str, restored_at: str, by: str, actor: Actor) -> None:
    locks.hold(locks.EVERYTHING)
    if Event.objects.filter(kind="backup_restored", detail__restored_at=restored_at).exists():
        return
    # Their orders are given again. With the old deadlines they would be quarantined first.
    Session.objects.filter(state__in=Session.IN_TRANSIT).update(deadline=timezone.now() + TRANSITION_DEADLINE)
    event = audit.record(
        "backup_restored", None, actor=actor, taken_at=taken_at, restored_at=restored_at, by=by
    )
    hooks.announce_authority(event)


def record_move(*, actor: Actor, **counts: int) -> None:
    audit.record("installation_moved", None, actor=actor, **dict[str, Any](counts))
