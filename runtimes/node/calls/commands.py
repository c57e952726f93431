"""Calls about commands."""

import base64
import time
import uuid

from runtimes.channel.frames import CHUNK_BYTES
from runtimes.node import command_start
from runtimes.node.calls.dispatch import Context, session_call
from runtimes.node.command import STREAM_LANES, Command
from runtimes.node.session import Session
from runtimes.protocol.wire import Fields, NodeError

STDIN_SECONDS = 10
STALL_CHECK_SECONDS = 0.5


def _command(session: Session, command_id: str) -> Command:
    if command := session.commands.find(uuid.UUID(command_id).hex):
        return command
    raise NodeError("output_dropped", "This command's output is no longer kept.")


@session_call
async def start_command(
    context: Context,
    session: Session,
    *,
    generation: int,
    command: str,
    request: Fields,
    stdin: str | None,
    timeout_seconds: float | None,
    wait_seconds: float,
    preview_bytes: int,
    about: Fields | None = None,
    until_stalled: bool = False,
) -> Fields:
    """Safe to repeat. `stdin` is all of the input, in base64."""
    started, new = await command_start.start(
        session, generation, uuid.UUID(command).hex, request, timeout_seconds
    )
    if new:
        if stdin is not None:
            started.try_write(base64.b64decode(stdin))
            _close_stdin(started)
        await started.started()
        if about is not None:
            _note_process(started, about)
        if started.record.notices:
            # Or the next node would hand them out again.
            async with session.lock:
                await session.update()
    stalled = await _wait(context, session, started, wait_seconds, until_stalled)
    return started.view(preview_bytes) | {"stalled": stalled}


@session_call
async def pending_notices(context: Context, session: Session) -> Fields:
    """Those that no command has been handed yet. They stay pending."""
    return {"notices": session.record.notices}


@session_call
async def keep_running(context: Context, session: Session) -> Fields:
    await session.use()
    return {}


def _note_process(command: Command, about: Fields) -> None:
    pid = (command.opening or {}).get("pid")
    command.record.pid = pid if type(pid) is int and 0 < pid < 2**31 else 0
    if not command.finished:
        command.record.about = about
        command.save()


@session_call
async def list_processes(context: Context, session: Session) -> Fields:
    """The running commands that were started with an `about`."""
    running = session.commands.running.items()
    return {
        name: each.outcome() | {"pid": each.record.pid, "about": each.record.about}
        for name, each in running
        if each.record.about is not None
    }


@session_call
async def tell_command(context: Context, session: Session, *, command: str, message: Fields) -> Fields:
    await session.use()
    _command(session, command).tell(**message)
    return {}


def _is_stalled(session: Session) -> bool:
    """Whether its commands stand still until someone wakes or thaws it."""
    runs = session.awake and session.activity is not None and not session.activity.frozen
    return not runs and not session.lock.locked()


async def _wait(
    context: Context, session: Session, command: Command, seconds: float, until_stalled: bool
) -> bool:
    """Wait for its end. With `until_stalled`, stop early and return True if that cannot come."""
    deadline = time.monotonic() + seconds

    async def wait() -> bool:
        while (left := deadline - time.monotonic()) > 0:
            step = min(left, STALL_CHECK_SECONDS) if until_stalled else left
            if await command.changes.until(lambda: command.finished, step):
                break
            if until_stalled and _is_stalled(session):
                return True
        return False

    return bool(seconds) and not command.finished and await context.while_connected(wait())


def _close_stdin(command: Command) -> None:
    command.end_input()
    command.record.stdin_open = False
    command.save()


@session_call
async def view_commands(
    context: Context,
    session: Session,
    *,
    commands: list[str],
    wait_seconds: float,
    preview_bytes: int,
    until_stalled: bool = False,
) -> Fields:
    """Those that the node does not have are left out."""
    views = {}
    for command_id in commands:
        if command := session.commands.find(uuid.UUID(command_id).hex):
            stalled = await _wait(context, session, command, wait_seconds, until_stalled)
            views[command_id] = command.view(preview_bytes) | {"stalled": stalled}
    return views


@session_call
async def write_stdin(context: Context, session: Session, *, command: str, data: str, close: bool) -> Fields:
    await session.use()
    found = _command(session, command)
    if found.finished:
        raise NodeError("command_finished", "The command has already ended.")
    if not found.record.stdin_open:
        raise NodeError(
            "stdin_closed", 'Its input is closed. Start a command with "stdin": true to keep it open.'
        )
    await found.write(base64.b64decode(data), STDIN_SECONDS)
    if close:
        _close_stdin(found)
    return {}


@session_call
async def cancel_command(context: Context, session: Session, *, command: str) -> Fields:
    await session.use()
    _command(session, command).cancel()
    return {}


@session_call
async def read_output(
    context: Context, session: Session, *, command: str, stream: str, offset: int
) -> Fields:
    """Answers {total}, then sends the bytes that are kept from the offset up to a gap or that total."""
    log = _command(session, command).logs[STREAM_LANES[stream]]
    total = log.total
    if offset > total:
        raise NodeError("offset_dropped", f"The offset is past the {total} bytes written so far.")
    if (kept := log.next_kept(offset)) > offset:
        raise NodeError(
            "offset_dropped", f"The bytes from {offset} were dropped. The next kept offset is {kept}."
        )
    await context.peer.send({"total": total})
    while data := log.read(offset, min(4 * CHUNK_BYTES, total - offset)):
        await context.peer.send(data)
        offset += len(data)
    return {}


@session_call
async def follow_output(
    context: Context, session: Session, *, command: str, offsets: dict[str, int], report_stalls: bool = False
) -> Fields:
    """Answers {}, then sends {stream, offset} before each run of bytes. An offset that jumps is a gap.

    With `report_stalls` it also sends {stalled}, again and again, while the command cannot go on.
    """
    found = _command(session, command)
    logs = {stream: found.logs[lane] for stream, lane in STREAM_LANES.items()}

    def behind() -> list[str]:
        return [stream for stream, log in logs.items() if offsets[stream] < log.total]

    async def follow() -> Fields:
        await context.peer.send({})
        check_seconds = STALL_CHECK_SECONDS if report_stalls else None
        while behind() or not found.finished:
            has_news = await found.changes.until(lambda: behind() or found.finished, check_seconds)
            if not has_news and _is_stalled(session):
                await context.peer.send({"stalled": True})
            for stream in behind():
                offset = logs[stream].next_kept(offsets[stream])
                data = logs[stream].read(offset, CHUNK_BYTES)
                offset = offset if data else logs[stream].total
                offsets[stream] = offset + len(data)
                await context.peer.send({"stream": stream, "offset": offset}, data)
        return found.outcome()

    return await context.while_connected(follow())
