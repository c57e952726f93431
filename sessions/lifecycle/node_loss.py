"""What becomes of the sessions of a lost node. Its lease has run out, so none of them runs there."""

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from runtimes.protocol.records import Cause, Meter, Outcome
from sessions.core import audit, locks
from sessions.core.actors import SYSTEM
from sessions.lifecycle import transitions
from sessions.lifecycle.transitions import TRANSITION_DEADLINE
from sessions.models import Checkpoint, Node, Session, StrandedCopy
from sessions.nodes import loss

State = Session.State

MAX_PER_PASS = 200

# No command has been accepted since the state that these start from.
_NOT_YET_RUN = Q(state=State.STARTING) | Q(state=State.RESUMING, in_bucket=True)


def advance() -> None:
    on_lost_nodes = Session.objects.filter(node__lost_at__isnull=False)
    # Or they would be quarantined as soon as their node returned.
    soon = timezone.now() + TRANSITION_DEADLINE / 2
    if (lapsing := on_lost_nodes.filter(state__in=Session.IN_TRANSIT, deadline__lt=soon)).exists():
        with transaction.atomic():
            locks.hold_sessions(lapsing).update(deadline=timezone.now() + TRANSITION_DEADLINE)
    for session in on_lost_nodes.filter(state=State.STOPPING)[:MAX_PER_PASS]:
        _end(session)
    for session in on_lost_nodes.filter(_NOT_YET_RUN):
        if session.can_be_stored:
            _queue_again(session)
    for session in Session.objects.filter(loss.WAITING, stranded=False)[:MAX_PER_PASS]:
        _tell_owner(session, stranded=True)
    for session in Session.objects.filter(stranded=True, node__lost_at=None)[:MAX_PER_PASS]:
        _tell_owner(session, stranded=False)


def lock_with_node(session: Session) -> Node:
    """Read both again. Until the transaction ends, the node is neither marked as lost nor as returned."""
    locks.hold(locks.tenant(session.tenant_id, shared=True), locks.session(session.pk))
    transitions.reload(session)
    locks.hold(locks.stored(session.tenant_id, shared=True), locks.node(session.node_id))
    return Node.objects.get(pk=session.node_id)


def last_meter(node: Node) -> Meter:
    """Its tenant is not charged for the time since the node's lease ran out."""
    return Meter(alive_at=(node.lease_until or node.lost_at or timezone.now()).timestamp())


def leave_copy(session: Session, *, keep_as: Checkpoint | None = None) -> None:
    """Have the node's copy dealt with when it returns. Call it before the session's numbers change."""
    undropped = session.publications.filter(copy_bytes__isnull=False)
    StrandedCopy.objects.create(
        node_id=session.node_id,
        session_id=session.pk,
        generation=session.generation,
        operation=session.operation,
        checkpoint=keep_as,
        publications=[str(key) for key in undropped.values_list("pk", flat=True)],
    )


@transaction.atomic
def _end(session: Session) -> None:
    node = lock_with_node(session)
    if node.lost_at and session.state == State.STOPPING:
        leave_copy(session)
        Session.objects.filter(pk=session.pk).update(stranded=False)
        ended = Outcome(phase="ended", snapshot=False, stopped=Cause(), meter=last_meter(node))
        transitions.record_end(session, ended)


@transaction.atomic
def _queue_again(session: Session) -> None:
    node = lock_with_node(session)
    if node.lost_at and Session.objects.filter(_NOT_YET_RUN, pk=session.pk).exists():
        transitions.move(
            session,
            State.QUEUED,
            "session_queued",
            actor=SYSTEM,
            meter=last_meter(node),
            reason="node_lost",
            reason_detail="Its node was lost as it started, so it starts on another.",
            charged=False,
            stranded=False,
            generation=0 if session.state == State.STARTING else session.generation,
            # If the node returns, the next number goes to the order that stops what it has of this start.
            operation=session.operation + 1,
        )


@transaction.atomic
def _tell_owner(session: Session, *, stranded: bool) -> None:
    node = lock_with_node(session)
    row = Session.objects.filter(loss.WAITING if stranded else Q(node__lost_at=None), pk=session.pk)
    if session.stranded != stranded and row.exists():
        Session.objects.filter(pk=session.pk).update(stranded=stranded)
        if stranded:
            stored_at = session.stored_at and session.stored_at.isoformat()
            audit.record("session_node_lost", session, actor=SYSTEM, node=node.name, stored_at=stored_at)
        else:
            audit.record("session_node_returned", session, actor=SYSTEM, node=node.name)
