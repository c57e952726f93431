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
class MissingRule:
    """The rule that a destination lacks, and whether this user may add it."""

    to: Destination
    private: bool
    may_add: bool

    @property
    def advice(self) -> str:
        if self.private:
            return egress_rules.REASONS["private_address"]
        return "" if self.may_add else "Ask a manager to allow it."


def missing_rule(actor: Actor, tenant: Tenant, to: Destination, rules: list[Rule]) -> MissingRule | None:
    if egress_rules.allows(rules, to, private=True):
        return None
    if egress_rules.is_known_private(tenant, to.host):
        return MissingRule(to, private=True, may_add=actor.is_operator)
    if egress_rules.allows(rules, to):
        return None
    return MissingRule(to, private=False, may_add=access.manages(actor, tenant))


@dataclass(frozen=True)
class DenialRow:
    denial: Denial
    missing: MissingRule | None = None
    # Whether the session's own list of hosts leaves it out.
    unlisted: bool = False
    may_change_session: bool = False

    @property
    def place(self) -> str:
        if self.denial.host == OTHER_HOSTS:
            return "Many other hosts"
        return str(self.denial) if self.denial.port else "An unknown host"

    @property
    def now_allowed(self) -> bool:
        return _is_decided_by_rules(self.denial) and not self.missing and not self.unlisted

    @property
    def may_allow(self) -> bool:
        """Only if the rule alone would let the session through."""
        return bool(self.missing and self.missing.may_add and not self.unlisted)

    @property
    def why(self) -> str:
        """Each thing that stands in its way now, and who can change it. Otherwise, the reason at the time."""
        reasons = egress_rules.REASONS
        sentences = []
        if self.missing:
            sentences += ["" if self.missing.private else reasons["no_rule"], self.missing.advice]
        if self.unlisted:
            sentences.append(reasons["not_in_session"])
            if not self.denial.session.is_deleted:
                then = "Once a rule allows it, the" if self.missing else "The"
                sentences.append(f"{then} session's owner can add it in Settings.")
        return " ".join(filter(None, sentences)) or reasons[self.denial.reason]


def _is_decided_by_rules(denial: Denial) -> bool:
    return denial.reason in _DECIDED_BY_RULES and denial.host != OTHER_HOSTS


def _is_unlisted(denial: Denial) -> bool:
    session = denial.session
    # A job's session is left with the list of its last step, and a rule would serve the next job.
    if session.is_deleted:
        return denial.reason == "not_in_session"
    return session.egress is not None and not any(hosts.covers(each, denial.host) for each in session.egress)


def denial_rows(actor: Actor, tenant: Tenant, denials: list[Denial]) -> list[DenialRow]:
    rules = egress_rules.in_force(tenant) if denials else []

    def row(denial: Denial) -> DenialRow:
        if not _is_decided_by_rules(denial):
            return DenialRow(denial)
        session, unlisted = denial.session, _is_unlisted(denial)
        missing = missing_rule(actor, tenant, Destination(denial.host, denial.port), rules)
        may_change = unlisted and not session.is_deleted and access.level_of(actor, session) >= access.Can.OWN
        return DenialRow(denial, missing, unlisted, may_change)

    # A host that was denied for one reason and then for another now has the same obstacle in both rows.
    distinct: dict[tuple[object, ...], DenialRow] = {}
    for each in map(row, denials):
        distinct.setdefault((each.denial.session_id, each.place, each.why, each.now_allowed), each)
    return list(distinct.values())
