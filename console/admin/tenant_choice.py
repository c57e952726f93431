"""The tenant that the operator's records are narrowed to, which may be a deleted one."""

from typing import Any

from console.pages.base import UserRequest
from sessions.core import records
from sessions.models import DeletedTenant, Tenant

# Older ones are still found by their slug or their key.
MAX_DELETED_OFFERED = 200


def chosen(request: UserRequest) -> Tenant | DeletedTenant | None:
    key = request.GET.get("in")
    return records.tenant_or_deleted(request.actor, key) if key else None


def context(request: UserRequest) -> dict[str, Any]:
    """For admin/tenant_choice.html."""
    tenant, offered = chosen(request), list(records.deleted_tenants_for(request.actor)[:MAX_DELETED_OFFERED])
    if isinstance(tenant, DeletedTenant) and tenant not in offered:
        offered.append(tenant)
    return {"chosen": tenant, "deleted_tenants": offered}
