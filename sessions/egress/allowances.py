"""Allows what was denied: once for its session, or for good with a rule."""

import re
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.utils import timezone

from runtimes.base import hosts, request_rules
from runtimes.base.hosts import Destination
from runtimes.base.request_rules import RequestLine
from runtimes.protocol.leases import OneRequest, Rule
from sessions.core import access, audit, hooks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Invalid, TooMany
from sessions.egress import ceilings, egress_rules
from sessions.models import Allowance, Denial, EgressRule, Session

LIFETIME = timedelta(minutes=10)
MAX_PER_SESSION = 50


@dataclass(frozen=True)
class Remedy:
    """What a manager can do about a denial, under the rules as they are now."""

    now_allowed: bool = False
    # Why no rule would help.
    obstacle: str = ""
    # Only the operator can allow it, with `private`.
    private: bool = False


def denial_for(actor: Actor, denial_id: str) -> Denial:
    if re.fullmatch("[0-9]{1,18}", denial_id) and (
        denial := egress_rules.denials_for(actor).filter(pk=denial_id).first()
    ):
        return denial
    raise access.out_of_reach(actor, "denial")


def remedy_for(denial: Denial, rules: list[Rule]) -> Remedy:
    """`rules` are those in force in its tenant."""
    if obstacle := _obstacle(denial):
        return Remedy(obstacle=obstacle)
    to = Destination(denial.host, denial.port)
    request = RequestLine(denial.method, denial.path) if denial.method else None
    if egress_rules.allows(rules, to, private=True, request=request):
        return Remedy(now_allowed=True)
    # A manager must not widen what the operator opened.
    if egress_rules.allows(rules, to, private=True) or egress_rules.is_known_private(
        denial.session.tenant, to.host
    ):
        return Remedy(private=True)
    return Remedy(now_allowed=egress_rules.allows(rules, to, request=request))


def _obstacle(denial: Denial) -> str:
    if denial.host == "*":
        return "It stands for many denials. Add a rule for the host that you want."
    if denial.reason not in ("no_rule", "private_address", "not_permitted"):
        return f"No rule would help. {egress_rules.REASONS[denial.reason]}"
    if denial.credential:
        return f"The credential {denial.credential} has its own methods and paths. Change those to allow it."
    if denial.ambiguous:
        return "A server could take it for another request, so no limited rule can allow it."
    if denial.method and denial.method not in request_rules.METHODS:
        return "Only a rule without `methods` allows this method."
    if denial.path.endswith("…"):
        return "Its path was too long to record. Add a rule with a wildcard."
    return ""


def _require_allowable(denial: Denial, actor: Actor, private: bool) -> None:
    tenant = denial.session.tenant
    access.require_manager(actor, tenant)
    remedy = remedy_for(denial, egress_rules.in_force(tenant))
    if remedy.obstacle:
        raise Conflict("not_allowable", remedy.obstacle)
    # The button may be older than a narrow rule, which allowing the whole host would undo.
    if remedy.now_allowed:
        raise Conflict("already_allowed", "A rule already allows it.")
    if private or remedy.private:
        egress_rules.require_operator(actor, "add")
    if remedy.private and not private:
        raise Invalid("private", f"{denial.host} needs a private rule. Set `private` to allow it.")


@transaction.atomic
def allow_once(denial: Denial, *, actor: Actor, private: bool = False) -> Allowance:
    """Asking again before it is used gives it more time, and not a second use."""
    session = denial.session
    access.lock_tenant(session.tenant)
    _require_allowable(denial, actor, private)
    if session.is_deleted:
        raise Conflict("not_allowable", "Its session has been deleted. A rule would serve later ones.")
    listed = ceilings.intersection(session.egress, session.egress_ceiling)
    if listed is not None and not any(hosts.covers(each, denial.host) for each in listed):
        raise Conflict("not_allowable", egress_rules.REASONS["not_in_session"])
    what = {name: getattr(denial, name) for name in ("host", "port", "method", "path")}
    if session.allowances.filter(expires_at__gt=timezone.now()).exclude(**what).count() >= MAX_PER_SESSION:
        raise TooMany("too_many_allowances", f"A session may have {MAX_PER_SESSION} at a time. Add a rule.")
    allowance, _ = session.allowances.update_or_create(
        **what, defaults={"private": private, "expires_at": timezone.now() + LIFETIME}
    )
    event = audit.record("egress_allowed_once", session, actor=actor, private=private, **_detail(allowance))
    hooks.announce_authority(event)
    return allowance


def allow_always(denial: Denial, *, actor: Actor, private: bool = False) -> EgressRule:
    """The narrowest rule that allows it, for all of the tenant's sessions."""
    _require_allowable(denial, actor, private)
    try:
        paths = [request_rules.literal_pattern(denial.path)] if denial.method else []
    except ValueError:
        raise Conflict(
            "not_allowable", "No rule can name this path. Allow it once, or add a rule by hand."
        ) from None
    return egress_rules.add_rule(
        denial.session.tenant,
        actor=actor,
        host=denial.host,
        port=denial.port,
        methods=[denial.method] if denial.method else [],
        paths=paths,
        private=private,
    )


def _detail(allowance: Allowance) -> dict[str, str | int]:
    return {name: value for name in ("host", "port", "method", "path") if (value := getattr(allowance, name))}


def record_use(session: Session, allowance_id: UUID) -> None:
    """Take in an entry of the node's journal."""
    for allowance in session.allowances.filter(pk=allowance_id):
        audit.record("egress_allowance_used", session, actor=SYSTEM, **_detail(allowance))
        allowance.delete()


def as_rules(allowances: list[Allowance]) -> list[Rule]:
    return [Rule(each.host, each.port, each.private) for each in allowances if not each.method]


def as_requests(allowances: list[Allowance]) -> list[OneRequest]:
    return [
        OneRequest(each.id, each.host, each.port, each.method, each.path, each.private)
        for each in allowances
        if each.method
    ]
