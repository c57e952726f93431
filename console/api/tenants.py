"""Tenants, which only the operator can create and change."""

from datetime import datetime
from typing import Any, Literal

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from sessions.capacity import quotas, usage
from sessions.core import access
from sessions.models import Installation, Tenant
from sessions.people import managers, tenants

router = Router(tags=["Tenants"])

Exports = Literal["reviewed", "open"]


class QuotaChange(Body):
    """An omitted field is unchanged. Null resets a field to the default."""

    max_running: int | None = None
    max_queued: int | None = None
    max_sessions: int | None = Field(None, description="In any state but ended.")
    cpus: float | None = None
    memory_mb: int | None = None
    gpus: int | None = None
    storage_mb: int | None = None
    weight: float | None = Field(None, description="Its share of a full host, relative to other tenants.")


class QuotaOut(Schema):
    max_running: int
    max_queued: int
    max_sessions: int
    cpus: float
    memory_mb: int
    gpus: int
    storage_mb: int
    weight: float


class UsageOut(Schema):
    running: int = Field(description="Sessions that count as running, including quarantined ones.")
    queued: int
    sessions: int
    quarantined: int
    cpus: float
    memory_mb: int
    gpus: int
    storage_mb: int = Field(description="The sum of the sizes below.")
    volume_bytes: int
    snapshot_bytes: int
    checkpoint_bytes: int
    output_bytes: int = Field(description="Commands' logs and terminals' recordings.")
    upload_bytes: int
    artifact_bytes: int
    image_bytes: int = Field(description="The images that the tenant has imported.")
    temporary_bytes: int = Field(
        description="Uploads and publications in progress, and content being erased."
    )


_CLASSES = "The runtime classes that it may use, with its default first. Null is the installation's default."


class NewTenant(Body):
    slug: str = Field(description="Lower-case letters, digits, - and _. It cannot be changed.")
    active: bool = True
    exports: Exports = Field("reviewed", description="Under `reviewed`, no raw bytes leave a sandbox.")
    self_review: bool = Field(False, description="A session's owner may approve its artifacts.")
    auto_approve: bool = Field(False, description="Artifacts with no findings are approved at once.")
    quota: QuotaChange | None = None
    runtime_classes: list[str] | None = Field(None, max_length=100, description=_CLASSES)


class TenantChange(Body):
    active: bool | None = Field(None, description="False locks out its members and suspends its sessions.")
    exports: Exports | None = None
    self_review: bool | None = None
    auto_approve: bool | None = None
    quota: QuotaChange | None = None
    runtime_classes: list[str] | None = Field(None, max_length=100, description=_CLASSES)


class TenantOut(Schema):
    slug: str
    active: bool
    exports: str
    self_review: bool
    auto_approve: bool
    has_manager: bool = Field(
        description="Whether an active person manages it. Service members do not count."
    )
    created_at: datetime
    runtime_classes: list[str] | None
    quota: QuotaOut
    usage: UsageOut


class Allowance(Schema):
    quota: QuotaOut
    usage: UsageOut


def describe(found: list[Tenant]) -> list[dict[str, Any]]:
    installation, used = Installation.current(), usage.usage_by_tenant(found)
    managed = managers.managed_among(found)
    return [
        vars(each)
        | {
            "quota": quotas.quota_of(each, installation),
            "usage": used[each.pk],
            "has_manager": each.pk in managed,
        }
        for each in found
    ]


@router.post("/tenants", response={201: TenantOut}, openapi_extra=IDEMPOTENT)
def create_tenant(request: Request, body: NewTenant) -> Status[Any]:
    """Operator only."""
    created, _ = once(request, body).make(
        Tenant, lambda: tenants.create_tenant(actor=request.auth, **body.model_dump())
    )
    return Status(201, describe([created])[0])


@router.get("/tenants", response=Page[TenantOut])
def list_tenants(request: Request, paging: Query[Paging]) -> dict[str, Any]:
    """Operator only. A member reads its own tenant in `/me`."""
    access.require_operator(request.auth)
    return page_of(access.tenants_for(request.auth), paging, describe)


@router.get("/tenants/{slug}", response=TenantOut)
def get_tenant(request: Request, slug: str) -> dict[str, Any]:
    """Operator only."""
    tenant = access.tenant_for(request.auth, slug)
    access.require_operator(request.auth)
    return describe([tenant])[0]


@router.get("/tenants/{slug}/quota", response=Allowance)
def get_quota(request: Request, slug: str) -> dict[str, Any]:
    """Managers only. Returns the tenant's quota and current usage."""
    return describe([access.tenant_for(request.auth, slug, manage=True)])[0]


@router.patch("/tenants/{slug}", response=TenantOut)
def change_tenant(request: Request, slug: str, body: TenantChange) -> dict[str, Any]:
    """Operator only."""
    tenant = access.tenant_for(request.auth, slug)
    return describe(
        [tenants.change_tenant(tenant, actor=request.auth, **body.model_dump(exclude_unset=True))]
    )[0]


@router.delete("/tenants/{slug}", response={204: None})
def delete_tenant(request: Request, slug: str) -> Status[None]:
    """Operator only. 409 `tenant_has_sessions` until all its sessions are ended."""
    tenants.delete_tenant(access.tenant_for(request.auth, slug), actor=request.auth)
    return Status(204, None)
