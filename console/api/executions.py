"""Executions: code that runs in a session's Jupyter kernels."""

from datetime import datetime
from typing import Any
from uuid import UUID

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.commands import NoticeOut
from console.api.conventions import IDEMPOTENT, Page, Paging, Request, WaitSeconds, once, page_of
from console.api.sessions import Wait
from console.common import revocation, streaming
from sessions.core.access import Can, session_for
from sessions.models import Command
from sessions.work import commands, executions, kernels

router = Router(tags=["Code"])


class NewExecution(Wait):
    code: str = Field(description="Python, as in a notebook's cell, in at most 1 MiB.")
    kernel: str = Field(kernels.DEFAULT, description="A named kernel, which keeps its variables.")
    env: dict[str, str] | None = Field(None, description="Variables for this execution alone.")
    timeout_seconds: float | None = Field(None, description="It interrupts the code, as a cancel does.")


class ResultOut(Schema):
    text: str
    html: str | None = Field(description="Tables and text only: no scripts, styles, links or images.")
    png: str | None = Field(description="In base64. Null if the tenant's exports are reviewed.")
    main: bool = Field(description="Whether it is the value of the last line, and not something displayed.")


class ErrorOut(Schema):
    name: str = Field(description="The exception's class, `KernelDied` or `KernelUnavailable`.")
    value: str
    traceback: str


class ExecutionSummary(Schema):
    id: UUID
    session: UUID
    generation: int
    kernel: str
    code: str = Field(description="The start of the code, as safe text.")
    actor: str
    created_at: datetime
    state: str = Field(description=", ".join(Command.State.values))
    exit_code: int | None = Field(description="Null unless `exited`. It is 1 after an error.")
    reason: str | None = Field(description="Why it was lost.")
    duration_ms: int | None
    denied_hosts: list[str] = Field(description="Hosts that the session was denied while the code ran.")


class ExecutionOut(ExecutionSummary):
    stdout: str
    stderr: str
    results: list[ResultOut] = Field(description="Empty until it has ended.")
    error: ErrorOut | None
    truncated: bool = Field(description="Whether any output or result was left out.")
    notices: list[NoticeOut] = Field(description="Such as `kernel_reset`. Normally empty.")
    execution_count: int | None = Field(description="The cell's number in its kernel.")


def _summary(command: Command) -> dict[str, Any]:
    renamed = {"session": command.session_id, "code": command.summary, "reason": command.reason or None}
    return vars(command) | renamed


def _after_waiting(request: Request, view: executions.View) -> dict[str, Any]:
    """A wait can last for minutes, and the caller may have lost access during it."""
    streaming.still_allowed(request, view.command.session, Can.WATCH)()
    return _summary(view.command) | vars(view)


@router.post("/sessions/{session_id}/executions", response={201: ExecutionOut}, openapi_extra=IDEMPOTENT)
def run_execution(request: Request, session_id: str, body: NewExecution) -> Status[Any]:
    """Resumes the session and starts the kernel if needed. One that outlasts the wait is `running`."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    view = executions.run_execution(
        session,
        actor=request.auth,
        once=once(request, body),
        waiter=revocation.identify(request),
        **body.model_dump(),
    )
    return Status(201, _after_waiting(request, view))


@router.get("/sessions/{session_id}/executions", response=Page[ExecutionSummary])
def list_executions(request: Request, session_id: str, paging: Query[Paging]) -> dict[str, Any]:
    """Newest first, without their output and results."""
    session = session_for(request.auth, session_id, need=Can.WATCH)

    def render(rows: list[Command]) -> list[dict[str, Any]]:
        return [_summary(view.command) for view in commands.view_commands(session, rows)]

    return page_of(session.commands.exclude(kernel=""), paging, render, order="-created_at")


@router.get("/sessions/{session_id}/executions/{execution_id}", response=ExecutionOut)
def get_execution(request: Request, session_id: str, execution_id: str, wait_seconds: WaitSeconds = 0) -> Any:
    """With `wait_seconds`, resumes the session of an unfinished execution, or says why it cannot."""
    command = executions.execution_for(request.auth, session_id, execution_id, need=Can.WATCH)
    waiter = revocation.identify(request)
    return _after_waiting(
        request, executions.wait_for_execution(command, waiter=waiter, wait_seconds=wait_seconds)
    )


@router.post("/sessions/{session_id}/executions/{execution_id}/cancel", response=ExecutionOut)
def cancel_execution(request: Request, session_id: str, execution_id: str, body: Wait | None = None) -> Any:
    """Raises KeyboardInterrupt in the code. The kernel keeps its variables."""
    command = executions.execution_for(request.auth, session_id, execution_id, need=Can.CONTROL)
    wait_seconds = (body or Wait()).wait_seconds
    return _after_waiting(
        request, executions.cancel_execution(command, actor=request.auth, wait_seconds=wait_seconds)
    )


@router.delete("/sessions/{session_id}/kernels/{kernel_name}", response={204: None})
def delete_kernel(request: Request, session_id: str, kernel_name: str) -> Status[None]:
    """Ends the kernel, even in the middle of an execution. The next execution starts a new one."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    kernels.delete_kernel(session, kernel_name, actor=request.auth)
    return Status(204, None)
