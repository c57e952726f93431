"""Commands: running them, writing their input and reading their output."""

import base64
import binascii
from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

from django.http import StreamingHttpResponse
from ninja import Query, Router, Schema, Status
from pydantic import Field, StrictBool

from console.api import command_events
from console.api.conventions import (
    IDEMPOTENT,
    Body,
    Page,
    Paging,
    Request,
    WaitSeconds,
    once,
    page_of,
    returns_media,
)
from console.api.sessions import Wait
from console.common import revocation, streaming
from runtimes.channel.flow import MAX_OFFSET
from sessions.core.access import Can, command_for, session_for
from sessions.core.errors import Invalid
from sessions.models import Command
from sessions.work import commands

router = Router(tags=["Commands"])

# A command this short ends right after the request that ran it was authorised, so that is not checked again.
UNCHECKED_MS = 250


class NewCommand(Wait):
    command: str | None = Field(None, description="Run by bash, in at most 4 MiB. Give this or `argv`.")
    argv: list[str] | None = None
    cwd: str | None = Field(None, description="By default, and if relative, from /workspace.")
    env: dict[str, str] | None = None
    user: Literal["user", "root"] = "user"
    stdin: StrictBool | str | None = Field(None, description="The whole input, or true to keep stdin open.")
    timeout_seconds: float | None = Field(None, description="Time spent suspended does not count.")
    shell: str | None = Field(None, description="A named shell, which keeps its directory and variables.")


class Input(Body):
    text: str | None = None
    base64: str | None = Field(None, description="For bytes that are not text.")
    close: bool = Field(False, description="End the input after this.")


class NoticeOut(Schema):
    kind: str = Field(description="Such as `memory_lost` or `shell_reset`. More may come.")
    detail: str = Field(description="A human-readable explanation.")


class CommandOut(Schema):
    id: UUID
    session: UUID
    generation: int
    command: str = Field(description="The start of the command line, as safe text.")
    shell: str | None
    kernel: str | None = Field(description="Set if it is an execution, whose results are at `/executions`.")
    user: str
    actor: str
    created_at: datetime
    state: str = Field(description=", ".join(Command.State.values))
    exit_code: int | None = Field(description="Null unless `exited`. After a signal: 128 + its number.")
    reason: str | None = Field(
        description="Why it was lost, or `out_of_memory` or `signalled` if it was killed."
    )
    stdout: str
    stderr: str
    truncated: bool
    stdout_bytes: int
    stderr_bytes: int
    duration_ms: int | None
    denied_hosts: list[str] = Field(description="Hosts that the session was denied while the command ran.")
    notices: list[NoticeOut] = Field(description="State that the session lost earlier. Normally empty.")


def describe(view: commands.View) -> dict[str, Any]:
    command = view.command
    return vars(command) | {
        "session": command.session_id,
        "command": command.summary,
        "shell": command.shell or None,
        "kernel": command.kernel or None,
        "reason": command.reason or None,
        "stdout": view.stdout,
        "stderr": view.stderr,
        "truncated": view.truncated,
    }


def _after_waiting(request: Request, view: commands.View) -> dict[str, Any]:
    """A wait can last for minutes, and the caller may have lost access during it."""
    streaming.still_allowed(request, view.command.session, Can.WATCH)()
    return describe(view)


@router.post("/sessions/{session_id}/commands", response={201: CommandOut}, openapi_extra=IDEMPOTENT)
def run_command(request: Request, session_id: str, body: NewCommand) -> Status[Any]:
    """Resumes the session if needed. A command that outlasts the wait is returned as `running`."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    view = commands.run_command(
        session,
        actor=request.auth,
        once=once(request, body),
        waiter=revocation.identify(request),
        **body.model_dump(),
    )
    is_short = (view.command.duration_ms or UNCHECKED_MS) < UNCHECKED_MS
    return Status(201, describe(view) if is_short else _after_waiting(request, view))


@router.get("/sessions/{session_id}/commands", response=Page[CommandOut])
def list_commands(request: Request, session_id: str, paging: Query[Paging]) -> dict[str, Any]:
    """Newest first, with at most 2 KiB of each stream."""
    session = session_for(request.auth, session_id, need=Can.WATCH)

    def render(rows: list[Command]) -> list[dict[str, Any]]:
        return [describe(view) for view in commands.view_commands(session, rows)]

    return page_of(session.commands.all(), paging, render, order="-created_at")


@router.get("/sessions/{session_id}/commands/{command_id}", response=CommandOut)
def get_command(request: Request, session_id: str, command_id: str, wait_seconds: WaitSeconds = 0) -> Any:
    """With `wait_seconds`, resumes the session of an unfinished command, or says why it cannot."""
    command = command_for(request.auth, session_id, command_id, need=Can.WATCH)
    view = commands.wait_for_command(command, waiter=revocation.identify(request), wait_seconds=wait_seconds)
    return _after_waiting(request, view)


@router.get(
    "/sessions/{session_id}/commands/{command_id}/output",
    openapi_extra=returns_media("application/octet-stream"),
)
def read_output(
    request: Request,
    session_id: str,
    command_id: str,
    stream: Literal["stdout", "stderr"] = "stdout",
    offset: Annotated[int, Field(ge=0, le=MAX_OFFSET)] = 0,
) -> StreamingHttpResponse:
    """**Raw.** The exact bytes, up to a gap or the end. `Stockade-Total-Bytes` is the stream's length."""
    command = command_for(request.auth, session_id, command_id, need=Can.WATCH)
    total, call = commands.read_output(command, stream, offset, actor=request.auth)
    check = streaming.still_allowed(request, command.session, Can.WATCH, raw=True)
    response = streaming.attachment(call, check, stream)
    response["Stockade-Total-Bytes"] = total
    return response


@router.get(
    "/sessions/{session_id}/commands/{command_id}/stream", openapi_extra=returns_media("text/event-stream")
)
def stream_output(
    request: Request,
    session_id: str,
    command_id: str,
    wake: Annotated[bool, Field(description="Resume the session whenever it is suspended.")] = False,
) -> StreamingHttpResponse:
    """Server-sent events: `stdout`, `stderr` and `gap`, then `end` or `error`. Supports `Last-Event-ID`."""
    command = command_for(request.auth, session_id, command_id, need=Can.WATCH)
    return command_events.respond(request, command, wake=wake)


@router.post("/sessions/{session_id}/commands/{command_id}/stdin", response=CommandOut)
def write_stdin(request: Request, session_id: str, command_id: str, body: Input) -> dict[str, Any]:
    """For a command started with `"stdin": true`."""
    command = command_for(request.auth, session_id, command_id, need=Can.CONTROL)
    return describe(commands.write_stdin(command, _bytes_of(body), close=body.close, actor=request.auth))


def _bytes_of(body: Input) -> bytes:
    if body.base64 is None:
        return (body.text or "").encode()
    if body.text is not None:
        raise Invalid("base64", "Give either `text` or `base64`.")
    try:
        return base64.b64decode(body.base64, validate=True)
    except (binascii.Error, ValueError):
        raise Invalid("base64", "It is not base64.") from None


@router.post("/sessions/{session_id}/commands/{command_id}/cancel", response=CommandOut)
def cancel_command(request: Request, session_id: str, command_id: str, body: Wait | None = None) -> Any:
    """Sends SIGTERM to the command's process tree, and SIGKILL a second later. A queued session does so
    when it next runs, and the command is `cancelling` until then.
    """
    command = command_for(request.auth, session_id, command_id, need=Can.CONTROL)
    wait_seconds = (body or Wait()).wait_seconds
    return _after_waiting(
        request, commands.cancel_command(command, actor=request.auth, wait_seconds=wait_seconds)
    )
