"""Waking a session because someone waits for one of its commands."""

import time
from collections.abc import Callable

from django.utils import timezone

from runtimes.protocol.lifecycle import KeepRunning
from sessions.core import access, slots
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Forbidden
from sessions.lifecycle import operations, returning
from sessions.models import Command, Session
from sessions.nodes.node import node_of, require_not_stranded

State = Session.State
# Says who is waiting, or raises a refusal. Asked at each wake, since a wait can outlast the caller's rights.
Waiter = Callable[[], Actor]

# Or whoever suspended it could be answered with a session that is running again.
LEAST_SLEEP_SECONDS = 1.0

# A wake would start the time again, so a wait would undo the limit as often as it was reached.
_TIME_LIMITS = {
    "max_awake": "The session has reached its max_awake_seconds.",
    "time_up": "The session's timeout has expired.",
}


def wake_for(command: Command, waiter: Waiter, *, queue_seconds: float) -> None:
    """Wake or thaw its session, or raise why not. One that is changing state is left for the next call."""
    slots.take_turn()
    actor, session = _look_up(command, waiter)
    require_not_stranded(session)
    if session.state == State.SUSPENDED and not session.moving:
        slept = (timezone.now() - session.changed_at).total_seconds()
        if slept < LEAST_SLEEP_SECONDS:
            time.sleep(LEAST_SLEEP_SECONDS - max(0.0, slept))
            actor, session = _look_up(command, waiter)
    if session.state in (*Session.IN_TRANSIT, State.ENDED):
        return
    if session.has_yielded:
        # It comes back by itself, so the wait goes on.
        returning.wait(session, queue_seconds)
        return
    if limit := _time_limit_reached(session):
        advice = "Waiting does not resume it. Resume it to let the command continue."
        raise Conflict(limit, f"{_TIME_LIMITS[limit]} {advice}")
    if access.level_of(actor, session) >= Can.CONTROL:
        operations.while_awake(
            session,
            lambda: node_of(session).call(KeepRunning(session.id)),
            actor=actor,
            queue_seconds=queue_seconds,
        )
    elif session.state in (State.SUSPENDED, State.QUARANTINED) or session.snapshot_error:
        raise Forbidden(
            "control_required",
            "The command is paused until its session resumes, and you may only watch. "
            "Ask its owner to resume it.",
        )


def _look_up(command: Command, waiter: Waiter) -> tuple[Actor, Session]:
    actor = waiter()
    session = access.session_for(actor, command.session_id, need=Can.WATCH)
    operations.refresh([session])
    return actor, session


def _time_limit_reached(session: Session) -> str | None:
    if session.state == State.SUSPENDED:
        return session.reason if session.reason in _TIME_LIMITS else None
    # One whose snapshot failed is frozen instead of suspended.
    if session.snapshot_error and session.max_awake_seconds and session.awake_since:
        awake_seconds = (timezone.now() - session.awake_since).total_seconds()
        return "max_awake" if awake_seconds >= session.max_awake_seconds else None
    return None
