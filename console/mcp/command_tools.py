"""The tools for commands and terminals."""

import time
from typing import Annotated, Any

from mcp.server.mcpserver import Context
from pydantic import Field

from console.mcp.code_tools import execution_outcome
from console.mcp.results import Content, result, with_notices
from console.mcp.server import Seconds, SessionId, as_caller, identify, in_session, server
from sessions.core import access, slots
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.models import Command, Session, Terminal
from sessions.work import commands, executions, terminals


def outcome(view: commands.View) -> str:
    command = view.command
    summary = (
        f"Exit code {command.exit_code}." if command.exit_code is not None else f"State: {command.state}."
    )
    if command.state in Command.UNFINISHED:
        summary += f" Call wait_for_command with the id {command.id}."
    if command.reason:
        summary += f" Reason: {command.reason}."
    return with_notices(
        summary,
        command.notices,
        stdout=view.stdout,
        stderr=view.stderr,
        refused_hosts=" ".join(command.denied_hosts),
    )


@server.tool(structured_output=False)
async def run(
    context: Context,
    session: SessionId,
    command: Annotated[str, Field(description="Run by bash with empty stdin. Start servers with &.")],
    shell: Annotated[
        str | None, Field(description="Commands with the same name here share their directory and variables.")
    ] = None,
    timeout_seconds: Annotated[float | None, Field(description="Kill the command after this long.")] = None,
    wait_seconds: Seconds = 45,
) -> str:
    """Run a shell command and return its exit code and output. It keeps running if the wait ends first."""
    params: dict[str, Any] = {
        "shell": shell,
        "timeout_seconds": timeout_seconds,
        "wait_seconds": wait_seconds,
        "waiter": identify(context),
    }
    return await in_session(
        context,
        session,
        lambda found, actor: outcome(commands.run_command(found, actor=actor, command=command, **params)),
    )


@server.tool(structured_output=False)
async def wait_for_command(
    context: Context,
    session: SessionId,
    command_id: str,
    cancel: Annotated[bool, Field(description="Kill a command and its children, or interrupt code.")] = False,
    wait_seconds: Seconds = 45,
) -> list[Content]:
    """Wait for a command or code that was still running, or cancel it, and return all its output so far."""

    def work(actor: Actor) -> list[Content]:
        command, waiter = access.command_for(actor, session, command_id, need=Can.CONTROL), identify(context)
        if cancel:
            view = commands.cancel_command(command, actor=actor, wait_seconds=wait_seconds)
        else:
            view = commands.wait_for_command(command, waiter=waiter, wait_seconds=wait_seconds)
        return execution_outcome(executions.view_execution(command)) if command.kernel else [outcome(view)]

    return await as_caller(context, work, session)


@server.tool(structured_output=False)
async def terminal(
    context: Context,
    session: SessionId,
    keys: Annotated[
        str, Field(description="Typed as they are: \\r is Enter, \\u0003 Ctrl-C and \\u001b Escape.")
    ] = "",
    terminal_id: Annotated[
        str | None, Field(description="Leave it out to open a new terminal, with a shell.")
    ] = None,
    wait_for: Annotated[
        str | None, Field(description="Text to wait for. By default, waits until the screen stops changing.")
    ] = None,
    wait_seconds: Seconds = 10,
) -> str:
    """Type into a terminal and return its screen. Use it for interactive programs, and run for the rest."""

    def work(found: Session, actor: Actor) -> str:
        if terminal_id:
            opened = access.terminal_for(actor, session, terminal_id, need=Can.CONTROL)
        else:
            opened = terminals.open_terminal(found, actor=actor, cols=120, rows=40)
        if keys:
            terminals.type_text(opened, keys, actor=actor)
        screen = _wait_for_screen(opened, wait_for, wait_seconds)
        return result(
            f"Terminal {opened.id} is {terminals.refresh_terminals(found, [opened])[0].state}.", screen=screen
        )

    return await in_session(context, session, work)


def _wait_for_screen(opened: Terminal, wanted: str | None, seconds: float) -> str:
    deadline, before = time.monotonic() + seconds, None
    while True:
        screen = "\n".join(terminals.read_screen(opened).lines).rstrip()
        is_ready = wanted in screen if wanted else screen and screen == before
        if is_ready or time.monotonic() >= deadline or slots.client_gone():
            return screen
        before = screen
        slots.pause(0.1 if wanted else 0.5)
