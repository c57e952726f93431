"""Whose events and usage are meant: a tenant's or, for the operator alone, a deleted tenant's."""

from django.db.models import Q, QuerySet

from sessions.core import access
from sessions.core.actors import Actor
from sessions.models import DeletedTenant, Tenant


def deleted_tenants_for(actor: Actor) -> QuerySet[DeletedTenant]:
    """The latest first."""
    return DeletedTenant.objects.order_by("-pk") if actor.is_operator else DeletedTenant.objects.none()


def tenant_or_deleted(actor: Actor, key: str) -> Tenant | DeletedTenant:
    """`key` is a deleted tenant's key, or a slug. One that no tenant has means the last that had it."""
    if not access.tenants_for(actor).filter(slug=key).exists():
        for deleted in deleted_tenants_for(actor).filter(slug=key.partition("~")[0]):
            if key in (deleted.slug, str(deleted)):
                return deleted
    return access.tenant_for(actor, key)


def of(tenant: Tenant | DeletedTenant) -> Q:
    return Q(tenant=tenant) if isinstance(tenant, Tenant) else Q(deleted_tenant=tenant)
