"""Sandboxes and volumes that the database does not account for, as after restoring an older copy of it."""

import uuid
from contextlib import suppress
from dataclasses import dataclass

from runtimes.protocol.wire import Fields
from sessions.core import access, audit
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Unavailable
from sessions.lifecycle.transitions import GLANCE_SECONDS, give_order, settle
from sessions.models import Session, Spare
from sessions.nodes import node

State = Session.State

LOOKED_UP_AT_ONCE = 500


@dataclass(frozen=True)
class Orphan:
    id: uuid.UUID
    size_bytes: int


def _status(name: str) -> Fields:
    return dict(node.ask("statuses", sessions=[name])[name])


def _order(name: str, status: Fields, kind: str, patience: float) -> Fields:
    numbers = {"generation": status["generation"], "operation": status["operation"] + 1}
    return node.ask("order", patience=patience, session=name, kind=kind, arguments={}, **numbers)


def stop_unaccounted(accounted: set[str]) -> None:
    """Stop every sandbox that is not one of these. Files stay, in case it is the database that is wrong."""
    for name in set(node.ask("inventory", stored=False)["live"]) - accounted:
        # The row first: one that was resumed or made just now is then seen to be so, or is not yet live.
        session = Session.objects.filter(pk=name).first()
        status = _status(name)
        if status["busy"] or status["phase"] != "running":
            continue
        if session and session.state in (State.SUSPENDED, State.QUEUED):
            _take_back(session)
        elif session is None or session.state == State.ENDED:
            audit.record("orphan_stopped", session, actor=SYSTEM, sandbox=str(uuid.UUID(name)))
            with suppress(Unavailable, Conflict):
                _order(name, status, "destroy" if session else "stop", GLANCE_SECONDS)


def _take_back(session: Session) -> None:
    order = {"kind": "suspend", "arguments": {"memory": True, "force": True, "if_quiet_seconds": None}}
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


def _unowned() -> list[str]:
    names = node.ask("inventory", stored=True)["stored"]
    owned: set[str] = set()
    for start in range(0, len(names), LOOKED_UP_AT_ONCE):
        # Spares first, since one may become a session in between.
        for model in (Spare, Session):
            rows = model.objects.filter(pk__in=names[start : start + LOOKED_UP_AT_ONCE])
            owned.update(pk.hex for pk in rows.values_list("pk", flat=True))
    return sorted(set(names) - owned)


def find(actor: Actor) -> list[Orphan]:
    """The volumes on the node that belong to no session."""
    access.require_operator(actor)
    sizes = node.ask("stored_bytes", sessions=_unowned())
    return [Orphan(uuid.UUID(name), sum(size.values())) for name, size in sizes.items()]


def erase(orphan_id: str | uuid.UUID, *, actor: Actor) -> None:
    access.require_operator(actor)
    name = access.parse_id(orphan_id, "orphan").hex
    if name not in _unowned():
        raise access.not_found("orphan")
    outcome = _order(name, _status(name), "destroy", 60)
    if outcome["phase"] != "ended":
        raise Conflict("stop_unconfirmed", outcome["stopped"]["detail"])
    audit.record("orphan_erased", None, actor=actor, sandbox=str(uuid.UUID(name)))
