"""Who belongs to a tenant, and in what role."""

from django.conf import settings
from django.contrib.auth.hashers import make_password
from django.db import transaction
from django.db.models import Q, QuerySet

from sessions.core import access, audit, hooks, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Forbidden, Invalid, TooMany
from sessions.core.idempotency import Once, without_key
from sessions.models import GroupRole, Member, Role, Share, Tenant, User
from sessions.people import managers, transfers, users, withdrawal

MAX_MEMBERS = 1000


def members_of(tenant: Tenant) -> QuerySet[Member]:
    """The members of a tenant that `access.tenant_for` returned."""
    return tenant.members.select_related("user", "tenant", "group_role")


def check_role(role: str, *, service: bool = False) -> None:
    if role not in Role.values:
        raise Invalid("role", "Choose member, reviewer or manager.")
    if service and role == Role.REVIEWER:
        raise Invalid("role", "A service member cannot review. Choose member or manager.")


def create_membership(tenant: Tenant, user: User, role: str) -> Member:
    """For a transaction that has checked the right to do this, and records it."""
    locks.hold(locks.PEOPLE)
    # It may have been deleted.
    access.tenant_by_id(tenant.pk)
    namesakes = Q(user__username__iexact=user.name) | Q(user__username__iexact=f"{tenant.slug}/{user.name}")
    if tenant.members.filter(namesakes).exists():
        raise Conflict("member_exists", f"{tenant} already has a member called {user.name}.")
    if tenant.members.count() >= MAX_MEMBERS:
        raise TooMany(
            "too_many_members", f"A tenant may have at most {MAX_MEMBERS} members. Remove one first."
        )
    return Member.objects.create(tenant=tenant, user=user, role=role)


def add_person(
    tenant: Tenant,
    username: str,
    role: str,
    *,
    actor: Actor,
    password: str | None = None,
    once: Once | None = None,
) -> Member:
    """Add a person without asking them, making their account if it is new."""
    if not actor.is_operator:
        raise Forbidden(
            "operator_required",
            "Only the operator adds people directly. A manager can invite them, or add a service member.",
        )
    check_role(role)
    password_hash = None if password is None else users.hash_password(password)
    known = users.person_named(username)
    has_that_password = known is not None and password is not None and known.check_password(password)

    def add() -> Member:
        locks.hold(locks.PEOPLE)
        user = users.person_named(username)
        # Whoever holds the name may not be the person meant, and would lose their account unasked.
        if user and password is not None and not has_that_password:
            raise Conflict(
                "user_exists",
                f"{user.name} already has an account. Leave out the password to add them as they are.",
            )
        member = create_membership(tenant, user or users.create_person(username, password_hash), role)
        audit.record("member_added", tenant, actor=actor, username=member.user.name, role=role)
        return member

    return (once or without_key(actor)).make(Member, add)[0]


@transaction.atomic
def add_service(tenant: Tenant, name: str, role: str, *, actor: Actor, once: Once | None = None) -> Member:
    """Add a member for a program: it holds tokens, cannot sign in, and belongs to this tenant alone."""
    (once := once or without_key(actor)).hold(locks.PEOPLE)
    access.require_manager(actor, tenant)
    users.check_new_name(name)
    check_role(role, service=True)

    def add() -> Member:
        # A removed one's account remains, as the owner of its sessions.
        user, _ = User.objects.get_or_create(
            username=f"{tenant.slug}/{name}", defaults={"password": make_password(None)}
        )
        member = create_membership(tenant, user, role)
        audit.record("member_added", tenant, actor=actor, username=name, role=role, service=True)
        return member

    return once.make(Member, add)[0]


def _lock_for_manager(member: Member, actor: Actor) -> Member:
    locks.hold(locks.PEOPLE, locks.person(member.user_id), locks.tenant(member.tenant_id))
    access.require_manager(actor, member.tenant)
    return access.member_for(member.tenant, member.user.name)


def _require_given_by_hand(member: Member) -> None:
    if settings.OIDC and (marked := GroupRole.objects.filter(member=member).first()):
        raise Conflict(
            "role_from_group",
            f"{member.user.name} has this role through the group {marked.group}, which would give it back. "
            "Change their groups at the identity provider, or ask the operator to change the mapping.",
        )


def _demote(member: Member, actor: Actor) -> None:
    if member.role != Role.MANAGER:
        return
    managers.step_down(member.user, actor=actor, tenant=member.tenant)
    # They could otherwise come back through a link of their own.
    withdrawal.revoke_invitations(member.tenant.invitations.filter(invited_by=member.user), actor=actor)


@transaction.atomic
def change_role(member: Member, role: str, *, actor: Actor) -> Member:
    member = _lock_for_manager(member, actor)
    check_role(role, service=member.user.is_service)
    if role != member.role:
        if actor != SYSTEM:
            _require_given_by_hand(member)
        _demote(member, actor)
        was, member.role = member.role, role
        member.save(update_fields=["role"])
        event = audit.record(
            "role_changed", member.tenant, actor=actor, username=member.user.name, role=role, was=was
        )
        hooks.announce_authority(event)
    return member


@transaction.atomic
def remove_member(member: Member, *, actor: Actor, transfer_to: str | None = None) -> None:
    """Their tokens, shares and own credentials go too. Their sessions stay, or pass to `transfer_to`."""
    member = _lock_for_manager(member, actor)
    tenant, user = member.tenant, member.user
    if not actor.is_operator:
        _require_given_by_hand(member)
    _demote(member, actor)
    if transfer_to is not None:
        transfers.transfer_sessions(tenant, user, transfer_to, actor=actor)
    withdrawal.remove_shares(Share.objects.filter(user=user, content_object__tenant=tenant), actor=actor)
    withdrawal.revoke_credentials(tenant.credentials.filter(owner=user, shared=False), actor=actor)
    withdrawal.revoke_tokens(member.tokens.all(), actor=actor)
    member.delete()
    event = audit.record("member_removed", tenant, actor=actor, username=user.name, transfer_to=transfer_to)
    hooks.announce_authority(event)
