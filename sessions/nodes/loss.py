"""Which sessions wait for a lost node, and what their owners are told."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from django.db.models import Q
from django.utils import timezone
from django.utils.timesince import timesince

from sessions.models import Node, Session

State = Session.State

# Their latest state is on a lost node, and nowhere else.
WAITING = Q(
    node__lost_at__isnull=False,
    in_bucket=False,
    generation__gt=0,
    state__in=[state for state in Session.UNENDED if state != State.STOPPING],
)


@dataclass(frozen=True)
class Loss:
    since: datetime
    # False once the node has been removed, or has come back with another disk.
    may_return: bool
    # Of the state that a recovery would go back to. None if there is none.
    stored_age_seconds: int | None
    keeps_memory: bool
    detail: str


def _age(seconds: int, since: datetime) -> str:
    if seconds < 60:
        return f"{seconds} second{'' if seconds == 1 else 's'}"
    return timesince(since).replace("\N{NO-BREAK SPACE}", " ")


def _loss_of(session: Session) -> Loss:
    node, stored, stored_at = session.node, session.stored, session.stored_at
    assert node.lost_at
    may_return = not Node.is_gone(node.name)
    cause = (
        f"Its node {node} is lost, and has its latest state. It continues by itself if the node returns."
        if may_return
        else "The disk that has its latest state was removed or replaced. It continues if that disk returns."
    )
    if stored is None or stored_at is None:
        return Loss(node.lost_at, may_return, None, False, f"{cause} Nothing of it is stored to /recover.")
    seconds = max(0, round((timezone.now() - stored_at).total_seconds()))
    memory = stored.is_restorable
    advice = (
        f"Its owner can POST /sessions/{session.id}/recover, which goes back to its "
        f"{'memory and files' if memory else 'files'} of {_age(seconds, stored_at)} ago."
    )
    return Loss(node.lost_at, may_return, seconds, memory, f"{cause} {advice}")


def among(ids: list[UUID]) -> dict[UUID, Loss]:
    """For those of these sessions that wait for a lost node."""
    waiting = Session.objects.filter(WAITING, pk__in=ids).select_related("node", "stored") if ids else ()
    return {session.pk: _loss_of(session) for session in waiting}
