"""Taking a person out of the whole installation, and saying first what that will touch."""

from dataclasses import dataclass

from django.contrib.auth.hashers import make_password
from django.db import transaction
from django.db.models import Q, QuerySet

from sessions.core import access, audit, hooks, locks
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Invalid
from sessions.egress import credentials
from sessions.models import Credential, Invitation, Member, SecondFactor, Session, Share, Tenant, Token, User
from sessions.people import managers, members, transfers, users


@dataclass(frozen=True)
class Footprint:
    """All that a person holds."""

    memberships: QuerySet[Member]
    sessions: QuerySet[Session]
    tokens: QuerySet[Token]
    credentials: QuerySet[Credential]
    shares: QuerySet[Share]
    invitations: QuerySet[Invitation]
    # Those that would be left without a manager.
    only_manager_of: QuerySet[Tenant]


def footprint_of(user: User, *, actor: Actor) -> Footprint:
    access.require_operator(actor)
    if user.is_superuser:
        raise Conflict("operator_needed", "The operator cannot be off-boarded: nobody could undo it.")
    live = user.sessions.exclude(state=Session.State.ENDED)
    shares = Share.objects.filter(user=user).exclude(content_object__state=Session.State.ENDED)
    return Footprint(
        memberships=user.memberships.select_related("tenant").order_by("tenant__slug"),
        sessions=live.select_related("tenant").order_by("-created_at"),
        tokens=user.tokens.select_related("member__tenant").order_by("-created_at"),
        credentials=user.credentials.select_related("tenant").order_by("-shared", "name"),
        shares=shares.select_related("content_object__tenant", "permission").order_by("-id"),
        invitations=user.invitations.select_related("tenant").order_by("-created_at"),
        only_manager_of=managers.managed_only_by(user),
    )


def possible_owners(user: User, *, actor: Actor) -> QuerySet[Member]:
    """Who could take the person's sessions, in each tenant where they have some."""
    where = footprint_of(user, actor=actor).sessions.values("tenant_id")
    others = Member.objects.filter(tenant_id__in=where, user__is_active=True).exclude(user=user)
    return others.select_related("user", "tenant").order_by("user__username")


@transaction.atomic
def offboard(
    user: User, *, actor: Actor, transfer_to: dict[str, str] | None = None, revoke_shared: bool = False
) -> list[Tenant]:
    """Remove them from every tenant and close their account, all or nothing.

    `transfer_to` names an heir for their sessions in each tenant. The rest are suspended.
    Credentials that they shared stay with the tenant, unless `revoke_shared` is set.
    Returns the tenants that are left with no manager.
    """
    locks.hold(locks.EVERYTHING)
    held, heirs = footprint_of(user, actor=actor), transfer_to or {}
    unmanaged = list(held.only_manager_of)
    theirs = Q(id__in=held.memberships.values("tenant_id")) | Q(id__in=user.sessions.values("tenant_id"))
    tenants = {tenant.slug: tenant for tenant in Tenant.objects.filter(theirs)}
    for slug, heir in heirs.items():
        if slug not in tenants:
            raise Invalid("transfer_to", f"{user.name} has no membership and no session in {slug!r}.")
        transfers.transfer_sessions(tenants[slug], user, heir, actor=actor)
    for credential in held.credentials:
        if revoke_shared or not credential.shared:
            credentials.revoke_credential(credential, actor=actor)
    for member in held.memberships:
        members.remove_member(member, actor=actor)
    # Activating the account again must not bring back a password that someone outside still knows.
    user.password = make_password(None)
    user.save(update_fields=["password"])
    SecondFactor.objects.filter(user=user).delete()
    users.change_user(user, actor=actor, active=False)
    event = audit.record("user_offboarded", None, actor=actor, username=user.name, transfer_to=heirs)
    hooks.announce_authority(event)
    return unmanaged
