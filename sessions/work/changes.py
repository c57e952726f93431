"""The files that differ between a checkpoint and its session."""

from runtimes.protocol.client import NodeClient
from runtimes.protocol.comparisons import SEARCH_SECONDS, WAIT_SECONDS, CompareCheckpoint, Comparison
from sessions.core.access import Can, session_for
from sessions.core.actors import Actor
from sessions.core.errors import Conflict
from sessions.models import Checkpoint, Session
from sessions.stored import checkpoint_copies, fetching

# Beside the node's own limits, the session may be in the middle of a suspension.
TIMEOUT_SECONDS = WAIT_SECONDS + 2 * SEARCH_SECONDS + 60


def can_compare(session: Session) -> bool:
    return session.driver.has_local_volumes


def list_changes(checkpoint: Checkpoint, *, actor: Actor) -> Comparison:
    """It wakes nothing. Like a directory's listing, it needs control and is not raw."""
    session = session_for(actor, checkpoint.session_id, need=Can.CONTROL)
    if not can_compare(session):
        raise Conflict(
            "comparison_unsupported",
            f"Stockade cannot read the volumes of {session.driver.title} sessions to compare them.",
        )
    request = CompareCheckpoint(session.id, checkpoint.id, session.tenant_id)

    def compare(client: NodeClient) -> Comparison:
        checkpoint_copies.bring(checkpoint, session.node_id, fetching.FETCH_SECONDS)
        return client.call(request, TIMEOUT_SECONDS)

    return fetching.read(session, compare, whole=True)
