"""Terminals, for harnesses. Their live bytes are on the websocket /ws/terminals/{terminal_id}."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from django.http import StreamingHttpResponse
from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of, returns_media
from console.common import streaming
from runtimes.protocol import terminals as protocol
from sessions.core.access import Can, session_for, terminal_for
from sessions.models import Terminal
from sessions.work import terminals

router = Router(tags=["Terminals"])


class NewTerminal(Body):
    cols: int = 80
    rows: int = 24
    command: str | None = Field(None, description="Run by bash, in place of a login shell.")
    cwd: str | None = None
    env: dict[str, str] | None = None
    user: Literal["user", "root"] = "user"


class Keys(Body):
    text: str = Field(description="As typed: `\\r` is Enter, and `\\u0003` is Ctrl-C.")


class TerminalOut(Schema):
    id: UUID
    session: UUID = Field(validation_alias="session_id")
    generation: int
    command: str | None
    user: str
    created_at: datetime
    state: str = Field(description=", ".join(Terminal.State.values))
    exit_code: int | None
    reason: str | None = Field(description="Why it was lost, if that is known, such as `rolled_back`.")

    @staticmethod
    def resolve_command(terminal: Terminal) -> str | None:
        return terminal.summary or None

    @staticmethod
    def resolve_reason(terminal: Terminal) -> str | None:
        return terminal.reason or None


class Cursor(Schema):
    row: int
    col: int


class Screen(Schema):
    lines: list[str]
    cursor: Cursor
    cols: int
    rows: int


@router.post("/sessions/{session_id}/terminals", response={201: TerminalOut}, openapi_extra=IDEMPOTENT)
def open_terminal(request: Request, session_id: str, body: NewTerminal | None = None) -> Status[Terminal]:
    session, body = session_for(request.auth, session_id, need=Can.CONTROL), body or NewTerminal()
    opened = terminals.open_terminal(
        session, actor=request.auth, once=once(request, body), **body.model_dump()
    )
    return Status(201, opened)


@router.get("/sessions/{session_id}/terminals", response=Page[TerminalOut])
def list_terminals(request: Request, session_id: str, paging: Query[Paging]) -> dict[str, Any]:
    """Oldest first."""
    session = session_for(request.auth, session_id, need=Can.WATCH)
    return page_of(session.terminals.all(), paging, lambda rows: terminals.refresh_terminals(session, rows))


@router.get("/sessions/{session_id}/terminals/{terminal_id}", response=TerminalOut)
def get_terminal(request: Request, session_id: str, terminal_id: str) -> Terminal:
    terminal = terminal_for(request.auth, session_id, terminal_id, need=Can.WATCH)
    return terminals.refresh_terminals(terminal.session, [terminal])[0]


@router.delete("/sessions/{session_id}/terminals/{terminal_id}", response={204: None})
def close_terminal(request: Request, session_id: str, terminal_id: str) -> Status[None]:
    """Sends SIGHUP to its programs. Its last screen and its recording are kept."""
    terminal = terminal_for(request.auth, session_id, terminal_id, need=Can.CONTROL)
    terminals.close_terminal(terminal, actor=request.auth)
    return Status(204, None)


@router.post("/sessions/{session_id}/terminals/{terminal_id}/input", response={204: None})
def type_text(request: Request, session_id: str, terminal_id: str, body: Keys) -> Status[None]:
    """Resumes the session if needed."""
    terminal = terminal_for(request.auth, session_id, terminal_id, need=Can.CONTROL)
    terminals.type_text(terminal, body.text, actor=request.auth)
    return Status(204, None)


@router.get("/sessions/{session_id}/terminals/{terminal_id}/screen", response=Screen)
def read_screen(request: Request, session_id: str, terminal_id: str) -> protocol.Screen:
    """Works while the session is suspended, without waking it."""
    return terminals.read_screen(terminal_for(request.auth, session_id, terminal_id, need=Can.WATCH))


@router.get(
    "/sessions/{session_id}/terminals/{terminal_id}/recording",
    openapi_extra=returns_media("application/x-asciicast"),
)
def read_recording(request: Request, session_id: str, terminal_id: str) -> StreamingHttpResponse:
    """asciicast v2 of the filtered output."""
    return streaming.recording_download(
        request, terminal_for(request.auth, session_id, terminal_id, need=Can.WATCH)
    )
