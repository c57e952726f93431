"""Giving a node each session's authority, as a lease with a revision and an expiry.

No lock orders leases against changes. The node gives out the revision before the database is read, and each
launch and revocation is followed, after its commit, by an issue. That outranks all that missed the change.
"""

from collections import defaultdict
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.conf import settings
from django.utils import timezone

from runtimes.gateway import tool_env
from runtimes.protocol.leases import GrantLeases, Lease, Secret
from runtimes.protocol.node import GetProcessInfo, ProcessInfo
from sessions import admission
from sessions.capacity.quotas import quota_of
from sessions.catalog import available
from sessions.core import locks, sql, vault
from sessions.core.errors import Conflict
from sessions.egress import allowances, ceilings, egress_rules, grants, packages
from sessions.egress.credential_fields import origins_of
from sessions.egress.kinds import kind_of
from sessions.models import (
    Allowance,
    Credential,
    EgressRule,
    Grant,
    Installation,
    Session,
    Tenant,
    User,
)
from sessions.nodes import liveness, parallel
from sessions.nodes.node import node_named

State = Session.State

LEASED_STATES = (State.STARTING, State.RUNNING, State.SUSPENDING, State.RESUMING)
PUSH_SECONDS = 5
LEASES_PER_CALL = 1000
# Up to here the gateway waits for the next try, rather than fail a request.
TOLERATED_FAILURES = 2


def issue(session: Session) -> None:
    """Call it outside any transaction."""
    _send(session.node_id, _ask(session.node_id), "AND id = %(only)s", only=session.pk)


def issue_all(name: str, info: ProcessInfo) -> None:
    """With a bucket, this renews the node's own lease even if it runs nothing."""
    _send(name, info)


def try_to_issue(*, node: str | None = None, tenant: int | None = None, **signal_arguments: Any) -> None:
    """To all, or one node's or one tenant's. If this fails the worker tries again, or the leases run out."""

    def push(name: str) -> None:
        with suppress(Conflict):
            _send(name, _ask(name), "AND tenant_id = %(tenant)s" if tenant else "", tenant=tenant)

    only = {field: value for field, value in (("node", node), ("tenant", tenant)) if value}
    leased = Session.objects.filter(state__in=LEASED_STATES, **only)
    parallel.on_each(leased.order_by().values_list("node", flat=True).distinct(), push)


def _ask(name: str) -> ProcessInfo:
    return node_named(name).call(GetProcessInfo(), timeout=PUSH_SECONDS)


def _send(name: str, info: ProcessInfo, narrowing: str = "", **parameters: Any) -> None:
    seconds = liveness.lease_seconds(name, info.disk_id) if settings.HAS_BUCKET else settings.LEASE_SECONDS
    expires_at = info.clock + seconds
    where = f"WHERE node_id = %(name)s AND state IN %(states)s {narrowing}"
    with locks.snapshot():
        sessions = list(sql.objects(Session, where, name=name, states=LEASED_STATES, **parameters))
        batches = [
            _read(sessions[start : start + LEASES_PER_CALL], info.revision, expires_at)
            for start in range(0, len(sessions), LEASES_PER_CALL)
        ]
    if settings.HAS_BUCKET:
        requests = [GrantLeases(info.run, leases, expires_at) for leases in batches or [{}]]
        requests[-1].complete = not narrowing
    else:
        requests = [GrantLeases(info.run, leases) for leases in batches]
    for request in requests:
        node_named(name).call(request, timeout=PUSH_SECONDS)


def _read(sessions: list[Session], revision: int, expires_at: float) -> dict[UUID, Lease]:
    ids = tuple(session.pk for session in sessions)
    barred, revoked_digests = admission.no_longer_admitted(LEASED_STATES, ids), available.revoked_digests()
    tenant_ids, owner_ids = {each.tenant_id for each in sessions}, {each.owner_id for each in sessions}
    rules, granted, allowed, leases = defaultdict(list), defaultdict(list), defaultdict(list), {}
    for rule in sql.objects(EgressRule, "WHERE tenant_id IN %(ids)s ORDER BY created_at", ids=(*tenant_ids,)):
        rules[rule.tenant_id].append(rule)
    grant_rows = sql.objects(Grant, "WHERE session_id IN %(ids)s ORDER BY id", ids=ids)
    for grant in grant_rows.prefetch_related("credential"):
        granted[grant.session_id].append(grant)
    unexpired = "WHERE session_id IN %(ids)s AND expires_at > %(now)s"
    for allowance in sql.objects(Allowance, unexpired, ids=ids, now=timezone.now()):
        allowed[allowance.session_id].append(allowance)
    installation, tenants = (
        Installation.current(),
        sql.objects(Tenant, "WHERE id IN %(ids)s", ids=(*tenant_ids,)),
    )
    weights = {tenant.pk: quota_of(tenant, installation).weight for tenant in tenants}
    owners = {owner.pk: owner for owner in sql.objects(User, "WHERE id IN %(ids)s", ids=(*owner_ids,))}
    for session in sessions:
        session.owner = owners[session.owner_id]
        authority: dict[str, Any] = {"admitted": False}
        if session.pk not in barred and not session.awaits_thaw:
            authority = _authority(
                session, rules[session.tenant_id], granted[session.pk], allowed[session.pk]
            )
        leases[session.id] = Lease(
            session.generation,
            revision,
            expires_at,
            revoked_digests=revoked_digests,
            tenant=str(session.tenant_id),
            tenant_weight=weights[session.tenant_id],
            **authority,
        )
    return leases


def _authority(
    session: Session, rules: list[EgressRule], granted: list[Grant], allowed: list[Allowance]
) -> dict[str, Any]:
    secrets, placeholders = [], []
    variables: dict[str, str] = {}
    for grant in granted:
        text, credential = grants.placeholder_of(grant, session), grants.usable(grant, session)
        origins = origins_of(credential.hosts) if credential else []
        placeholders.append(
            tool_env.Placeholder(grant.env, text, origins, credential.username if credential else "")
        )
        if credential:
            secrets.append(secret_of(credential, text))
            variables |= kind_of(credential).variables(credential, text)
    mirrors = {name: value for rule in rules for name, value in rule.env.items()}
    env = mirrors | variables | tool_env.environment(placeholders)
    return {
        "rules": egress_rules.expand(rules) + allowances.as_rules(allowed),
        "one_requests": allowances.as_requests(allowed),
        "only_hosts": ceilings.intersection(session.egress, session.egress_ceiling),
        "secrets": secrets,
        "env": env,
        "mirrors": packages.mirrors_of(rules),
        "git_config": tool_env.git_identity(session.owner.name),
    }


def secret_of(credential: Credential, placeholder: str) -> Secret:
    return Secret(
        credential.id.hex,
        credential.name,
        placeholder,
        origins_of(credential.hosts),
        swap_in=credential.swap_in,
        methods=credential.methods,
        paths=credential.paths,
        **_value_of(credential),
    )


def _value_of(credential: Credential) -> dict[str, Any]:
    """The node gets only what goes into requests: never a client's secret, key or refresh token."""
    try:
        stored = vault.unseal(credential)
    except vault.Unreadable as refusal:
        return {"value": None, "error": refusal.detail}
    fields = kind_of(credential).lease_fields(credential, stored)
    if not kind_of(credential).is_renewed(credential):
        return fields
    failing = credential.renewal_stopped_at or credential.renewal_failures > TOLERATED_FAILURES
    return fields | {
        "good_until": credential.token_good_until.timestamp() if credential.token_good_until else 0,
        "error": credential.renewal_error if failing else "",
    }
