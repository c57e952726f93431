"""Holds a copy to its source's egress list, where the copy's owner could not have widened that."""

from typing import Any

from runtimes.base import hosts
from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden
from sessions.models import Session

# None is all that the tenant's rules allow.
Hosts = list[str] | None


def _covered(pattern: str, allowed: list[str]) -> bool:
    return any(hosts.covers(each, pattern) for each in allowed)


def intersection(one: Hosts, other: Hosts) -> Hosts:
    if one is None or other is None:
        return other if one is None else one
    both = [each for each in one if _covered(each, other)] + [each for each in other if _covered(each, one)]
    return list(dict.fromkeys(both))


def require_within(egress: Hosts, ceiling: Hosts) -> None:
    for pattern in egress or []:
        if ceiling is not None and not _covered(pattern, ceiling):
            raise Forbidden(
                "egress_narrowed",
                f"The source of this copy may not reach {pattern}, so only a manager can let the copy do so.",
            )


def changes_for(session: Session, egress: Hosts, *, actor: Actor) -> dict[str, Any]:
    """The fields that give a session this list. A manager's choice lifts the ceiling."""
    if actor.user and access.manages(actor, session.tenant):
        return {"egress": egress, "egress_ceiling": None}
    require_within(egress, session.egress_ceiling)
    return {"egress": session.egress_ceiling if egress is None else egress}
