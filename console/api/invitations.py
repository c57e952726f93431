"""Links through which people join a tenant."""

from datetime import datetime
from typing import Any
from uuid import UUID

from django.conf import settings
from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from console.api.members import RoleName
from sessions.core import access
from sessions.models import Invitation
from sessions.people import invitations

router = Router(tags=["Invitations"])


class NewInvitation(Body):
    role: RoleName = "member"
    note: str = Field("", description="Who the invitation is for. Only managers see it.")


class InvitationOut(Schema):
    id: UUID
    tenant: str
    role: str
    note: str
    invited_by: str | None
    created_at: datetime
    expires_at: datetime


class NewInvitationOut(InvitationOut):
    url: str | None = Field(description="The one-time link. It is given once: null on a repeated request.")


def link_for(secret: str) -> str:
    return f"{settings.PUBLIC_URL}/invitations/{secret}"


def _render(invitation: Invitation) -> dict[str, Any]:
    return {
        "id": invitation.id,
        "tenant": invitation.tenant.slug,
        "role": invitation.role,
        "note": invitation.note,
        "invited_by": invitation.invited_by.name if invitation.invited_by else None,
        "created_at": invitation.created_at,
        "expires_at": invitation.expires_at,
    }


@router.post("/tenants/{slug}/invitations", response={201: NewInvitationOut}, openapi_extra=IDEMPOTENT)
def create_invitation(request: Request, slug: str, body: NewInvitation) -> dict[str, Any]:
    """Managers only. The link works once, within seven days."""
    tenant = access.tenant_for(request.auth, slug, manage=True)
    invitation, secret = invitations.invite(
        tenant, body.role, actor=request.auth, note=body.note, once=once(request, body)
    )
    return _render(invitation) | {"url": secret and link_for(secret)}


@router.get("/tenants/{slug}/invitations", response=Page[InvitationOut])
def list_invitations(request: Request, slug: str, paging: Query[Paging]) -> dict[str, Any]:
    """Managers only. Lists the invitations that can still be accepted."""
    found = invitations.invitations_for(request.auth, access.tenant_for(request.auth, slug))
    return page_of(found, paging, lambda rows: [_render(row) for row in rows])


@router.delete("/tenants/{slug}/invitations/{invitation_id}", response={204: None})
def revoke_invitation(request: Request, slug: str, invitation_id: str) -> Status[None]:
    """Managers only."""
    invitation = invitations.invitation_for(
        request.auth, access.tenant_for(request.auth, slug), invitation_id
    )
    invitations.revoke_invitation(invitation, actor=request.auth)
    return Status(204, None)
