"""Keeping a person in charge of each tenant. Service members and deactivated people do not count."""

from django.db.models import QuerySet

from sessions.core import audit
from sessions.core.actors import Actor
from sessions.core.errors import Conflict
from sessions.models import Member, Tenant, User


def managed_only_by(user: User) -> QuerySet[Tenant]:
    managers = Member.objects.filter(Member.IN_CHARGE)
    theirs = Tenant.objects.filter(id__in=managers.filter(user=user).values("tenant_id"))
    return theirs.exclude(id__in=managers.exclude(user=user).values("tenant_id")).order_by("slug")


def managed_among(tenants: list[Tenant]) -> set[int]:
    return set(Member.objects.filter(Member.IN_CHARGE, tenant__in=tenants).values_list("tenant", flat=True))


def step_down(user: User, *, actor: Actor, tenant: Tenant | None = None) -> list[Tenant]:
    """Call it before they stop managing `tenant`, or any. Returns the tenants that are left with no manager.

    Only the operator may leave one so, since a last manager's account can be compromised too.
    """
    found = managed_only_by(user)
    left = list(found.filter(pk=tenant.pk) if tenant else found)
    for each in left:
        if not actor.is_operator:
            raise Conflict(
                "last_manager",
                f"{user.name} is the only active person who manages {each}. "
                "Make another person a manager first. A service member does not count.",
            )
        audit.record("last_manager_lost", each, actor=actor, username=user.name)
    return left
