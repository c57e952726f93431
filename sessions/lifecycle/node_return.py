"""What a returned node still has of sessions that were recovered or deleted while it was lost.

Such a sandbox has an earlier generation than its session, so it gets no lease, and stays frozen until it is
stopped. Each step is safe to repeat, and the row goes last.
"""

from uuid import UUID

from runtimes.protocol.bucket import EvictSession
from runtimes.protocol.files import DropCopies
from runtimes.protocol.lifecycle import Destroy, GetStatuses, Status, Stop
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Refusal
from sessions.lifecycle import checkpoint_store
from sessions.models import Checkpoint, Session, StrandedCopy
from sessions.nodes.node import NotRunning, node_named

MAX_PER_PASS = 20


def settle_copies() -> None:
    returned = StrandedCopy.objects.filter(node__lost_at=None).select_related("checkpoint")
    # At random, so that those that keep failing do not hold up the rest.
    for copy in returned.order_by("?")[:MAX_PER_PASS]:
        row = StrandedCopy.objects.filter(pk=copy.pk)
        try:
            _settle(copy)
        except Refusal as refusal:
            row.update(error=refusal.detail)
        else:
            row.delete()


def _settle(copy: StrandedCopy) -> None:
    client, key = node_named(copy.node_id), copy.session_id
    status = client.call(GetStatuses([key], settled=True))[key]
    if status.generation > copy.generation:
        # Another worker has been quicker, and the session has come back to this node since.
        return
    if Session.objects.filter(pk=key, state__in=Session.UNENDED).exists():
        operation = _order(copy, status, Stop, "suspended")
        if copy.checkpoint and copy.checkpoint.state == Checkpoint.State.TAKING:
            _keep(copy.checkpoint)
        client.call(EvictSession(key, operation))
    else:
        _order(copy, status, Destroy, "ended")
        client.call(DropCopies(key, list(map(UUID, copy.publications))))


def _order(copy: StrandedCopy, status: Status, kind: type[Stop | Destroy], phase: str) -> int:
    """Returns the order's number. Its generation keeps a late repeat from reaching a later sandbox."""
    if status.operation > copy.operation and status.outcome.phase == phase:
        return status.operation
    operation = max(copy.operation, status.operation) + 1
    outcome = node_named(copy.node_id).call(kind(copy.session_id, copy.generation, operation))
    if outcome.phase != phase:
        raise Conflict("stop_unconfirmed", f"Its sandbox was not seen to stop. {outcome.stopped.detail}")
    return operation


def _keep(checkpoint: Checkpoint) -> None:
    """After any other failure the copy stays, and the next pass tries again."""
    actor = Actor(checkpoint.maker)
    try:
        checkpoint_store.record_taken(checkpoint, checkpoint_store.ask_own_node(checkpoint), actor=actor)
    except NotRunning:
        checkpoint_store.abandon(checkpoint, "The node returned with nothing of the session.", actor=actor)
