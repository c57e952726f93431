"""Calls about terminals. Only opening one and typing need the sandbox."""

import uuid

from runtimes.node.calls.dispatch import Context, session_call
from runtimes.node.session import Session
from runtimes.node.viewers import Viewer
from runtimes.protocol.wire import Fields, NodeError
from runtimes.terminal import recording

TYPING_SECONDS = 10


@session_call
async def open_terminal(
    context: Context, session: Session, *, generation: int, terminal: str, request: Fields
) -> Fields:
    """Safe to repeat."""
    link, terminal_id = await session.use(generation), uuid.UUID(terminal).hex
    if terminal_id not in session.terminals.all:
        request["env"] = session.environment(request["env"])
        await session.terminals.open(link, terminal_id, request).started()
    return {}


@session_call
async def view_terminals(context: Context, session: Session) -> Fields:
    return {
        name: {"state": terminal.record["state"], "exit_code": terminal.record["exit_code"]}
        for name, terminal in session.terminals.all.items()
    }


@session_call
async def close_terminal(context: Context, session: Session, *, terminal: str) -> Fields:
    """A suspended session hangs up on the program when it next wakes."""
    if found := session.terminals.all.get(terminal):
        session.touch()
        found.finish("closed")
    return {}


@session_call
async def type_text(context: Context, session: Session, *, terminal: str, text: str) -> Fields:
    await session.use()
    found = session.terminals.get(terminal)
    if not found.running:
        raise NodeError("terminal_finished", f"The terminal is {found.record['state']}. Open a new one.")
    session.touch("terminal")
    await found.write(text.encode(), TYPING_SECONDS)
    return {}


@session_call
async def read_screen(context: Context, session: Session, *, terminal: str) -> Fields:
    screen = session.terminals.get(terminal).screen
    text = await screen.text()
    cursor = {"row": text.row, "col": text.col}
    return {"lines": text.lines, "cursor": cursor, "cols": screen.cols, "rows": screen.rows}


@session_call
async def read_recording(context: Context, session: Session, *, terminal: str) -> Fields:
    folder = session.terminals.get(terminal).folder
    await context.peer.send({})
    for chunk in recording.read_recording(folder):
        await context.peer.send(chunk)
    return {}


@session_call
async def view_terminal(context: Context, session: Session, *, terminal: str) -> Fields:
    found = session.terminals.get(terminal)
    await context.peer.send({})
    await Viewer(session, found, context.peer).serve()
    return {}
