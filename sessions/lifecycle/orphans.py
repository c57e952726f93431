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
from sessions.models import Session, Spare, StrandedCopy
from sessions.nodes import parallel
from sessions.nodes.node import node_named, reachable_names

State = Session.State

LOOKED_UP_AT_ONCE = 500


@dataclass(frozen=True)
class Orphan:
    id: uuid.UUID
    node: str
    size_bytes: int


def _status(node: str, key: uuid.UUID) -> Status:
    return node_named(node).call(GetStatuses([key]))[key]


def _order(node: str, key: uuid.UUID, status: Status, kind: type[Stop | Destroy], timeout: float) -> Outcome:
    return node_named(node).call(kind(key, status.generation, status.operation + 1), timeout)


def stop_unaccounted(node: str, accounted: set[uuid.UUID]) -> None:
    """Stop every sandbox that is not one of these. Files stay, in case it is the database that is wrong."""
    for key in set(node_named(node).call(ListLiveSessions())) - accounted:
        # The row first: one that was resumed or made just now is then seen to be so, or is not yet live.
        session = Session.objects.filter(pk=key).first()
        status = _status(node, key)
        if status.busy or status.outcome.phase != "running":
            continue
        # What a recovery has left is saved before it is stopped.
        if StrandedCopy.objects.filter(node=node, session_id=key).exists():
            continue
        if session and session.node_id != node:
            # Unless it has come here since its row was read.
            if not Session.objects.filter(pk=key, node=node).exists():
                _stop(node, key, status, Stop, session)
        elif session and session.state in (State.SUSPENDED, State.QUEUED):
            _suspend_unaccounted(session)
        elif session is None or session.state == State.ENDED:
            _stop(node, key, status, Destroy if session else Stop, session)


def _stop(
    node: str, key: uuid.UUID, status: Status, kind: type[Stop | Destroy], session: Session | None
) -> None:
    audit.record("orphan_stopped", session, actor=SYSTEM, sandbox=str(key), node=node)
    with suppress(Unavailable, Conflict):
        _order(node, key, status, kind, POLL_TIMEOUT_SECONDS)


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


def unowned(node: str) -> list[uuid.UUID]:
    keys = node_named(node).call(ListStoredSessions())
    owned = set(StrandedCopy.objects.filter(node=node).values_list("session_id", flat=True))
    for start in range(0, len(keys), LOOKED_UP_AT_ONCE):
        # Spares first, since one may become a session in between.
        for model in (Spare, Session):
            rows = model.objects.filter(pk__in=keys[start : start + LOOKED_UP_AT_ONCE])
            owned.update(rows.values_list("pk", flat=True))
    return sorted(set(keys) - owned)


def _unowned_by_node() -> dict[str, list[uuid.UUID]]:
    """Of the nodes that answer."""
    names = reachable_names()
    return {names[0]: unowned(names[0])} if len(names) == 1 else parallel.on_each(names, unowned)


def find(actor: Actor) -> list[Orphan]:
    """The volumes that belong to no session."""
    access.require_operator(actor)
    return [
        Orphan(key, node, sum(structs.astuple(size)))
        for node, keys in _unowned_by_node().items()
        for key, size in node_named(node).call(GetSizes(keys)).items()
    ]


def erase(orphan_id: str | uuid.UUID, *, actor: Actor) -> None:
    """From every node that has it."""
    access.require_operator(actor)
    key = access.parse_id(orphan_id, "orphan")
    if not (nodes := [node for node, keys in _unowned_by_node().items() if key in keys]):
        raise access.not_found("orphan")
    for node in nodes:
        outcome = _order(node, key, _status(node, key), Destroy, 60)
        if outcome.phase != "ended":
            raise Conflict("stop_unconfirmed", outcome.stopped.detail)
        audit.record("orphan_erased", None, actor=actor, sandbox=str(key), node=node)
