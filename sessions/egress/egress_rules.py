"""A tenant's egress rules, and the record of what they refused."""

from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

from django.db import transaction
from django.db.models import F, QuerySet
from django.utils import timezone
from msgspec import structs

from runtimes.base import hosts
from runtimes.base.hosts import Destination
from runtimes.base.request_rules import RequestLine
from runtimes.gateway import addresses
from runtimes.protocol.events import EgressDenied
from runtimes.protocol.leases import Rule
from sessions.core import access, audit, hooks, locks, vault
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Forbidden, Invalid, TooMany
from sessions.core.idempotency import Once, without_key
from sessions.egress import packages, request_limits
from sessions.models import Allowance, Denial, EgressRule, Session, Tenant

MAX_RULES = 500
# Every lease carries them, and the gateway may try them all on one request.
MAX_PATHS_PER_TENANT = 2000
MAX_SESSION_HOSTS = 200
MAX_DENIALS_PER_SESSION = 200
DENIALS_KEPT_FOR = timedelta(days=30)

REASONS = {
    "no_rule": "No rule allows it.",
    "not_permitted": "The host is allowed, but not this method or path.",
    "no_preset": "It is a package mirror whose path needs the preset `packages`.",
    "not_in_session": "It is not in the session's own egress list.",
    "private_address": "It has a private or local address, which only the operator can allow.",
    "host_mismatch": "The Host header or TLS server name did not match the connection's host.",
    "plain_http": "A credential would have been sent without TLS.",
    "echo_method": "TRACE would have sent a secret back.",
    "aws_secret_call": "The AWS call could have given the sandbox a real key.",
    "aws_too_large": "The AWS request was too large for the gateway to sign.",
    "aws_unsupported": "The AWS request was signed in a way that the gateway cannot repeat.",
    "bad_request": "The request was malformed.",
    "bad_certificate": "Its certificate could not be trusted.",
    "unreachable": "It was allowed, but could not be reached.",
    "renewal_failing": "Its credential could not be renewed.",
    "unreadable_response": "Its response could not be checked for secrets.",
    "byte_limit": "The session had reached its hourly traffic limit.",
    "no_lease": "The session was not authorised at that moment.",
}


def rules_of(tenant: Tenant) -> QuerySet[EgressRule]:
    """The rules of a tenant that `access.tenant_for` returned. Any member may read them."""
    return tenant.egress_rules.select_related("tenant")


def expand(rules: list[EgressRule]) -> list[Rule]:
    expanded = []
    for rule in rules:
        if rule.preset:
            expanded += packages.download_only(rule)
        else:
            ((host, port),) = rule.destinations
            expanded.append(Rule(host, port, rule.private, rule.methods, rule.paths, rule.id))
    return expanded


def in_force(tenant: Tenant) -> list[Rule]:
    return expand(list(tenant.egress_rules.all()))


def allows(
    rules: list[Rule], to: Destination, *, private: bool = False, request: RequestLine | None = None
) -> bool:
    """Without `request`, whether they allow anything there."""
    here = (rule for rule in rules if rule.allows(to) and (rule.private or not private))
    return any(request is None or rule.permits(request) for rule in here)


def allows_private(tenant: Tenant, method: str, url: str) -> bool:
    """Whether a request that Stockade makes for the tenant may go to a private address."""
    parts = urlsplit(url)
    to = hosts.destination(parts.netloc, 443 if parts.scheme == "https" else 80)
    request = RequestLine.of(method.encode(), f"{parts.path or '/'}?{parts.query}".encode())
    return allows(in_force(tenant), to, private=True, request=request)


def is_known_private(tenant: Tenant, host: str) -> bool:
    """It looks nothing up: a name that a sandbox chose could carry data to its name server."""
    denied = Denial.objects.filter(session__tenant=tenant, host=host, reason="private_address")
    return not addresses.looks_public(host) or denied.exists()


def _pattern(field: str, text: str) -> str:
    try:
        return hosts.normal_pattern(text.strip())
    except ValueError as error:
        hint = " Give the host alone, with no scheme, port or path." if "/" in text or ":" in text else ""
        raise Invalid(field, f"{error}{hint}") from None


def _host_fields(
    host: str, port: int | None, methods: list[str] | None, paths: list[str] | None
) -> dict[str, Any]:
    if port is not None and not 0 < port < 65536:
        raise Invalid("port", "It must be from 1 to 65535.")
    return {
        "preset": "",
        "destinations": [[_pattern("host", host), port]],
        "env": {},
        "methods": request_limits.checked_methods(methods),
        "paths": sorted(request_limits.checked_paths(paths)),
    }


def unreachable_mirrors(tenant: Tenant, offer: packages.Offer) -> list[str]:
    """Those with a private address that no rule of the operator's allows yet."""
    rules = in_force(tenant)
    return [str(to) for to in offer.private if not allows(rules, to, private=True)]


def _preset_fields(tenant: Tenant, offer: packages.Offer, *, private: bool, actor: Actor) -> dict[str, Any]:
    if not offer.hosts:
        raise Invalid("preset", "No pip, npm or apt source was found on this machine. Add rules by host.")
    if not private and (unreachable := unreachable_mirrors(tenant, offer)):
        who = "Add" if actor.is_operator else "Ask the operator to add"
        raise Invalid(
            "private",
            f"Nothing would install from {', '.join(unreachable)}: a private or local address needs a "
            f"private rule. {who} the preset with `private` set to true.",
            code="private_mirrors",
        )
    found = offer.found
    return {"preset": "packages", "destinations": [list(to) for to in found.destinations], "env": found.env}


def add_rule(
    tenant: Tenant,
    *,
    actor: Actor,
    host: str | None = None,
    port: int | None = None,
    preset: str | None = None,
    methods: list[str] | None = None,
    paths: list[str] | None = None,
    private: bool = False,
    once: Once | None = None,
) -> EgressRule:
    """A rule that the tenant has for the same requests is returned, with what the operator adds to it."""
    access.require_manager(actor, tenant)
    if private:
        require_operator(actor, "add")
    if (host is None) == (preset is None) or (preset and port):
        raise Invalid("host", "Give either `host`, with `port` if wanted, or `preset`.")
    if host is not None:
        fields, secrets = _host_fields(host, port, methods, paths), {}
    elif methods or paths:
        raise Invalid("methods" if methods else "paths", "A preset has its own limits. Add a rule by host.")
    elif preset == "packages":
        fields = _preset_fields(tenant, offer := packages.offer(), private=private, actor=actor)
        # A login is the operator's, and may open more than the mirror. Only the operator may lend it.
        secrets = offer.secrets(with_logins=actor.is_operator)
    else:
        raise Invalid("preset", "The only preset is `packages`.")

    def create() -> EgressRule:
        existing = list(rules_of(access.lock_tenant(tenant)))
        same = [rule for rule in existing if fields.items() <= vars(rule).items()]
        if rule := max(same, key=lambda rule: rule.private, default=None):
            adds_login = actor.is_operator and packages.secrets_of(rule) != secrets
            if not adds_login and (rule.private or not private):
                return rule
        elif len(existing) >= MAX_RULES:
            raise TooMany(
                "too_many_rules",
                f"A tenant may have at most {MAX_RULES} rules. Use a wildcard, or remove one.",
            )
        elif sum(len(each.paths) for each in existing) + len(fields.get("paths", [])) > MAX_PATHS_PER_TENANT:
            raise TooMany(
                "too_many_rules",
                f"A tenant's rules may have at most {MAX_PATHS_PER_TENANT} paths in all. Use a wildcard.",
            )
        else:
            rule = EgressRule(tenant=tenant, **fields)
        rule.private, rule.created_by = rule.private or private, actor.name
        rule.sealed = vault.seal(rule, secrets) if secrets else ""
        rule.save()
        _record("egress_rule_added", rule, actor)
        return rule

    return (once or without_key(actor)).make(EgressRule, create)[0]


@transaction.atomic
def remove_rule(rule: EgressRule, *, actor: Actor) -> None:
    """Connections that only this rule allowed are closed."""
    locks.hold(locks.tenant(rule.tenant_id))
    access.require_manager(actor, rule.tenant)
    if rule.private:
        require_operator(actor, "remove")
    _record("egress_rule_removed", rule, actor)
    rule.delete()


def require_operator(actor: Actor, verb: str) -> None:
    if not actor.is_operator:
        raise Forbidden(
            "operator_required", f"Only the operator may {verb} a rule that allows private addresses."
        )


def _record(kind: str, rule: EgressRule, actor: Actor) -> None:
    event_detail: dict[str, Any] = {"rule": str(rule.id), "hosts": rule.hosts, "private": rule.private}
    event_detail |= {name: value for name in ("methods", "paths") if (value := getattr(rule, name))}
    event = audit.record(kind, rule.tenant, actor=actor, **event_detail)
    hooks.announce_authority(event)


def narrowed(tenant: Tenant, requested: list[str] | None) -> list[str] | None:
    """A session's own list of hosts. None leaves it all of the tenant's rules, and an empty list none."""
    if requested is None:
        return None
    if len(requested) > MAX_SESSION_HOSTS:
        raise Invalid("egress", f"It may have at most {MAX_SESSION_HOSTS} hosts.")
    patterns, rules = list(dict.fromkeys(_pattern("egress", text) for text in requested)), in_force(tenant)
    for pattern in patterns:
        if not any(hosts.covers(rule.host, pattern) or hosts.covers(pattern, rule.host) for rule in rules):
            raise Invalid(
                "egress", f"No rule of {tenant} allows {pattern}, and this list can only narrow them."
            )
    return patterns


def denials_for(actor: Actor) -> QuerySet[Denial]:
    visible = Denial.objects.filter(session__in=access.sessions_for(actor))
    return visible.select_related("session__tenant", "session__owner")


def record_denial(session: Session, event: EgressDenied, at: datetime) -> None:
    """Take in an entry of the node's journal. Only the first of each kind goes into the audit trail."""
    cause = {"host": event.host, "port": event.port, "reason": event.reason}
    latest = structs.asdict(event.request) if event.request else {}
    request = {name: latest.get(name, "") for name in ("method", "path")}
    denial, new = session.denials.get_or_create(**cause, **request, defaults={"first_at": at, "last_at": at})
    session.denials.filter(pk=denial.pk).update(count=F("count") + event.count, last_at=at, **latest)
    if new:
        audit.record("egress_denied", session, actor=SYSTEM, **cause, **(request if latest else {}))
        oldest = session.denials.order_by("-last_at").values_list("pk", flat=True)[MAX_DENIALS_PER_SESSION:]
        session.denials.filter(pk__in=list(oldest)).delete()


def forget_old_denials() -> None:
    Denial.objects.filter(last_at__lt=timezone.now() - DENIALS_KEPT_FOR).delete()
    Allowance.objects.filter(expires_at__lt=timezone.now() - DENIALS_KEPT_FOR).delete()
