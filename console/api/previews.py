"""Addresses at which a session's web apps can be opened."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from sessions.core.access import Can, session_for
from sessions.models import Preview
from sessions.work import previews

router = Router(tags=["Previews"])


class NewPreview(Body):
    port: int = Field(ge=1, le=65535)
    access: Literal["members", "link"] = Field(
        "members", description="`members` is for those who may control the session, `link` for anyone."
    )
    expires_at: datetime | None = Field(None, description="A link lasts a day by default, and 30 at most.")


class PreviewOut(Schema):
    id: UUID
    port: int | None
    access: str
    url: str | None = Field(description="A link's URL holds its secret, and is given only once.")
    created_by: str | None
    created_at: datetime
    expires_at: datetime | None


def render(preview: Preview, url: str | None = None) -> dict[str, Any]:
    return {
        "id": preview.id,
        "port": preview.port,
        "access": preview.access,
        "url": url or previews.url_of(preview),
        "created_by": preview.maker.name if preview.maker else None,
        "created_at": preview.created_at,
        "expires_at": preview.expires_at,
    }


@router.post("/sessions/{session_id}/previews", response={201: PreviewOut}, openapi_extra=IDEMPOTENT)
def create_preview(request: Request, session_id: str, body: NewPreview) -> dict[str, Any]:
    """Raw. A program opens a `members` URL with the header `Stockade-Authorization: Bearer stk_...`."""
    preview, url = previews.create_preview(
        session_for(request.auth, session_id, need=Can.CONTROL),
        body.port,
        actor=request.auth,
        kind=body.access,
        expires_at=body.expires_at,
        once=once(request, body),
    )
    return render(preview, url)


@router.get("/sessions/{session_id}/previews", response=Page[PreviewOut])
def list_previews(request: Request, session_id: str, paging: Query[Paging]) -> dict[str, Any]:
    """For those who may control the session. Lists the previews that have not expired."""
    found = previews.previews_of(session_for(request.auth, session_id, need=Can.CONTROL))
    return page_of(found, paging, lambda rows: [render(row) for row in rows])


@router.delete("/sessions/{session_id}/previews/{preview_id}", response={204: None})
def revoke_preview(request: Request, session_id: str, preview_id: str) -> Status[None]:
    """Its open sockets and streams close."""
    previews.revoke_preview(previews.preview_for(request.auth, session_id, preview_id), actor=request.auth)
    return Status(204, None)
