"""The tool that runs Python in a kernel."""

import base64
from contextlib import suppress
from typing import Annotated

from mcp.server.mcpserver import Context
from pydantic import Field

from console.mcp.results import Content, with_images, with_notices
from console.mcp.server import Seconds, SessionId, identify, in_session, server
from sessions.core.actors import Actor
from sessions.core.errors import NotFound
from sessions.formats.inspection import rendering
from sessions.models import Command, Session
from sessions.work import executions, kernels

MAX_IMAGES = 8


@server.tool(structured_output=False)
async def run_code(
    context: Context,
    session: SessionId,
    code: str,
    kernel: Annotated[str, Field(description="Each name has its own variables.")] = kernels.DEFAULT,
    restart: Annotated[bool, Field(description="First end the kernel, and lose its variables.")] = False,
    timeout_seconds: Annotated[float | None, Field(description="Interrupt it after this long.")] = None,
    wait_seconds: Seconds = 45,
) -> list[Content]:
    """Run Python in a Jupyter kernel, which keeps its variables between calls. The image needs ipykernel.

    Returns what it printed, the value of its last line, any error, and its charts as images.
    """

    def work(found: Session, actor: Actor) -> list[Content]:
        if restart:
            with suppress(NotFound):
                kernels.delete_kernel(found, kernel, actor=actor)
        view = executions.run_execution(
            found,
            actor=actor,
            code=code,
            kernel=kernel,
            timeout_seconds=timeout_seconds,
            wait_seconds=wait_seconds,
            waiter=identify(context),
        )
        return execution_outcome(view)

    return await in_session(context, session, work)


def execution_outcome(view: executions.View) -> list[Content]:
    command, error = view.command, view.error
    summary = f"State: {command.state}."
    if command.state == Command.State.EXITED:
        summary = "It failed." if command.exit_code else "It finished."
    elif command.state in Command.UNFINISHED:
        summary += f" Call wait_for_command with the id {command.id}."
    if command.reason:
        summary += f" Reason: {command.reason}."
    if view.truncated:
        summary += " Some of its output was left out."
    charts = [each.png for each in view.results if each.png]
    pngs = list(filter(None, map(_for_model, charts[:MAX_IMAGES])))
    if len(pngs) < len(charts):
        summary += f" Only {len(pngs)} of its {len(charts)} images follow."
    text = with_notices(
        summary,
        view.notices,
        stdout=view.stdout,
        stderr=view.stderr,
        results="\n".join(each.text for each in view.results),
        error=(error.traceback or f"{error.name}: {error.value}") if error else "",
        refused_hosts=" ".join(command.denied_hosts),
    )
    return with_images(text, pngs)


def _for_model(encoded: str) -> bytes | None:
    png = base64.b64decode(encoded)
    return png if len(png) <= rendering.MAX_MODEL_BYTES else rendering.fit_for_model(png)
