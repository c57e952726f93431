"""What a session that has yielded, or is being moved by a drain, is owed while it waits to come back."""

import time
from datetime import timedelta

from django.db import transaction
from django.db.models import F
from django.utils import timezone

from sessions.core import slots
from sessions.lifecycle.transitions import RETRY_SECONDS, reload
from sessions.models import Job, Session

# One that is still queued after this has found no node with room, and waits like any other.
PLACED_WITHIN = timedelta(seconds=5)


def extend_deadline(session: Session) -> None:
    """Or its job would time out for the time that it gave to others."""
    if session.yielded_at:
        waited = timezone.now() - session.yielded_at
        Job.objects.filter(session=session, state=Job.State.RUNNING).update(deadline=F("deadline") + waited)


def cancel(session: Session) -> None:
    """It is no longer to come back by itself. Part of the change that resumes or suspends it."""
    if session.returns:
        with transaction.atomic():
            if Session.objects.filter(pk=session.pk, returns=True).update(returns=False, moving=False):
                extend_deadline(session)
        session.returns = session.moving = False


def wait(session: Session, seconds: float) -> None:
    """Until it has been admitted again, or no longer waits for that."""
    deadline = time.monotonic() + seconds
    while session.has_yielded and time.monotonic() < deadline and not slots.client_gone():
        slots.pause(RETRY_SECONDS)
        unchanged = {"changed_at": session.changed_at, "returns": session.returns}
        if not Session.objects.filter(pk=session.pk, **unchanged).exists():
            reload(session)


def is_on_its_way(session: Session) -> bool:
    """Read it again, and say whether it is between two nodes."""
    reload(session)
    fetching = session.state == Session.State.RESUMING and not session.on_node
    return (session.moving or fetching) and not (session.stranded or session.is_deleted)


def wait_for_arrival(session: Session, seconds: float, *, queue_seconds: float = 0) -> None:
    """A move is a pause, not a place in the queue, so even a caller that would not queue waits for it."""
    began = time.monotonic()
    while (
        is_on_its_way(session) and (waited := time.monotonic() - began) < seconds and not slots.client_gone()
    ):
        unplaced = (
            session.state == Session.State.QUEUED and timezone.now() - session.changed_at > PLACED_WITHIN
        )
        if unplaced and waited >= queue_seconds:
            return
        slots.pause(RETRY_SECONDS)
