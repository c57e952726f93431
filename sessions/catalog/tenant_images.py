"""The guarded look-ups of the images that tenants have imported."""

import uuid
from contextlib import suppress

from django.db.models import Q, QuerySet

from sessions.core import access
from sessions.core.actors import Actor
from sessions.models import TenantImage


def images_for(actor: Actor, tenant_slug: str | None = None) -> QuerySet[TenantImage]:
    """Those of the named tenant, or of all the actor's tenants. Any member may see them."""
    tenants = [access.tenant_for(actor, tenant_slug)] if tenant_slug else access.tenants_for(actor)
    return TenantImage.objects.filter(tenant__in=tenants, deleted_at=None).select_related("tenant", "maker")


def imports_for(actor: Actor, reference: str, tenant_slug: str | None = None) -> list[TenantImage]:
    """By id, name or digest, newest first. A name can have a ready image, and a later try to replace it."""
    wanted = Q(name=reference) | Q(digest=reference)
    with suppress(ValueError):
        wanted |= Q(id=uuid.UUID(reference))
    found = list(images_for(actor, tenant_slug).filter(wanted).order_by("-created_at"))
    if not found:
        raise access.out_of_reach(actor, "image")
    if len({image.tenant_id for image in found}) > 1:
        # It asks for the tenant's name.
        access.tenant_for(actor, None)
    return found
