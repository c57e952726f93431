"""Sharing a session with other members."""

from typing import Any, Literal

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import Body, Page, Paging, Request, page_of
from sessions.core.access import Can, session_for
from sessions.models import Share
from sessions.people import sharing

router = Router(tags=["Sharing"])


class Grant(Body):
    access: Literal["watch", "control"] = Field(description="`control` may run, type and use files.")


class ShareOut(Schema):
    username: str = Field(validation_alias="user.name")
    access: str


@router.get("/sessions/{session_id}/shares", response=Page[ShareOut])
def list_shares(request: Request, session_id: str, paging: Query[Paging]) -> dict[str, Any]:
    """For anyone who can see the session."""
    session = session_for(request.auth, session_id, need=Can.WATCH)
    return page_of(sharing.shares_of(session), paging, order="id")


@router.put("/sessions/{session_id}/shares/{username}", response=ShareOut)
def share_session(request: Request, session_id: str, username: str, body: Grant) -> Share:
    """For the owner or a manager, and only with a member of the session's tenant."""
    session = session_for(request.auth, session_id, need=Can.OWN)
    return sharing.share_session(session, username, body.access, actor=request.auth)


@router.delete("/sessions/{session_id}/shares/{username}", response={204: None})
def unshare_session(request: Request, session_id: str, username: str) -> Status[None]:
    """For the owner or a manager. That member's open terminals and streams close."""
    session = session_for(request.auth, session_id, need=Can.OWN)
    sharing.unshare_session(session, username, actor=request.auth)
    return Status(204, None)
