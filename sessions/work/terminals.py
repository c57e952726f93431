"""Opening, driving and reading terminals."""

from contextlib import suppress

from django.db import transaction
from django.utils import timezone

from runtimes.protocol.client import Call, Download
from runtimes.protocol.events import TerminalOutcome
from runtimes.protocol.programs import TerminalProgram
from runtimes.protocol.terminals import (
    CloseTerminal,
    FromViewer,
    ListTerminals,
    OpenTerminal,
    ReadRecording,
    ReadScreen,
    Screen,
    ToViewer,
    TypeText,
    ViewTerminal,
)
from runtimes.terminal.terminal import MAX_COLS, MAX_ROWS, MIN_COLS, MIN_ROWS
from sessions.core import audit, validation
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Invalid, Unavailable
from sessions.core.idempotency import Once, without_key
from sessions.lifecycle import operations
from sessions.models import Session, Terminal
from sessions.nodes import node
from sessions.nodes.node import node_of
from sessions.stored import fetching
from sessions.work import programs
from sessions.work.commands import DELIVERY_TIME

MAX_INPUT_BYTES = 256 * 1024


def check_size(cols: object, rows: object) -> None:
    for name, value, least, most in (("cols", cols, MIN_COLS, MAX_COLS), ("rows", rows, MIN_ROWS, MAX_ROWS)):
        if type(value) is not int or not least <= value <= most:
            raise Invalid(name, f"It must be a whole number from {least} to {most}.")


def open_terminal(
    session: Session,
    *,
    actor: Actor,
    once: Once | None = None,
    cols: int = 80,
    rows: int = 24,
    command: str | None = None,
    cwd: str | None = None,
    env: dict[str, str] | None = None,
    user: str = "user",
) -> Terminal:
    """Start a login shell, or a command, on a new PTY."""
    check_size(cols, rows)
    argv = ["/bin/bash", "-c", validation.argument("command", command)] if command else ["/bin/bash", "-l"]
    program = TerminalProgram(user=user, cwd=cwd, env=env or {}, argv=argv, cols=cols, rows=rows)
    programs.check_context(user=user, cwd=cwd, env=program.env)
    programs.require_allowed_user(session, user)
    once = once or without_key(actor)

    def create() -> Terminal:
        operations.require_not_ended(session)
        summary = programs.summary_of(command or "")
        made = session.terminals.create(generation=session.generation, summary=summary, user=user)
        audit.record("terminal_opened", session, actor=actor, terminal=str(made.id), text=summary, user=user)
        return made

    terminal, _ = once.make(Terminal, create)
    terminal.session = session

    def ask_node() -> None:
        node_of(session).call(OpenTerminal(session.id, session.generation, terminal.id, program))

    if terminal.state == Terminal.State.RUNNING:
        programs.start(terminal, ask_node, actor=actor, once=once)
    return terminal


def refresh_terminals(session: Session, terminals: list[Terminal]) -> list[Terminal]:
    """Bring them up to date with the node, if it is there. It wakes nothing."""
    running = [terminal for terminal in terminals if terminal.state == Terminal.State.RUNNING]
    with suppress(Unavailable, node.NotRunning):
        found = node_of(session).call(ListTerminals(session.id)) if running and session.on_node else {}
        for terminal in running:
            if terminal.id in found:
                record_outcome(terminal, found[terminal.id])
            elif timezone.now() - terminal.created_at > DELIVERY_TIME and fetching.is_known_to_node(session):
                record_outcome(terminal, TerminalOutcome(terminal.id, "lost"))
    return terminals


def record_outcome(terminal: Terminal, outcome: TerminalOutcome) -> None:
    changes = {"state": outcome.state, "exit_code": outcome.exit_code, "reason": outcome.reason}
    if outcome.state == Terminal.State.RUNNING:
        return
    with transaction.atomic():
        if Terminal.objects.filter(pk=terminal.pk, state=Terminal.State.RUNNING).update(**changes):
            audit.record(
                "terminal_finished", terminal.session, actor=SYSTEM, terminal=str(terminal.id), **changes
            )
    terminal.refresh_from_db(fields=list(changes))


def close_terminal(terminal: Terminal, *, actor: Actor) -> Terminal:
    """Hang up on its programs. Its last screen and its recording stay."""
    if terminal.state == Terminal.State.RUNNING:
        audit.record("terminal_closing", terminal.session, actor=actor, terminal=str(terminal.id))
        request = CloseTerminal(terminal.session_id, terminal.id)
        with suppress(node.NotRunning):
            fetching.change(terminal.session, lambda client: client.call(request))
    return refresh_terminals(terminal.session, [terminal])[0]


def type_text(terminal: Terminal, text: str, *, actor: Actor) -> None:
    session = terminal.session
    if len(text.encode()) > MAX_INPUT_BYTES:
        raise Invalid("text", f"Send at most {MAX_INPUT_BYTES} bytes at a time.")
    if terminal.state != Terminal.State.RUNNING:
        raise Conflict("terminal_finished", f"The terminal is {terminal.state}. Open a new one.")
    operations.while_awake(
        session, lambda: node_of(session).call(TypeText(session.id, terminal.id, text)), actor=actor
    )


def read_screen(terminal: Terminal) -> Screen:
    """It wakes nothing."""
    operations.require_not_ended(terminal.session)
    request = ReadScreen(terminal.session_id, terminal.id)
    return fetching.read(terminal.session, lambda client: client.call(request))


def read_recording(terminal: Terminal) -> Download:
    operations.require_not_ended(terminal.session)
    request = ReadRecording(terminal.session_id, terminal.id)
    return fetching.read(terminal.session, lambda client: client.open(request))[1]


def watch_terminal(terminal: Terminal, *, actor: Actor) -> Call[FromViewer, ToViewer]:
    """Join as a viewer. It wakes nothing."""
    operations.require_not_ended(terminal.session)
    request = ViewTerminal(terminal.session_id, terminal.id)
    call = fetching.read(terminal.session, lambda client: client.open(request))[1]
    audit.record("terminal_viewed", terminal.session, actor=actor, terminal=str(terminal.id))
    operations.expect_wake(terminal.session, actor=actor)
    return call
