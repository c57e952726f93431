"""Creating, changing and deleting tenants, which is the operator's work."""

import re
from types import EllipsisType
from typing import Any

from django.db import transaction

from sessions.capacity import quotas, usage_history
from sessions.catalog import available
from sessions.core import access, audit, hooks, locks
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Invalid, TooMany
from sessions.models import DeletedTenant, Event, Session, Tenant, UsageSample, User
from sessions.people import withdrawal

MAX_TENANTS = 1000

_SLUG = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")


def _check_exports(exports: str) -> None:
    if exports not in Tenant.Exports.values:
        raise Invalid("exports", "Choose reviewed or open.")


def _checked_classes(names: list[str] | None) -> list[str] | None:
    offered = available.current() if names else None
    for name in names or []:
        try:
            assert offered
            offered.runtime_class(name or "?")
        except Invalid as refusal:
            raise Invalid("runtime_classes", refusal.detail) from None
    return None if names is None else list(dict.fromkeys(names))


@transaction.atomic
def create_tenant(
    slug: str,
    *,
    actor: Actor,
    exports: str = Tenant.Exports.REVIEWED,
    active: bool = True,
    self_review: bool = False,
    auto_approve: bool = False,
    quota: quotas.Changes | None = None,
    runtime_classes: list[str] | None = None,
) -> Tenant:
    access.require_operator(actor)
    if not _SLUG.fullmatch(slug):
        raise Invalid(
            "slug", "Use 1 to 63 lower-case letters, digits, - and _, starting with a letter or a digit."
        )
    _check_exports(exports)
    locks.hold(locks.PEOPLE)
    if Tenant.objects.filter(slug=slug).exists():
        raise Conflict("tenant_exists", f"There is already a tenant called {slug}. Choose another slug.")
    if Tenant.objects.count() >= MAX_TENANTS:
        raise TooMany("too_many_tenants", f"The limit is {MAX_TENANTS} tenants. Delete one first.")
    fields: dict[str, Any] = {
        "exports": exports,
        "active": active,
        "self_review": self_review,
        "auto_approve": auto_approve,
        "quota": quotas.merged({}, quota or {}, "quota."),
        "runtime_classes": _checked_classes(runtime_classes),
    }
    tenant = Tenant.objects.create(slug=slug, **fields)
    audit.record("tenant_created", tenant, actor=actor, slug=slug, **fields)
    return tenant


@transaction.atomic
def change_tenant(
    tenant: Tenant,
    *,
    actor: Actor,
    active: bool | None = None,
    exports: str | None = None,
    self_review: bool | None = None,
    auto_approve: bool | None = None,
    quota: quotas.Changes | None = None,
    runtime_classes: list[str] | EllipsisType | None = ...,
) -> Tenant:
    """In `quota`, and for `runtime_classes`, None means the default. Lowering a quota deletes nothing."""
    access.require_operator(actor)
    if exports is not None:
        _check_exports(exports)
    locks.hold(locks.PEOPLE)
    tenant = access.lock_tenant(tenant)
    requested: dict[str, Any] = {
        "active": active,
        "exports": exports,
        "self_review": self_review,
        "auto_approve": auto_approve,
    }
    requested["quota"] = quotas.merged(tenant.quota, quota or {}, "quota.")
    changes = {field: new for field, new in requested.items() if new not in (None, getattr(tenant, field))}
    if runtime_classes is not ... and runtime_classes != tenant.runtime_classes:
        changes["runtime_classes"] = _checked_classes(runtime_classes)
    if changes:
        Tenant.objects.filter(pk=tenant.pk).update(**changes)
        tenant.refresh_from_db()
        narrows = changes.get("active") is False or changes.get("exports") == Tenant.Exports.REVIEWED
        if changes.get("active") is False:
            withdrawal.revoke_invitations(tenant.invitations.all(), actor=actor)
        event = audit.record("tenant_changed", tenant, actor=actor, **changes)
        if narrows or "runtime_classes" in changes:
            hooks.announce_authority(event)
        hooks.announce_room()
    return tenant


@transaction.atomic
def delete_tenant(tenant: Tenant, *, actor: Actor) -> None:
    """Its people keep their accounts, and the operator keeps its events and its usage history."""
    access.require_operator(actor)
    locks.hold(locks.EVERYTHING)
    tenant = access.lock_tenant(tenant)
    # An event is recorded without a lock. From here on, none that names this tenant can commit.
    Tenant.objects.select_for_update().get(pk=tenant.pk)
    slug = tenant.slug
    if live := tenant.sessions.exclude(state=Session.State.ENDED).count():
        raise Conflict(
            "tenant_has_sessions", f"{slug} has sessions that are not ended ({live}). Delete them first."
        )
    event = audit.record("tenant_deleted", tenant, actor=actor, slug=slug)
    usage_history.add_intervals()
    deleted = DeletedTenant.objects.create(slug=slug)
    for records in (Event.objects, UsageSample.objects):
        records.filter(tenant=tenant).update(tenant=None, deleted_tenant=deleted)
    tenant.delete()
    # A later tenant with this slug must not inherit these.
    User.objects.filter(username__startswith=f"{slug}/").delete()
    hooks.announce_authority(event)
