"""Commands as processes, for a caller that knows them by their id inside the sandbox."""

import signal
from dataclasses import dataclass

from runtimes.protocol.commands import (
    Description,
    ListProcesses,
    OutputName,
    ResizeCommand,
    SignalCommand,
    WriteStdin,
)
from runtimes.protocol.messages import Request
from runtimes.protocol.programs import Size
from sessions.core import audit
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, NotFound, Unavailable
from sessions.lifecycle import operations
from sessions.models import Command, Session
from sessions.nodes.node import node_of
from sessions.stored import fetching
from sessions.work import command_requests, commands, terminals


@dataclass(frozen=True)
class Process:
    command: Command
    pid: int
    about: Description
    # How much of stdout and of stderr it has written.
    offsets: dict[OutputName, int]


def running(session: Session) -> list[Process]:
    """Those started with an `about`. It wakes nothing."""
    found, processes = fetching.read(session, lambda client: client.call(ListProcesses(session.id))), []
    for command in session.commands.filter(pk__in=found).order_by("created_at"):
        view = found[command.id]
        offsets: dict[OutputName, int] = {
            "stdout": view.outcome.stdout_bytes,
            "stderr": view.outcome.stderr_bytes,
        }
        processes.append(Process(command, view.pid, view.about, offsets))
    return processes


def find(session: Session, *, pid: int | None, tag: str | None) -> Process:
    for process in running(session):
        if process.pid == pid or (tag and process.about.tag == tag):
            return process
    raise NotFound(
        "not_found", f"No process with the {f'tag {tag[:100]!r}' if tag else f'pid {pid}'} is running."
    )


def _call(
    command: Command, request: Request[None], actor: Actor, queue_seconds: float = operations.WAIT_SECONDS
) -> None:
    session = command.session
    operations.while_awake(
        session, lambda: node_of(session).call(request), actor=actor, queue_seconds=queue_seconds
    )


def send_input(process: Process, data: bytes, *, actor: Actor, close: bool = False) -> None:
    command, step = process.command, command_requests.MAX_STDIN_BYTES // 4
    for start in range(0, len(data) or 1, step):
        piece, is_last = data[start : start + step], start + step >= len(data)
        _call(command, WriteStdin(command.session_id, command.id, piece, close and is_last), actor)


def send_signal(process: Process, number: int, *, actor: Actor) -> None:
    """To its process group. In a queued session, a kill takes effect when the session next runs."""
    command, kills = process.command, number == signal.SIGKILL
    audit.record("command_signalled", command.session, actor=actor, command=str(command.id), signal=number)
    request = SignalCommand(command.session_id, command.id, number)
    try:
        _call(command, request, actor, 0 if kills else operations.WAIT_SECONDS)
    except Unavailable as refusal:
        if not (kills and refusal.code == "session_queued"):
            raise
        commands.cancel_command(command, actor=actor, wait_seconds=0)


def resize(process: Process, cols: int, rows: int, *, actor: Actor) -> None:
    terminals.check_size(cols, rows)
    if not process.about.pty:
        raise Conflict("no_pty", "The process was not started on a PTY.")
    command = process.command
    _call(command, ResizeCommand(command.session_id, command.id, Size(cols, rows)), actor)
