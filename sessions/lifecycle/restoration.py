"""What the database needs at the first start after a restore."""

from typing import Any

from django.db import transaction
from django.utils import timezone

from sessions.core import audit, hooks, locks
from sessions.core.actors import Actor
from sessions.lifecycle.transitions import TRANSITION_DEADLINE
from sessions.models import Event, Session


@transaction.atomic
def record_restore(*, taken_at: str, restored_at: str, by: str, actor: Actor) -> None:
    """Safe to repeat."""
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
