"""Giving up on a lost node, and going back to a session's last stored state."""

from django.db import transaction
from django.db.models import Q
from msgspec import to_builtins

from sessions.core import audit
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict
from sessions.lifecycle import checkpoint_store, node_loss, operations, returning, seeds, transitions
from sessions.lifecycle.orders import StoredOrder
from sessions.models import Checkpoint, Command, Node, Publication, Session, Terminal
from sessions.nodes import loss
from sessions.nodes.loss import Loss
from sessions.stored import moving

State = Session.State

REASON = "recovered"
_UNDONE = "Its node was lost, and it was recovered from its last stored state."


@transaction.atomic
def recover_session(session: Session, *, actor: Actor) -> Session:
    """It is left suspended. What its node has is kept as a checkpoint, if the node returns."""
    node = node_loss.lock_with_node(session)
    operations.require_not_ended(session)
    if session.recovered_to and session.in_bucket:
        return session
    lost = _require_recoverable(session, node)
    if present := seeds.unsaved_present(session):
        seeds.give_up_rollback(session, present, _UNDONE)
    seeds.record_unapplied(session, _UNDONE)
    returning.cancel(session)
    kind = Checkpoint.Kind.BEFORE_RECOVERY
    newer = checkpoint_store.begin(session, actor=actor, kind=kind, name="Before recovery", memory=True)
    node_loss.leave_copy(session, keep_as=newer)
    # Or one that has yet to take its copy would publish the older files.
    session.publications.filter(state=Publication.State.IMPORTING, node=None).update(node=node)
    _go_back(session, node, lost, actor)
    _mark_programs_lost(session, memory=lost.keeps_memory)
    return session


def _require_recoverable(session: Session, node: Node) -> Loss:
    if not node.lost_at:
        raise Conflict(
            "node_not_lost",
            f"Its node {node} is not lost. One that stops answering is lost once its lease has run out.",
        )
    if (lost := loss.among([session.pk]).get(session.pk)) is None:
        raise Conflict(
            "nothing_lost", "It does not need its lost node, and wakes on another when it is used."
        )
    if lost.stored_age_seconds is None:
        advice = (
            "Wait for the node to return, or delete it."
            if lost.may_return
            else "Bring that disk back, or delete it."
        )
        raise Conflict(
            "nothing_stored", f"Nothing of it reached the bucket before its node was lost. {advice}"
        )
    return lost


def _go_back(session: Session, node: Node, lost: Loss, actor: Actor) -> None:
    assert session.stored_at
    had_memory = session.charged or session.kept == Session.Kept.SNAPSHOT
    event_detail = {
        "node": node.name,
        "stored_at": session.stored_at.isoformat(),
        "age_seconds": lost.stored_age_seconds,
        "memory": lost.keeps_memory,
        **({"memory_lost": "node_lost"} if had_memory and not lost.keeps_memory else {}),
    }
    transitions.move(
        session,
        State.SUSPENDED,
        "session_recovered",
        actor=actor,
        event_detail=event_detail,
        meter=node_loss.last_meter(node),
        reason=REASON,
        generation=session.generation + 1,
        # The number between goes to the order that stops the node's copy.
        operation=session.operation + 2,
        order=to_builtins(StoredOrder("stop")),
        kept=Session.Kept.SNAPSHOT if lost.keeps_memory else Session.Kept.FILES,
        snapshot_bytes=session.snapshot_bytes if lost.keeps_memory else 0,
        in_bucket=True,
        store_at=None,
        store_error="",
        stranded=False,
        recovered_to=session.stored_at,
        charged=False,
        frozen_mb=None,
        awake_since=None,
        snapshot_error="",
        measured=True,
        **moving.leave(session, node.name, keep_copy=True),
    )


def _mark_programs_lost(session: Session, *, memory: bool) -> None:
    """Those that ended before the loss keep their outcome."""
    gone = Q(created_at__gt=session.stored_at) if memory else Q()
    commands = session.commands.filter(gone, state__in=Command.UNFINISHED)
    terminals = session.terminals.filter(gone, state=Terminal.State.RUNNING)
    lost = {"state": "lost", "reason": "node_lost"}
    for command in commands:
        audit.record("command_finished", session, actor=SYSTEM, command=str(command.id), **lost)
    for terminal in terminals:
        audit.record("terminal_finished", session, actor=SYSTEM, terminal=str(terminal.id), **lost)
    commands.update(**lost)
    terminals.update(**lost)
