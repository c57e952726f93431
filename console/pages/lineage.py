"""Where a session's present state came from: the checkpoint that it began from, and its rollbacks."""

from dataclasses import dataclass

from django.db.models import QuerySet

from sessions.core import access
from sessions.core.actors import Actor
from sessions.models import Checkpoint, Event, Session


@dataclass(frozen=True)
class Parent:
    """It has no `checkpoint` for a viewer who may not see the session that it is of."""

    checkpoint: Checkpoint | None


def parent_of(actor: Actor, session: Session) -> Parent | None:
    if session.parent_id is None:
        return None
    visible = Checkpoint.objects.filter(session__in=access.sessions_for(actor)).select_related("session")
    return Parent(visible.filter(pk=session.parent_id).first())


def rollbacks_of(session: Session) -> QuerySet[Event]:
    """Newest first."""
    # Pages ask at each poll, and few sessions have any, so most are spared a search of all their events.
    if not session.checkpoints.filter(kind=Checkpoint.Kind.BEFORE_ROLLBACK).exists():
        return session.events.none()
    return session.events.filter(kind="session_rolled_back").order_by("-id")
