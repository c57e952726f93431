"""Putting a session back to one of its checkpoints.

1. One transaction sets its seed, records a checkpoint of the present, and orders it to suspend.
2. Once it sleeps, and so cannot change, the node takes that checkpoint.
3. The transaction that admits it again records that checkpoint as taken. Until then the rollback can fail,
   and leave the session as it was.

Whoever wakes the session does steps 2 and 3. If nobody does, the worker will.
"""

import time
from contextlib import suppress
from functools import partial

from django.utils import timezone

from sessions import admission
from sessions.capacity import storage
from sessions.catalog import available
from sessions.core import audit, slots
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Invalid, Refusal, Unavailable
from sessions.core.idempotency import Once, without_key
from sessions.lifecycle import checkpoint_store, checkpoints, operations, queue, returning, seeds
from sessions.lifecycle.orders import Arguments, StoredOrder
from sessions.lifecycle.transitions import follow, give_order, reload, settle
from sessions.models import Checkpoint, Job, Publication, Session

Kind, State = Checkpoint.Kind, Session.State

REASON = "rollback"


def roll_back(
    session: Session,
    checkpoint: Checkpoint,
    *,
    actor: Actor,
    memory: bool = True,
    once: Once | None = None,
    wait_seconds: float = operations.WAIT_SECONDS,
) -> Session:
    """It wakes the session, and may queue. Without `memory`, only the present's files are saved."""
    if checkpoint.session_id != session.pk:
        raise Invalid("checkpoint", "It is of another session. Start a new session from it instead.")
    deadline, offered = time.monotonic() + wait_seconds, available.current()
    settle(session, operations.WAKE_SECONDS)
    began = timezone.now()
    order = partial(_order, session, checkpoint, offered, actor=actor, memory=memory)
    (once or without_key(actor)).make(Checkpoint, order)
    reload(session)
    # However short the wait, the caller must hear if the present cannot be saved.
    while session.state == State.SUSPENDING and session.seed_id and not slots.client_gone():
        settle(session, operations.WAIT_SECONDS)
    if session.state == State.SUSPENDED and session.seed_id:
        operations.admit_again(session, actor)
    left = max(0.0, deadline - time.monotonic())
    settle(session, left, queue_seconds=left)
    operations.require_not_ended(session)
    operations.require_not_quarantined(session)
    if failed := session.events.filter(kind="rollback_failed", at__gte=began).first():
        if (error := failed.detail["error"]) == session.snapshot_error:
            raise checkpoint_store.unsaved(error, session.snapshot_holders)
        raise Conflict("rollback_failed", f"The session was not rolled back. {error}")
    if session.state == State.SUSPENDED and session.reason == "start_failed":
        advice = "It will start from the checkpoint when it is next used, unless you roll back to another."
        raise Unavailable("start_failed", f"The session could not start. {session.reason_detail} {advice}")
    return session


def _order(
    session: Session, checkpoint: Checkpoint, offered: available.Catalog, *, actor: Actor, memory: bool
) -> Checkpoint:
    """Returns the checkpoint that holds the present, or is about to."""
    checkpoints.require_savable(session, memory=memory)
    checkpoint_store.require_stored(checkpoint)
    _require_nothing_in_flight(session)
    present, session.seed = session.seed, checkpoint
    # What would refuse it afterwards must not cost it a suspension first.
    admission.readmit(session)
    seeds.replacement_for(session, offered)
    storage.require_room(session.tenant)
    # One that has not started since its last rollback has nothing new to save.
    present = present or checkpoint_store.begin(
        session, actor=actor, kind=Kind.BEFORE_ROLLBACK, name="Before rollback", memory=memory
    )
    Session.objects.filter(pk=session.pk).update(seed=checkpoint)
    named = {"checkpoint": str(checkpoint.id), "name": checkpoint.name, "saved_as": str(present.id)}
    audit.record("rollback_requested", session, actor=actor, **named)
    returning.cancel(session)
    if session.charged:
        order = StoredOrder("suspend", Arguments(memory, detail="The session was rolled back."))
        give_order(session, State.SUSPENDING, "session_suspending", actor=actor, order=order, reason=REASON)
    elif session.state == State.QUEUED:
        queue.leave(session, actor=actor, reason=REASON)
    return present


def _require_nothing_in_flight(session: Session) -> None:
    if seeds.unsaved_present(session):
        raise Conflict("session_busy", "The session is being rolled back already. Try again in a moment.")
    if Job.objects.filter(session=session, state__in=Job.UNFINISHED).exists():
        raise Conflict("job_running", "The session is running a job. Wait for that, or cancel it.")
    if session.publications.filter(state=Publication.State.IMPORTING, copy_bytes=0).exists():
        raise Conflict("session_busy", "The session's /output is being published. Try again in a moment.")


def finish_interrupted() -> None:
    unsaved = {"checkpoints__kind": Kind.BEFORE_ROLLBACK, "checkpoints__state": Checkpoint.State.TAKING}
    for session in Session.objects.filter(state=State.SUSPENDED, seed__isnull=False, **unsaved):
        if not queue.closed.is_set():
            with suppress(Refusal):
                operations.admit_again(session, SYSTEM)
                follow(session)
