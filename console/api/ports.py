"""What listens in a session."""

from typing import Any

from ninja import Router, Schema
from pydantic import Field

from console.api.conventions import Page, Request
from sessions.core.access import Can, session_for
from sessions.work import ports

router = Router(tags=["Previews"])


class PortOut(Schema):
    port: int
    command: str = Field(description="The start of its command line, as safe text. Empty if unknown.")


@router.get("/sessions/{session_id}/ports", response=Page[PortOut])
def list_ports(request: Request, session_id: str) -> dict[str, Any]:
    """The lowest 100 TCP ports that listen on loopback, or none if the session is not running.

    It neither wakes the session nor keeps it awake.
    """
    return {"items": ports.listening(session_for(request.auth, session_id, need=Can.WATCH)), "next": None}
