"""Denied connections, and whether each would still be denied."""

from dataclasses import dataclass

from runtimes.base import hosts
from runtimes.base.hosts import Destination
from runtimes.protocol.leases import Rule
from sessions.core import access
from sessions.core.actors import Actor
from sessions.egress import egress_rules
from sessions.models import Denial, Tenant

# Groups further hosts when there are too many to list.
OTHER_HOSTS = "*"
_DECIDED_BY_RULES = ("no_rule", "not_in_session", "private_address")


@dataclass(frozen=True)
class DenialRow:
    denial: Denial
    # The reason that the same request would be given now. Empty if it would be allowed.
    current_reason: str
    may_allow: bool

    @property
    def to(self) -> Destination:
        return Destination(self.denial.host, self.denial.port)

    @property
    def place(self) -> str:
        if self.denial.host == OTHER_HOSTS:
            return "Many other hosts"
        return str(self.to) if self.denial.port else "An unknown host"

    @property
    def why(self) -> str:
        return egress_rules.REASONS[self.current_reason or self.denial.reason]

    @property
    def needs_private(self) -> bool:
        return self.current_reason == "private_address"


def _current_reason(denial: Denial, rules: list[Rule]) -> str:
    if denial.reason not in _DECIDED_BY_RULES or denial.host == OTHER_HOSTS:
        return denial.reason
    to, own_list = Destination(denial.host, denial.port), denial.session.egress
    if denial.reason == "private_address" and not egress_rules.allows(rules, to, private=True):
        return "private_address"
    if not egress_rules.allows(rules, to):
        return "no_rule"
    if own_list is not None and not any(hosts.covers(pattern, to.host) for pattern in own_list):
        return "not_in_session"
    return ""


def denial_rows(actor: Actor, tenant: Tenant, denials: list[Denial]) -> list[DenialRow]:
    if not denials:
        return []
    rules = egress_rules.in_force(tenant)
    may_allow_for = {"no_rule": access.manages(actor, tenant), "private_address": actor.is_operator}
    found = []
    for denial in denials:
        current_reason = _current_reason(denial, rules)
        found.append(
            DenialRow(
                denial,
                current_reason,
                may_allow_for.get(current_reason, False) and denial.host != OTHER_HOSTS,
            )
        )
    return found
