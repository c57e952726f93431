"""Giving one person's sessions to another member."""

from django.db import transaction
from django.db.models import Count, QuerySet

from sessions.core import access, audit, hooks, locks
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.models import Grant, Member, Session, Share, Tenant, User
from sessions.people import withdrawal


def heirs_in(tenant: Tenant) -> QuerySet[Member]:
    """Who may be given sessions."""
    return tenant.members.filter(user__is_active=True).select_related("user")


def _former_owners(tenant: Tenant) -> QuerySet[User]:
    # The operator needs no membership to use their own.
    owners = User.objects.filter(id__in=tenant.sessions.values("owner_id"), is_superuser=False)
    return owners.exclude(id__in=tenant.members.values("user_id"))


def former_members(tenant: Tenant, *, actor: Actor) -> QuerySet[User]:
    """Those who were removed and still own sessions that are not deleted, each with a `session_count`."""
    access.require_manager(actor, tenant)
    owners = _former_owners(tenant).filter(sessions__tenant=tenant, sessions__state__in=Session.UNENDED)
    return owners.annotate(session_count=Count("sessions"))


def former_owners_named(tenant: Tenant, username: str, *, actor: Actor) -> list[User]:
    """A removed person and a removed service member can have one name."""
    access.require_manager(actor, tenant)
    if owners := list(_former_owners(tenant).filter(username__in=[username, f"{tenant.slug}/{username}"])):
        return owners
    raise access.not_found("former member with sessions")


@transaction.atomic
def transfer_from_former(tenant: Tenant, username: str, heir_name: str, *, actor: Actor) -> list[Session]:
    owners = former_owners_named(access.lock_tenant(tenant), username, actor=actor)
    locks.hold_sessions(tenant.sessions.filter(owner__in=owners))
    return [each for owner in owners for each in transfer_sessions(tenant, owner, heir_name, actor=actor)]


@transaction.atomic
def transfer_sessions(tenant: Tenant, user: User, heir_name: str, *, actor: Actor) -> list[Session]:
    """Give another member all that `user` owns in a tenant. They keep only the shared credentials."""
    access.lock_tenant(tenant)
    access.require_manager(actor, tenant)
    names = [heir_name, f"{tenant.slug}/{heir_name}"]
    found = heirs_in(tenant).filter(user__username__in=names).exclude(user=user).first()
    if found is None:
        raise Invalid("transfer_to", f"Name another active member of {tenant}.")
    heir, owned = found.user, tenant.sessions.filter(owner=user)
    locks.hold_sessions(owned)
    sessions = list(owned)
    withdrawal.remove_shares(Share.objects.filter(user=heir, content_object__in=owned), actor=actor)
    # Or one that the heir once shared, and took back, would work again for programs that they never saw.
    Grant.objects.filter(session__in=owned, credential__shared=False).update(credential=None)
    owned.update(owner=heir)
    events = [
        audit.record("session_transferred", session, actor=actor, owner=heir.name, was=user.name)
        for session in sessions
    ]
    if events:
        hooks.announce_authority(events[-1])
    return sessions
