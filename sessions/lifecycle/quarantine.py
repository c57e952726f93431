"""The operator's way out for a session whose sandbox was not seen to stop."""

from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Conflict
from sessions.lifecycle import operations
from sessions.lifecycle.orders import StoredOrder, order_of
from sessions.lifecycle.transitions import give_order, order_end, settle
from sessions.models import Session

State = Session.State


def confirm_stop(session: Session, *, actor: Actor, wait_seconds: float = operations.WAIT_SECONDS) -> Session:
    """Have the node stop it again. It stays quarantined, and charged, until the node confirms the stop."""
    access.require_operator(actor)
    if session.state != State.QUARANTINED:
        raise Conflict("not_quarantined", f"The session is {session.state}, not quarantined.")
    if order_of(session).kind == "destroy":
        order_end(session, actor=actor, reason="requested")
    else:
        give_order(session, State.SUSPENDING, "stop_retried", actor=actor, order=StoredOrder("stop"))
    settle(session, wait_seconds)
    return session
