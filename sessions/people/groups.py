"""Which of the provider's groups give which roles, and keeping a person's memberships in step with theirs."""

import logging

from django.db import transaction
from django.db.models import QuerySet

from sessions.core import access, audit, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Invalid, TooMany
from sessions.models import GroupMapping, GroupRole, Member, Role, Tenant, User
from sessions.people import members, users

MAX_MAPPINGS = 2000
MAX_GROUP_LENGTH = 255
# Each may do all that those before it may.
_RANKS = ["", Role.MEMBER, Role.REVIEWER, Role.MANAGER]

logger = logging.getLogger(__name__)


def mappings_for(actor: Actor) -> QuerySet[GroupMapping]:
    access.require_operator(actor)
    return GroupMapping.objects.select_related("tenant").order_by("group", "tenant__slug")


def mapping_for(actor: Actor, mapping_id: str) -> GroupMapping:
    if found := mappings_for(actor).filter(id=access.parse_id(mapping_id, "mapping")).first():
        return found
    raise access.not_found("mapping")


@transaction.atomic
def map_group(group: str, tenant: Tenant, role: str, *, actor: Actor) -> GroupMapping:
    """It replaces the role that the group had there, and reaches each person at their next check."""
    access.require_operator(actor)
    members.check_role(role)
    if not (0 < len(group) <= MAX_GROUP_LENGTH and group.isprintable()):
        raise Invalid("group", f"Use 1 to {MAX_GROUP_LENGTH} printable characters.")
    locks.hold(locks.PEOPLE)
    mapping, _ = GroupMapping.objects.update_or_create(group=group, tenant=tenant, defaults={"role": role})
    if GroupMapping.objects.count() > MAX_MAPPINGS:
        raise TooMany("too_many_mappings", f"There may be at most {MAX_MAPPINGS} mappings. Remove one first.")
    audit.record("group_mapped", tenant, actor=actor, group=group, role=role)
    return mapping


@transaction.atomic
def unmap_group(mapping: GroupMapping, *, actor: Actor) -> None:
    access.require_operator(actor)
    locks.hold(locks.PEOPLE)
    audit.record("group_unmapped", mapping.tenant, actor=actor, group=mapping.group, role=mapping.role)
    mapping.delete()


def best_mappings(groups: frozenset[str]) -> dict[int, GroupMapping]:
    """For each tenant's id, the mapping that gives these groups the highest role."""
    theirs = [each for each in mappings_for(SYSTEM) if each.group in groups]
    return {each.tenant_id: each for each in sorted(theirs, key=lambda each: _RANKS.index(each.role))}


def has_group_roles(user: User) -> bool:
    return GroupRole.objects.filter(member__user=user).exists()


def apply_groups(user: User, groups: frozenset[str]) -> None:
    """For a transaction. A last manager is not spared, or leaving a group would not end their access."""
    users.lock_account(user)
    mappings = best_mappings(groups)
    for member in user.memberships.select_related("tenant", "user", "group_role"):
        _update(member, mappings.pop(member.tenant_id, None))
    for mapping in mappings.values():
        _join(user, mapping)


def _update(member: Member, mapping: GroupMapping | None) -> None:
    marked: GroupRole | None = getattr(member, "group_role", None)
    by_hand = marked.role_by_hand if marked else member.role
    if mapping and _RANKS.index(mapping.role) > _RANKS.index(by_hand):
        if not marked or (marked.group, member.role) != (mapping.group, mapping.role):
            members.change_role(member, mapping.role, actor=SYSTEM)
            defaults = {"group": mapping.group, "role_by_hand": by_hand}
            GroupRole.objects.update_or_create(member=member, defaults=defaults)
    elif marked and by_hand:
        marked.delete()
        members.change_role(member, by_hand, actor=SYSTEM)
    elif marked:
        members.remove_member(member, actor=SYSTEM)


def _join(user: User, mapping: GroupMapping) -> None:
    try:
        member = members.create_membership(mapping.tenant, user, mapping.role)
    except (Conflict, TooMany) as refusal:
        # One full tenant must not keep them out of the others, or keep a lost group from being applied.
        logger.warning("%s could not join %s: %s", user.name, mapping.tenant, refusal.detail)
        return
    GroupRole.objects.create(member=member, group=mapping.group)
    audit.record(
        "member_added",
        mapping.tenant,
        actor=SYSTEM,
        username=user.name,
        role=mapping.role,
        group=mapping.group,
    )
