"""The audit trail."""

from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from ninja import Query, Router, Schema
from pydantic import Field

from console.api.conventions import Page, Paging, Request, page_of
from sessions.core import audit, records
from sessions.core.access import Can, events_for, session_for
from sessions.models import Event

router = Router(tags=["Events"])


class EventOut(Schema):
    id: int
    kind: str
    at: datetime
    actor: str
    tenant: str | None = Field(validation_alias="tenant_slug")
    deleted_tenant: str | None = Field(
        validation_alias="deleted_tenant_key",
        description="Once its tenant is deleted, the key that finds it.",
    )
    session: UUID | None = Field(validation_alias="session_id")
    session_name: str = Field(description="As it was at the time.")
    generation: int | None
    detail: dict[str, Any]


def _page(events: QuerySet[Event], paging: Paging, kind: str | None) -> dict[str, Any]:
    return page_of(audit.settled(events.filter(kind=kind) if kind else events), paging, order="id")


@router.get("/events", response=Page[EventOut])
def list_events(
    request: Request, paging: Query[Paging], kind: str | None = None, tenant: str | None = None
) -> dict[str, Any]:
    """Oldest first. A manager sees all of the tenant's; a member sees those of their sessions."""
    events = events_for(request.auth).select_related("deleted_tenant")
    if tenant:
        events = events.filter(records.of(records.tenant_or_deleted(request.auth, tenant)))
    return _page(events, paging, kind)


@router.get("/sessions/{session_id}/events", response=Page[EventOut])
def list_session_events(
    request: Request, session_id: str, paging: Query[Paging], kind: str | None = None
) -> dict[str, Any]:
    """Oldest first."""
    events = session_for(request.auth, session_id, need=Can.WATCH).events.select_related("tenant")
    return _page(events, paging, kind)
