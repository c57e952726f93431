"""What a session that has yielded is owed while it waits to come back."""

import time

from django.db import transaction
from django.db.models import F
from django.utils import timezone

from sessions.core import slots
from sessions.lifecycle.transitions import RETRY_SECONDS, reload
from sessions.models import Job, Session


def extend_deadline(session: Session) -> None:
    """Or its job would time out for the time that it gave to others."""
    if session.yielded_at:
        waited = timezone.now() - session.yielded_at
        Job.objects.filter(session=session, state=Job.State.RUNNING).update(deadline=F("deadline") + waited)


def cancel(session: Session) -> None:
    """It is no longer to come back by itself. Part of the change that resumes or suspends it."""
    if session.returns:
        with transaction.atomic():
            if Session.objects.filter(pk=session.pk, returns=True).update(returns=False):
                extend_deadline(session)
        session.returns = False


def wait(session: Session, seconds: float) -> None:
    """Until it has been admitted again, or no longer waits for that."""
    deadline = time.monotonic() + seconds
    while session.has_yielded and time.monotonic() < deadline and not slots.client_gone():
        slots.pause(RETRY_SECONDS)
        if not Session.objects.filter(pk=session.pk, changed_at=session.changed_at).exists():
            reload(session)
