"""Giving the node each session's authority, as a lease with a revision and an expiry."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn
from uuid import UUID

from django.conf import settings
from django.db import connection, transaction
from django.db.models import F
from django.utils import timezone

from runtimes.gateway import tool_env
from runtimes.protocol.leases import GrantLeases, Lease, Secret
from runtimes.protocol.node import GetProcessInfo
from sessions import admission
from sessions.capacity.quotas import quota_of
from sessions.catalog import available
from sessions.core import audit, sql, vault
from sessions.core.errors import Conflict, Unavailable
from sessions.egress import allowances, ceilings, egress_rules, grants, packages
from sessions.egress.credential_fields import origins_of
from sessions.egress.kinds import kind_of
from sessions.models import (
    Allowance,
    Credential,
    EgressRule,
    Grant,
    Installation,
    Node,
    Session,
    Tenant,
    User,
)
from sessions.nodes import node
from sessions.nodes.node import LOCAL, node_named, node_of

State = Session.State

LEASED_STATES = (State.STARTING, State.RUNNING, State.SUSPENDING, State.RESUMING)
RENEWALS_PER_LEASE = 6
WATCH_SECONDS = 0.25
PUSH_SECONDS = 5
FRESH_SECONDS = 0.5
# Up to here the gateway waits for the next try, rather than fail a request.
TOLERATED_FAILURES = 2

log = logging.getLogger(__name__)


def issue(only: Session | None = None) -> None:
    """Read what sessions may do now, and tell the node. Call it outside any transaction."""
    if only or Session.objects.filter(state__in=LEASED_STATES).exists():
        # In this order: see runtimes.node.leases.
        client = node_of(only) if only else node_named(LOCAL)
        run = client.call(GetProcessInfo(), timeout=PUSH_SECONDS).run
        client.call(GrantLeases(run, read(only)), timeout=PUSH_SECONDS)


def prepare_issue() -> Callable[[Session], None]:
    """Returns what the transaction that orders a launch calls last, so that its lease shares that commit."""
    try:
        # Before the transaction reads anything: see runtimes.node.leases.
        run = node_named(LOCAL).call(GetProcessInfo(), timeout=PUSH_SECONDS).run
    except Unavailable:
        return lambda session: None

    def send(session: Session, request: GrantLeases, read_at: float) -> None:
        with suppress(Unavailable, Conflict):
            node_of(session).call(request, timeout=PUSH_SECONDS)
            session.leased_at = read_at

    def issue_on_commit(session: Session) -> None:
        if session.state in LEASED_STATES:
            transaction.on_commit(partial(send, session, GrantLeases(run, read(session)), time.monotonic()))

    return issue_on_commit


def issue_for_launch(session: Session) -> None:
    """Unless its order came with one a moment ago. A launch that is sent again always gets a new one."""
    leased_at, session.leased_at = session.leased_at, None
    if leased_at is None or time.monotonic() - leased_at > FRESH_SECONDS:
        issue(session)


def try_to_issue(**signal_arguments: Any) -> None:
    """If this fails, the worker tries again, and failing that the leases run out."""
    with suppress(Unavailable, Conflict):
        issue()


@transaction.atomic
def read(only: Session | None) -> dict[UUID, Lease]:
    # Counted in the transaction that reads, so a lease that has seen a revocation outranks all that have not.
    Node.objects.filter(name=node.LOCAL).update(lease_revision=F("lease_revision") + 1)
    revision, expires_at = node.local_node().lease_revision, time.time() + settings.LEASE_SECONDS
    ids = (only.pk,) if only else ()
    barred, revoked_digests = admission.no_longer_admitted(LEASED_STATES, ids), available.revoked_digests()
    leased = "WHERE state IN %(states)s" + (" AND id IN %(ids)s" if only else "")
    of_sessions, of_tenants, of_owners = (
        f"IN (SELECT {column} FROM sandboxes_session {leased})" for column in ("id", "tenant_id", "owner_id")
    )
    select = partial(sql.objects, states=LEASED_STATES, ids=ids, now=timezone.now())
    rules, granted, allowed, leases = defaultdict(list), defaultdict(list), defaultdict(list), {}
    for rule in select(EgressRule, f"WHERE tenant_id {of_tenants} ORDER BY created_at"):
        rules[rule.tenant_id].append(rule)
    for grant in select(Grant, f"WHERE session_id {of_sessions} ORDER BY id").prefetch_related("credential"):
        granted[grant.session_id].append(grant)
    for allowance in select(Allowance, f"WHERE session_id {of_sessions} AND expires_at > %(now)s"):
        allowed[allowance.session_id].append(allowance)
    installation, tenants = Installation.current(), select(Tenant, f"WHERE id {of_tenants}")
    weights = {tenant.pk: quota_of(tenant, installation).weight for tenant in tenants}
    owners = {owner.pk: owner for owner in select(User, f"WHERE id {of_owners}")}
    for session in select(Session, leased):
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


def keep_renewing(unless: Callable[[], bool] = lambda: False) -> NoReturn:
    """The worker runs this in a thread of its own: behind a queue of tasks, leases would run out.

    It also issues at once for a new node, and after a revocation whose own push may have been lost.
    """
    seen, due = None, 0.0
    while True:
        while unless():
            time.sleep(WATCH_SECONDS)
        try:
            now = (
                node_named(LOCAL).call(GetProcessInfo(), timeout=PUSH_SECONDS).run,
                audit.latest_revocation(),
            )
            if now != seen or time.monotonic() >= due:
                issue()
                seen, due = now, time.monotonic() + settings.LEASE_SECONDS / RENEWALS_PER_LEASE
        except (Unavailable, Conflict):
            pass
        except Exception:
            log.exception("Leases could not be renewed")
            connection.close()
        time.sleep(WATCH_SECONDS)
