"""A tenant's people and service members."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from sessions.core import access
from sessions.core.errors import Invalid
from sessions.models import Member
from sessions.people import members, transfers, users

router = Router(tags=["Members"])

RoleName = Literal["member", "reviewer", "manager"]


class NewMember(Body):
    username: str
    role: RoleName = "member"
    password: str | None = Field(None, description="For a new person. Without one they need a sign-in link.")
    service: bool = Field(False, description="A member for a program: it uses tokens and cannot sign in.")


class MemberChange(Body):
    role: RoleName | None = None
    password: str | None = Field(None, description="Only the operator may set it.")


class MemberOut(Schema):
    username: str = Field(validation_alias="user.name")
    tenant: str = Field(validation_alias="tenant.slug")
    role: str
    service: bool = Field(validation_alias="user.is_service")
    active: bool = Field(validation_alias="user.is_active")
    created_at: datetime


class FormerMemberOut(Schema):
    username: str = Field(validation_alias="name")
    service: bool = Field(validation_alias="is_service")
    session_count: int = Field(description="Their sessions that are not deleted.")


class Transfer(Body):
    transfer_to: str = Field(description="The active member who gets the sessions.")


class TransferOut(Schema):
    sessions: list[UUID] = Field(description="All that changed hands, including deleted ones.")


@router.post("/tenants/{slug}/members", response={201: MemberOut}, openapi_extra=IDEMPOTENT)
def add_member(request: Request, slug: str, body: NewMember) -> Member:
    """The operator adds people, creating the account if needed. A manager adds service members."""
    actor, key = request.auth, once(request, body)
    tenant = access.tenant_for(actor, slug, manage=True)
    if not body.service:
        return members.add_person(
            tenant, body.username, body.role, actor=actor, password=body.password, once=key
        )
    if body.password is not None:
        raise Invalid("password", "A service member cannot sign in, so it has no password.")
    return members.add_service(tenant, body.username, body.role, actor=actor, once=key)


@router.get("/tenants/{slug}/members", response=Page[MemberOut])
def list_members(request: Request, slug: str, paging: Query[Paging]) -> dict[str, Any]:
    """For any member."""
    return page_of(members.members_of(access.tenant_for(request.auth, slug)), paging)


@router.get("/tenants/{slug}/members/{username}", response=MemberOut)
def get_member(request: Request, slug: str, username: str) -> Member:
    """For any member."""
    return access.member_for(access.tenant_for(request.auth, slug), username)


@router.patch("/tenants/{slug}/members/{username}", response=MemberOut)
def change_member(request: Request, slug: str, username: str, body: MemberChange) -> Member:
    """Managers only."""
    member = access.member_for(access.tenant_for(request.auth, slug, manage=True), username)
    if body.password is not None:
        users.change_user(member.user, actor=request.auth, password=body.password)
    return members.change_role(member, body.role, actor=request.auth) if body.role else member


@router.delete("/tenants/{slug}/members/{username}", response={204: None})
def remove_member(request: Request, slug: str, username: str, transfer_to: str | None = None) -> Status[None]:
    """Managers only. Revokes their tokens and shares. Their sessions go to `transfer_to` or are suspended."""
    member = access.member_for(access.tenant_for(request.auth, slug, manage=True), username)
    members.remove_member(member, actor=request.auth, transfer_to=transfer_to)
    return Status(204, None)


@router.get("/tenants/{slug}/former-members", response=Page[FormerMemberOut])
def list_former_members(request: Request, slug: str, paging: Query[Paging]) -> dict[str, Any]:
    """Managers only. Lists removed members who still own sessions."""
    tenant = access.tenant_for(request.auth, slug)
    return page_of(transfers.former_members(tenant, actor=request.auth), paging, order="id")


@router.post("/tenants/{slug}/former-members/{username}/transfer", response=TransferOut)
def transfer_sessions(request: Request, slug: str, username: str, body: Transfer) -> dict[str, Any]:
    """Managers only. Gives a removed member's sessions to a member. They keep only shared credentials."""
    tenant = access.tenant_for(request.auth, slug)
    moved = transfers.transfer_from_former(tenant, username, body.transfer_to, actor=request.auth)
    return {"sessions": [session.id for session in moved]}
