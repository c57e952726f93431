"""Sandboxes and volumes that the database does not account for, as after restoring an older copy of it."""

import uuid
from contextlib import suppress
from dataclasses import dataclass

from msgspec import structs

from runtimes.protocol.lifecycle import Destroy, GetStatuses, Status, Stop
from runtimes.protocol.node import GetSizes, ListLiveSessions, ListStoredSessions
from runtimes.protocol.records import Outcome
from sessions.core import access, audit
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Unavailable
from sessions.lifecycle.orders import Arguments, StoredOrder
from sessions.lifecycle.transitions import POLL_TIMEOUT_SECONDS, give_order, settle
from sessions.models import Session, Spare
from sessions.nodes.node import LOCAL, node_named

State = Session.State

LOOKED_UP_AT_ONCE = 500


@dataclass(frozen=True)
class Orphan:
    id: uuid.UUID
    size_bytes: int


def _status(key: uuid.UUID) -> Status:
    return node_named(LOCAL).call(GetStatuses([key]))[key]


def _order(key: uuid.UUID, status: Status, kind: type[Stop | Destroy], timeout: float) -> Outcome:
    return node_named(LOCAL).call(kind(key, status.generation, status.operation + 1), timeout)


def stop_unaccounted(accounted: set[uuid.UUID]) -> None:
    """Stop every sandbox that is not one of these. Files stay, in case it is the database that is wrong."""
    for key in set(node_named(LOCAL).call(ListLiveSessions())) - accounted:
        # The row first: one that was resumed or made just now is then seen to be so, or is not yet live.
        session = Session.objects.filter(pk=key).first()
        status = _status(key)
        if status.busy or status.outcome.phase != "running":
            continue
        if session and session.state in (State.SUSPENDED, State.QUEUED):
            _suspend_unaccounted(session)
        elif session is None or session.state == State.ENDED:
            audit.record("orphan_stopped", session, actor=SYSTEM, sandbox=str(key))
            with suppress(Unavailable, Conflict):
                _order(key, status, Destroy if session else Stop, POLL_TIMEOUT_SECONDS)


def _suspend_unaccounted(session: Session) -> None:
    order = StoredOrder("suspend", Arguments(force=True))
    if give_order(
        session,
        State.SUSPENDING,
        "session_suspending",
        actor=SYSTEM,
        order=order,
        reason="unaccounted",
        charged=True,
    ):
        settle(session, 0)


def unowned() -> list[uuid.UUID]:
    keys = node_named(LOCAL).call(ListStoredSessions())
    owned: set[uuid.UUID] = set()
    for start in range(0, len(keys), LOOKED_UP_AT_ONCE):
        # Spares first, since one may become a session in between.
        for model in (Spare, Session):
            rows = model.objects.filter(pk__in=keys[start : start + LOOKED_UP_AT_ONCE])
            owned.update(rows.values_list("pk", flat=True))
    return sorted(set(keys) - owned)


def find(actor: Actor) -> list[Orphan]:
    """The volumes on the node that belong to no session."""
    access.require_operator(actor)
    sizes = node_named(LOCAL).call(GetSizes(unowned()))
    return [Orphan(key, sum(structs.astuple(size))) for key, size in sizes.items()]


def erase(orphan_id: str | uuid.UUID, *, actor: Actor) -> None:
    access.require_operator(actor)
    key = access.parse_id(orphan_id, "orphan")
    if key not in unowned():
        raise access.not_found("orphan")
    outcome = _order(key, _status(key), Destroy, 60)
    if outcome.phase != "ended":
        raise Conflict("stop_unconfirmed", outcome.stopped.detail)
    audit.record("orphan_erased", None, actor=actor, sandbox=str(key))
