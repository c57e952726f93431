"""Starting a session from a checkpoint, as a new copy or for a rollback.

`Session.seed` names the checkpoint until a launch from it has succeeded. Nothing can write to the session in
between, so whichever process launches it next carries the same order, and repeating that loses nothing.
"""

import copy
import uuid
from typing import Any

from django.db import transaction

from runtimes.protocol.checkpoints import Seed
from runtimes.protocol.records import Outcome
from sessions import admission
from sessions.catalog.available import Catalog
from sessions.core import audit, idempotency
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict
from sessions.core.fields import assign
from sessions.lifecycle import checkpoint_store
from sessions.models import Checkpoint, Command, Session, Terminal

MAX_BEFORE_ROLLBACK = 10

_UNFINISHED: dict[type[Command | Terminal], dict[str, Any]] = {
    Terminal: {"state": Terminal.State.RUNNING, "exit_code": None, "reason": ""},
    Command: {"state": Command.State.RUNNING, "exit_code": None, "reason": "", "duration_ms": None},
}


def require_none(session: Session) -> None:
    """For what reads a sleeping session's files, which are not yet those that it will start with."""
    if Session.objects.filter(pk=session.pk, seed__isnull=False).exists():
        raise Conflict(
            "session_not_started", "The session has yet to start from its checkpoint. Resume it first."
        )


def replacement_for(session: Session, offered: Catalog | None = None) -> admission.Replacement:
    """Like `admission.replace_revoked`, but of what the session is about to run, which may be its seed."""
    if (seed := session.seed) is None:
        return admission.replace_revoked(session, offered)
    # Its charge was worked out with its own overhead.
    runtime = seed.runtime | {"overhead_mb": session.spec.overhead_mb}
    fields: dict[str, Any] = {"image_digest": seed.image_digest, "runtime": runtime, "seed_id": seed.pk}
    fields["runtime_build"] = seed.runtime_build
    restored = copy.copy(session)
    vars(restored).update(fields, kept="")
    replaced, cause = admission.replace_revoked(restored, offered)
    return fields | replaced, cause


def _id_in_copy(session: Session, program: str) -> uuid.UUID:
    return uuid.uuid5(session.pk, program)


def _seed_id(session: Session, seed: Checkpoint) -> uuid.UUID:
    """The node applies each once. A session is a copy once, but may be rolled back in each generation."""
    return uuid.uuid5(session.pk, str(session.generation)) if seed.session_id == session.pk else session.pk


def order_for(session: Session) -> Seed | None:
    if (seed := session.seed) is None:
        return None
    renamed = [] if seed.session_id == session.pk else seed.programs
    return Seed(
        _seed_id(session, seed), seed.id, {uuid.UUID(key): _id_in_copy(session, key) for key in renamed}
    )


def record_running(session: Session, outcome: Outcome) -> None:
    """In the transaction that records it as running."""
    if present := unsaved_present(session):
        give_up_rollback(session, present, outcome.snapshot_error or "It could not be suspended.")
    elif session.seed and outcome.seeded == _seed_id(session, session.seed):
        _record_start(session, session.seed, memory=bool(outcome.launched and outcome.launched.memory))
    else:
        record_unapplied(session, outcome.seed_error or "The node did not apply the checkpoint.")
    Session.objects.filter(pk=session.pk).update(seed=None)
    session.seed = None


def _record_start(session: Session, seed: Checkpoint, *, memory: bool) -> None:
    """The programs in the seed's memory are running again, even those that had finished since."""
    for model, unfinished in _UNFINISHED.items() if memory else ():
        rows = model.objects.filter(session=seed.session_id, pk__in=seed.programs)
        running = unfinished | {"generation": session.generation}
        if seed.session_id == session.pk:
            rows.update(**running)
            continue
        for row in rows.order_by("created_at"):
            vars(row).update(running, id=_id_in_copy(session, str(row.pk)), session_id=session.pk)
            row.save(force_insert=True)
    if seed.session_id == session.pk:
        audit.record(
            "session_rolled_back",
            session,
            actor=SYSTEM,
            checkpoint=str(seed.id),
            name=seed.name,
            memory=memory,
        )


def unsaved_present(session: Session) -> Checkpoint | None:
    """The checkpoint that a rollback has yet to take. Until it has, the rollback can be given up."""
    if session.seed_id is None:
        return None
    taking = session.checkpoints.filter(kind=Checkpoint.Kind.BEFORE_ROLLBACK, state=Checkpoint.State.TAKING)
    return taking.first()


@transaction.atomic
def give_up_rollback(session: Session, present: Checkpoint, error: str) -> None:
    if checkpoint_store.abandon(present, error, actor=Actor(present.maker)):
        Session.objects.filter(pk=session.pk).update(seed=None)
        session.seed = None


def record_unapplied(session: Session, error: str) -> None:
    """The node could not use the seed, and has left the session as it was. A copy keeps its seed."""
    if (seed := session.seed) and seed.session_id == session.pk:
        before = session.checkpoints.filter(kind=Checkpoint.Kind.BEFORE_ROLLBACK).latest("created_at")
        fields = {name: getattr(before, name) for name in ("image_digest", "runtime_build", "runtime")}
        Session.objects.filter(pk=session.pk).update(seed=None, **fields)
        assign(session, fields | {"seed": None})
        idempotency.forget_keys_of(before)
        audit.record("rollback_failed", session, actor=SYSTEM, checkpoint=str(before.id), error=error)


def delete_surplus(session: Session) -> None:
    automatic = session.checkpoints.filter(Checkpoint.VISIBLE, kind=Checkpoint.Kind.BEFORE_ROLLBACK)
    oldest = list(automatic.order_by("-created_at").values_list("pk", flat=True)[MAX_BEFORE_ROLLBACK:])
    checkpoint_store.hide(automatic.filter(pk__in=oldest), actor=SYSTEM, reason="superseded")
