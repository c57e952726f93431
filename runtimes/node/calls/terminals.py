"""Calls about terminals."""

from uuid import UUID

from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.session import Session
from runtimes.node.viewers import Viewer
from runtimes.protocol.errors import NodeError
from runtimes.protocol.events import TerminalOutcome
from runtimes.protocol.terminals import (
    CloseTerminal,
    Cursor,
    ListTerminals,
    OpenTerminal,
    ReadRecording,
    ReadScreen,
    Screen,
    TypeText,
    ViewTerminal,
)
from runtimes.terminal import recording

TYPING_SECONDS = 10


@handles_in_session(OpenTerminal)
async def open_terminal(context: Context, session: Session, request: OpenTerminal) -> None:
    link = await session.use(request.generation)
    if request.terminal.hex not in session.terminals.all:
        request.program.env = session.environment(request.program.env)
        await session.terminals.open(link, request.terminal.hex, request.program).started()


@handles_in_session(ListTerminals)
async def list_terminals(
    context: Context, session: Session, request: ListTerminals
) -> dict[UUID, TerminalOutcome]:
    return {UUID(name): terminal.outcome() for name, terminal in session.terminals.all.items()}


@handles_in_session(CloseTerminal)
async def close_terminal(context: Context, session: Session, request: CloseTerminal) -> None:
    if terminal := session.terminals.all.get(request.terminal.hex):
        session.touch()
        terminal.finish("closed")


@handles_in_session(TypeText)
async def type_text(context: Context, session: Session, request: TypeText) -> None:
    await session.use()
    terminal = session.terminals.get(request.terminal.hex)
    if not terminal.running:
        raise NodeError("terminal_finished", f"The terminal is {terminal.record.state}. Open a new one.")
    session.touch("terminal")
    await terminal.write(request.text.encode(), TYPING_SECONDS)


@handles_in_session(ReadScreen)
async def read_screen(context: Context, session: Session, request: ReadScreen) -> Screen:
    screen = session.terminals.get(request.terminal.hex).screen
    text = await screen.text()
    return Screen(text.lines, Cursor(text.row, text.col), screen.cols, screen.rows)


@handles_in_session(ReadRecording)
async def read_recording(context: Context, session: Session, request: ReadRecording) -> None:
    folder = session.terminals.get(request.terminal.hex).folder
    peer = await context.accept(request, None)
    for chunk in recording.read_recording(folder):
        await peer.send(chunk)


@handles_in_session(ViewTerminal)
async def view_terminal(context: Context, session: Session, request: ViewTerminal) -> None:
    terminal = session.terminals.get(request.terminal.hex)
    await Viewer(session, terminal, await context.accept(request, None)).serve()
