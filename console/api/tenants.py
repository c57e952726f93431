"""Tenants, which are the operator's to make and change."""

from datetime import datetime
from typing import Any, Literal

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from sessions import access, tenants
from sessions.models import Tenant

router = Router(tags=["Tenants"])

Exports = Literal["reviewed", "open"]


class NewTenant(Body):
    slug: str = Field(description="Lower-case letters, digits, - and _. It cannot be changed.")
    active: bool = True
    exports: Exports = Field("reviewed", description="Under `reviewed`, no raw bytes leave a sandbox.")
    self_review: bool = Field(False, description="A session's owner may approve its artifacts.")
    auto_approve: bool = Field(False, description="Artifacts with no findings are approved at once.")


class TenantChange(Body):
    active: bool | None = Field(None, description="False refuses its members and suspends its sessions.")
    exports: Exports | None = None
    self_review: bool | None = None
    auto_approve: bool | None = None


class TenantOut(Schema):
    slug: str
    active: bool
    exports: str
    self_review: bool
    auto_approve: bool
    created_at: datetime


@router.post("/tenants", response={201: TenantOut}, openapi_extra=IDEMPOTENT)
def create_tenant(request: Request, body: NewTenant) -> Tenant:
    """For the operator."""
    return once(request, body).make(
        Tenant, lambda: tenants.create_tenant(actor=request.auth, **body.model_dump())
    )[0]


@router.get("/tenants", response=Page[TenantOut])
def list_tenants(request: Request, paging: Query[Paging]) -> dict[str, Any]:
    """For the operator. A member reads its own tenant in `/me`."""
    access.require_operator(request.auth)
    return page_of(access.tenants_for(request.auth), paging)


@router.get("/tenants/{slug}", response=TenantOut)
def get_tenant(request: Request, slug: str) -> Tenant:
    """For the operator."""
    tenant = access.tenant_for(request.auth, slug)
    access.require_operator(request.auth)
    return tenant


@router.patch("/tenants/{slug}", response=TenantOut)
def change_tenant(request: Request, slug: str, body: TenantChange) -> Tenant:
    """For the operator."""
    tenant = access.tenant_for(request.auth, slug)
    return tenants.change_tenant(tenant, actor=request.auth, **body.model_dump())


@router.delete("/tenants/{slug}", response={204: None})
def delete_tenant(request: Request, slug: str) -> Status[None]:
    """For the operator. 409 `tenant_has_sessions` until all its sessions are ended."""
    tenants.delete_tenant(access.tenant_for(request.auth, slug), actor=request.auth)
    return Status(204, None)
