"""Making, rotating and revoking credentials. No function here returns a secret."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone
from msgspec import structs

from runtimes.protocol.events import CredentialUsed
from runtimes.protocol.leases import Rule
from sessions.core import access, audit, hooks, locks, vault
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Forbidden, Invalid, TooMany
from sessions.core.fields import assign
from sessions.core.idempotency import Once, without_key
from sessions.egress import credential_fields, egress_rules, renewal
from sessions.egress.kinds import KINDS, kind_of
from sessions.models import Credential, Session, Tenant

MAX_CREDENTIALS = 1000
# What git sends beside a token, where the server takes any name.
DEFAULT_USERNAME = "x-access-token"


def credentials_for(actor: Actor, tenant: Tenant) -> QuerySet[Credential]:
    """Their own and the shared ones. A manager sees all, but may use no more than anyone else."""
    found = tenant.credentials.select_related("owner", "tenant")
    return found if access.manages(actor, tenant) else found.filter(Q(owner=actor.user) | Q(shared=True))


def credential_for(actor: Actor, tenant: Tenant, name: str, *, owner: str | None = None) -> Credential:
    """The actor's own of that name, else the shared one, else the only one that they can see."""
    found = [
        each for each in credentials_for(actor, tenant).filter(name=name) if owner in (None, each.owner.name)
    ]
    found.sort(key=lambda each: (each.owner != actor.user, not each.shared))
    if not found:
        raise access.not_found("credential")
    if len(found) > 1 and found[0].owner != actor.user and not found[0].shared:
        raise Invalid("owner", f"Several members have a credential called {name}. Name one with ?owner=.")
    return found[0]


def may_change(actor: Actor, credential: Credential) -> bool:
    if credential.shared:
        return access.manages(actor, credential.tenant)
    return credential.owner == actor.user


def may_revoke(actor: Actor, credential: Credential) -> bool:
    return credential.owner == actor.user or access.manages(actor, credential.tenant)


def stopped_for(actor: Actor, tenant: Tenant) -> list[Credential]:
    """Those whose renewal has failed for good, and that the actor is the one to mend."""
    stopped = credentials_for(actor, tenant).exclude(renewal_stopped_at=None).order_by("name")
    return [credential for credential in stopped if may_change(actor, credential)]


def create_credential(
    tenant: Tenant,
    *,
    actor: Actor,
    kind: str = "static",
    once: Once | None = None,
    preset: str = "",
    along: Callable[[Credential], None] | None = None,
    **given: Any,
) -> Credential:
    """Takes the fields that every credential has, and those of its kind. It fetches a first token.

    `along` is called in the transaction that stores it.
    """
    if kind not in KINDS:
        raise Invalid("kind", f"Choose one of {', '.join(KINDS)}.")
    fields, options, secrets = _checked(kind, given)
    options = _without_empty(options)
    fields = {"username": DEFAULT_USERNAME} | _defaults(kind, options) | fields
    for name in ("name", "env", "hosts", *KINDS[kind].required_options):
        if name not in fields | options:
            raise Invalid(name, "It is required.")
    KINDS[kind].require_secrets(options, secrets)

    def create() -> Credential:
        if access.lock_tenant(tenant).credentials.count() >= MAX_CREDENTIALS:
            raise TooMany("too_many_credentials", f"A tenant may have at most {MAX_CREDENTIALS} credentials.")
        assert actor.user
        credential = Credential(
            tenant=tenant, owner=actor.user, kind=kind, options=options, preset=preset, **fields
        )
        _require_protected_hosts(credential)
        _save(credential, secrets, actor)
        _record("credential_created", credential, actor, hosts=credential.hosts, shared=credential.shared)
        if along:
            along(credential)
        return credential

    return renewal.renew_if_due((once or without_key(actor)).make(Credential, create)[0])


def _checked(kind: str, given: dict[str, Any]) -> list[dict[str, Any]]:
    """The columns, the options and the secrets that were given, tidied."""
    groups = (KINDS[kind].common, KINDS[kind].options, KINDS[kind].secrets)
    given = {name: value for name, value in given.items() if value is not None}
    for name in given:
        if not any(name in checks for checks in groups):
            raise Invalid(name, f"A credential of kind {kind} does not have this field.")
    return [{name: checks[name](name, given[name]) for name in given if name in checks} for checks in groups]


def _without_empty(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def _defaults(kind: str, options: dict[str, Any]) -> dict[str, Any]:
    return _checked(kind, KINDS[kind].defaults(options))[0]


def change_credential(credential: Credential, *, actor: Actor, **given: Any) -> Credential:
    """Running sessions use a new secret from their next request. Its name and variable cannot change."""
    return renewal.renew_if_due(store_changes(credential, actor=actor, **given))


def retry_renewal(credential: Credential, *, actor: Actor) -> Credential:
    _require_may_change(actor, credential)
    return renewal.retry(credential)


def _require_may_change(actor: Actor, credential: Credential) -> None:
    if not may_change(actor, credential):
        who = "a manager" if credential.shared else "its owner"
        raise Forbidden("owner_required", f"Only {who} may change this credential.")


@transaction.atomic
def store_changes(credential: Credential, *, actor: Actor, **given: Any) -> Credential:
    """The part of `change_credential` that a transaction may hold: it fetches no token."""
    fields, options, new_secrets = _checked(credential.kind, given)
    tenant = access.lock_tenant(credential.tenant)
    # A renewal is claimed under no lock but the row's, and saving the row must not undo that claim.
    list(tenant.credentials.filter(name=credential.name).select_for_update(no_key=True).only("pk"))
    credential = credential_for(actor, tenant, credential.name, owner=credential.owner.name)
    _require_may_change(actor, credential)
    edited = {
        name: value for name, value in options.items() if credential.options.get(name) != (value or None)
    }
    options = _without_empty(credential.options | edited)
    # Hosts that followed from an option keep doing so, or a new server's token would go to the old one.
    if "hosts" not in fields and credential.hosts == _defaults(credential.kind, credential.options).get(
        "hosts"
    ):
        fields["hosts"] = _defaults(credential.kind, options).get("hosts", credential.hosts)
    changes = {name: value for name, value in fields.items() if getattr(credential, name) != value}
    assign(credential, changes | {"options": options})
    secrets = _secrets_after(credential, changes | edited, new_secrets)
    if "hosts" in changes:
        _require_protected_hosts(credential)
    if new_secrets or edited:
        secrets.pop("access_token", None)
        credential.version += 1
        credential.token_good_until = credential.renew_at = None
    _save(credential, secrets, actor)
    _record("credential_changed", credential, actor, rotated=bool(new_secrets), **changes, **edited)
    return credential


def _secrets_after(
    credential: Credential, changes: dict[str, Any], new_secrets: dict[str, str]
) -> dict[str, str]:
    kind = kind_of(credential)
    # No old secret goes to a new place, or anyone who may edit it could point it at a server of their own.
    if moved := changes.keys() & kind.destinations:
        kind.require_secrets(credential.options, new_secrets, f" again when {min(moved)} changes")
        return new_secrets
    try:
        secrets = vault.unseal(credential) | new_secrets
    except vault.Unreadable:
        if not new_secrets:
            raise
        secrets = new_secrets
    kind.require_secrets(credential.options, secrets)
    return secrets


def _save(credential: Credential, secrets: dict[str, str], actor: Actor) -> None:
    if credential.shared:
        access.require_manager(actor, credential.tenant)
    rivals = Q(owner=credential.owner) | Q(shared=True) if credential.shared else Q(owner=credential.owner)
    if credential.tenant.credentials.filter(rivals, name=credential.name).exclude(pk=credential.pk).exists():
        raise Conflict(
            "credential_exists", f"There is already a credential called {credential}. Choose another name."
        )
    if credential.renew_at is None:
        credential.renew_at = timezone.now() if kind_of(credential).is_renewed(credential) else None
        credential.keep_alive_at = credential.renew_at if "refresh_token" in secrets else None
        credential.renewal_failures, credential.renewal_error, credential.renewal_stopped_at = 0, "", None
    credential.sealed = vault.seal(credential, secrets)
    credential.save()


@transaction.atomic
def revoke_credential(credential: Credential, *, actor: Actor) -> None:
    """Erase it. Connections that have carried it are closed, and no session wakes with it."""
    locks.hold(locks.tenant(credential.tenant_id))
    if not may_revoke(actor, credential):
        raise Forbidden("owner_required", "Only its owner or a manager may revoke this credential.")
    _record("credential_revoked", credential, actor)
    credential.delete()


def _record(kind: str, credential: Credential, actor: Actor, **detail: Any) -> None:
    named = {"credential": credential.name, "owner": credential.owner.name}
    event = audit.record(kind, credential.tenant, actor=actor, **named, **detail)
    hooks.announce_authority(event)


def unallowed_hosts(credential: Credential, rules: list[Rule]) -> list[str]:
    """Its hosts that no rule lets a session reach."""
    return [
        host
        for host in credential.hosts
        if not egress_rules.allows(rules, credential_fields.place_of(host)[0])
    ]


def insecure_hosts(credential: Credential, rules: list[Rule]) -> list[str]:
    """Its hosts without TLS that no `private` rule covers. The gateway sends them no secret."""
    places = {host: credential_fields.place_of(host) for host in credential.hosts}
    return [
        host
        for host, (to, tls) in places.items()
        if not (tls or egress_rules.allows(rules, to, private=True))
    ]


def _require_protected_hosts(credential: Credential) -> None:
    if insecure := insecure_hosts(credential, egress_rules.in_force(credential.tenant)):
        raise Invalid(
            "hosts",
            f"{insecure[0]} would get the secret without TLS. Remove http://. "
            "If the host is on a private network, ask the operator to add a `private` rule for it first.",
        )


def record_use(session: Session, event: CredentialUsed, at: datetime) -> None:
    """Take in an entry of the node's journal."""
    row = Credential.objects.filter(pk=event.credential_id)
    # It never waits, or two nodes' journals could deadlock over two credentials.
    if row.select_for_update(no_key=True, skip_locked=True).only("pk"):
        row.update(last_used_at=at)
    event_detail = {name: value for name, value in structs.asdict(event).items() if value is not None}
    del event_detail["credential_id"]
    audit.record("credential_used", session, actor=SYSTEM, **event_detail)
