"""Commands as processes, for a caller that knows them by their id inside the sandbox."""

import base64
from dataclasses import dataclass

from runtimes.protocol.wire import Fields
from sessions.core import audit
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, NotFound
from sessions.lifecycle import operations
from sessions.models import Command, Session
from sessions.nodes import node
from sessions.work import commands, terminals


@dataclass(frozen=True)
class Process:
    command: Command
    pid: int
    about: Fields
    # How much of stdout and of stderr it has written.
    offsets: dict[str, int]


def running(session: Session) -> list[Process]:
    """Those started with an `about`. It wakes nothing."""
    found, processes = node.ask("list_processes", session), []
    for command in session.commands.filter(pk__in=found).order_by("created_at"):
        told = found[command.id.hex]
        offsets = {stream: told[f"{stream}_bytes"] for stream in ("stdout", "stderr")}
        processes.append(Process(command, told["pid"], told["about"], offsets))
    return processes


def find(session: Session, *, pid: int | None, tag: str | None) -> Process:
    for process in running(session):
        if process.pid == pid or (tag and process.about.get("tag") == tag):
            return process
    raise NotFound(
        "not_found", f"No process with the {f'tag {tag[:100]!r}' if tag else f'pid {pid}'} is running."
    )


def _ask(name: str, process: Process, actor: Actor, **arguments: object) -> None:
    session, key = process.command.session, process.command.id.hex
    operations.while_awake(session, lambda: node.ask(name, session, command=key, **arguments), actor=actor)  # type: ignore[arg-type]


def send_input(process: Process, data: bytes, *, actor: Actor, close: bool = False) -> None:
    step = commands.MAX_STDIN_BYTES // 4
    for start in range(0, len(data) or 1, step):
        piece = base64.b64encode(data[start : start + step]).decode()
        _ask("write_stdin", process, actor, data=piece, close=close and start + step >= len(data))


def send_signal(process: Process, number: int, *, actor: Actor) -> None:
    """To its process group."""
    command = process.command
    audit.record("command_signalled", command.session, actor=actor, command=str(command.id), signal=number)
    _ask("tell_command", process, actor, message={"signal": number})


def resize(process: Process, cols: int, rows: int, *, actor: Actor) -> None:
    terminals.check_size(cols, rows)
    if not process.about.get("pty"):
        raise Conflict("no_pty", "The process was not started on a PTY.")
    _ask("tell_command", process, actor, message={"cols": cols, "rows": rows})
