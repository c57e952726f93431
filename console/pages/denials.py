"""Denied connections, and whether each would still be denied."""

from dataclasses import dataclass

from django.utils import timezone

from runtimes.base import hosts
from runtimes.base.hosts import Destination
from runtimes.protocol.leases import Rule
from sessions.core import access
from sessions.core.actors import Actor
from sessions.egress import allowances, egress_rules
from sessions.models import Allowance, Denial, Tenant

# Groups further hosts when there are too many to list.
OTHER_HOSTS = "*"
_DECIDED_BY_RULES = ("no_rule", "not_in_session", "private_address", "not_permitted")
ALLOWED_MINUTES = int(allowances.LIFETIME.total_seconds() / 60)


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


def _missing_for_request(actor: Actor, denial: Denial, remedy: allowances.Remedy) -> MissingRule | None:
    if remedy.now_allowed or remedy.obstacle:
        return None
    may_add = actor.is_operator if remedy.private else access.manages(actor, denial.session.tenant)
    return MissingRule(Destination(denial.host, denial.port), remedy.private, may_add)


@dataclass(frozen=True)
class DenialRow:
    denial: Denial
    missing: MissingRule | None = None
    # Whether the session's own list of hosts leaves it out.
    unlisted: bool = False
    may_change_session: bool = False
    # Why no rule would allow its request.
    obstacle: str = ""
    # A manager has allowed it once, and the session has yet to use that.
    allowed_once: bool = False

    allowed_minutes = ALLOWED_MINUTES

    @property
    def place(self) -> str:
        if self.denial.host == OTHER_HOSTS:
            return "Many other hosts"
        if self.denial.method:
            return f"{self.denial.method} {self.denial}{self.denial.path}"
        return str(self.denial) if self.denial.port else "An unknown host"

    @property
    def now_allowed(self) -> bool:
        return _is_decided_by_rules(self.denial) and not (self.missing or self.unlisted or self.obstacle)

    @property
    def may_allow(self) -> bool:
        """Only if the rule alone would let the session through."""
        return bool(self.missing and self.missing.may_add and not self.unlisted)

    @property
    def may_allow_once(self) -> bool:
        is_useless = (
            self.allowed_once or self.denial.session.is_deleted or self.denial.reason == "not_in_session"
        )
        return self.may_allow and not is_useless

    @property
    def private(self) -> bool:
        return bool(self.missing and self.missing.private)

    @property
    def why(self) -> str:
        """Each thing that stands in its way now, and who can change it. Otherwise, the reason at the time."""
        reasons = egress_rules.REASONS
        sentences = []
        if self.denial.method:
            cause = self.denial.explanation.partition(" is not permitted. ")[2]
            sentences += [cause, self.missing.advice if self.missing else self.obstacle]
        elif self.missing:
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
    if not denials:
        return []
    rules, sessions = egress_rules.in_force(tenant), {denial.session_id for denial in denials}
    unused = Allowance.objects.filter(session__in=sessions, expires_at__gt=timezone.now())
    waiting = set(unused.values_list("session", "host", "port", "method", "path"))

    def row(denial: Denial) -> DenialRow:
        if not _is_decided_by_rules(denial):
            return DenialRow(denial)
        session, unlisted = denial.session, _is_unlisted(denial)
        to, obstacle = Destination(denial.host, denial.port), ""
        if denial.method:
            remedy = allowances.remedy_for(denial, rules)
            missing, obstacle = _missing_for_request(actor, denial, remedy), remedy.obstacle
        else:
            missing = missing_rule(actor, tenant, to, rules)
        may_change = unlisted and not session.is_deleted and access.level_of(actor, session) >= access.Can.OWN
        allowed_once = (session.pk, *to, denial.method, denial.path) in waiting
        return DenialRow(denial, missing, unlisted, may_change, obstacle, allowed_once)

    # A host that was denied for one reason and then for another now has the same obstacle in both rows.
    distinct: dict[tuple[object, ...], DenialRow] = {}
    for each in map(row, denials):
        distinct.setdefault((each.denial.session_id, each.place, each.why, each.now_allowed), each)
    return list(distinct.values())
