"""Calls about commands."""

import time
from uuid import UUID

from runtimes.channel.flow import ERRORS, OUTPUT
from runtimes.channel.frames import CHUNK_BYTES
from runtimes.node import command_start
from runtimes.node.calls.dispatch import Context, handles_in_session
from runtimes.node.commands import Command
from runtimes.node.results import RECORDS
from runtimes.node.session import Session
from runtimes.protocol.commands import (
    CancelCommand,
    Chunk,
    CommandView,
    FollowOutput,
    ListProcesses,
    OutputName,
    ProcessView,
    ReadOutput,
    ResizeCommand,
    SignalCommand,
    Stalled,
    StartCommand,
    ViewCommands,
    WriteStdin,
)
from runtimes.protocol.errors import NodeError
from runtimes.protocol.events import CommandOutcome

STDIN_SECONDS = 10
STALL_CHECK_SECONDS = 0.5
LANES: dict[OutputName, int] = {"stdout": OUTPUT, "stderr": ERRORS, "records": RECORDS}


def command_in(session: Session, key: UUID) -> Command:
    if command := session.commands.find(key.hex):
        return command
    raise NodeError("output_dropped", "This command's output is no longer kept.")


@handles_in_session(StartCommand)
async def start_command(context: Context, session: Session, request: StartCommand) -> CommandView:
    command, new = await command_start.start(session, request)
    if new:
        if request.stdin is not None:
            command.try_write(request.stdin)
            command.close_stdin()
        await command.started()
        if request.about:
            command.describe(request.about)
        if command.record.notices:
            # Or the next node would hand them out again.
            async with session.lock:
                await session.update()
    return await _view(context, session, command, request)


@handles_in_session(ViewCommands)
async def view_commands(context: Context, session: Session, request: ViewCommands) -> dict[UUID, CommandView]:
    return {
        key: await _view(context, session, command, request)
        for key in request.commands
        if (command := session.commands.find(key.hex))
    }


def _is_stalled(session: Session) -> bool:
    """Whether its commands stand still until someone wakes or thaws it."""
    runs = session.awake and session.activity is not None and not session.activity.frozen
    return not runs and not session.lock.locked()


def _is_over(command: Command) -> bool:
    return command.finished or command.abandoned


async def _view(
    context: Context, session: Session, command: Command, request: StartCommand | ViewCommands
) -> CommandView:
    """Wait for its end first. With `until_stalled`, stop early if that cannot come."""
    deadline = time.monotonic() + request.wait_seconds

    async def stalls() -> bool:
        while (left := deadline - time.monotonic()) > 0:
            step = min(left, STALL_CHECK_SECONDS) if request.until_stalled else left
            if await command.changes.until(lambda: _is_over(command), step):
                break
            if request.until_stalled and _is_stalled(session):
                return True
        return False

    stalled = bool(request.wait_seconds) and not command.finished and await context.while_connected(stalls())
    stdout, stderr = (command.logs[lane].head_and_tail(request.preview_bytes) for lane in (OUTPUT, ERRORS))
    return CommandView(command.outcome(), command.record.pid, stdout, stderr, stalled)


@handles_in_session(ListProcesses)
async def list_processes(
    context: Context, session: Session, request: ListProcesses
) -> dict[UUID, ProcessView]:
    return {
        UUID(name): ProcessView(command.outcome(), command.record.pid, command.record.about)
        for name, command in session.commands.running.items()
        if command.record.about
    }


@handles_in_session(WriteStdin)
async def write_stdin(context: Context, session: Session, request: WriteStdin) -> None:
    await session.use()
    command = command_in(session, request.command)
    if command.finished:
        raise NodeError("command_finished", "The command has already ended.")
    if not command.record.stdin_open:
        raise NodeError(
            "stdin_closed", 'Its input is closed. Start a command with "stdin": true to keep it open.'
        )
    await command.write(request.data, STDIN_SECONDS)
    if request.close:
        command.close_stdin()


@handles_in_session(CancelCommand)
async def cancel_command(context: Context, session: Session, request: CancelCommand) -> CommandOutcome:
    try:
        await session.use()
    except NodeError as error:
        if error.code != "not_running":
            raise
    command = command_in(session, request.command)
    command.cancel(parked=session.activity is not None and session.activity.parked)
    return command.outcome()


@handles_in_session(SignalCommand)
async def signal_command(context: Context, session: Session, request: SignalCommand) -> None:
    await session.use()
    command_in(session, request.command).send_message(signal=request.signal)


@handles_in_session(ResizeCommand)
async def resize_command(context: Context, session: Session, request: ResizeCommand) -> None:
    await session.use()
    command_in(session, request.command).send_message(cols=request.size.cols, rows=request.size.rows)


@handles_in_session(ReadOutput)
async def read_output(context: Context, session: Session, request: ReadOutput) -> None:
    log, offset = command_in(session, request.command).logs[LANES[request.stream]], request.offset
    total = log.total
    if offset > total:
        raise NodeError("offset_dropped", f"The offset is past the {total} bytes written so far.")
    if (kept := log.next_kept(offset)) > offset:
        raise NodeError(
            "offset_dropped", f"The bytes from {offset} were dropped. The next kept offset is {kept}."
        )
    peer = await context.accept(request, total)
    while data := log.read(offset, min(4 * CHUNK_BYTES, total - offset)):
        await peer.send(data)
        offset += len(data)


@handles_in_session(FollowOutput)
async def follow_output(context: Context, session: Session, request: FollowOutput) -> CommandOutcome:
    command, offsets = command_in(session, request.command), request.offsets
    logs = {stream: command.logs[LANES[stream]] for stream in offsets}
    peer = await context.accept(request, None)

    def behind() -> list[OutputName]:
        return [stream for stream, log in logs.items() if offsets[stream] < log.total]

    async def follow() -> CommandOutcome:
        check_seconds = STALL_CHECK_SECONDS if request.report_stalls else None
        while behind() or not command.finished:
            has_updates = await command.changes.until(lambda: behind() or _is_over(command), check_seconds)
            if command.abandoned:
                raise NodeError("interrupted", "The session has left this node. Connect again.")
            if not has_updates and _is_stalled(session):
                await peer.send(Stalled())
            for stream in behind():
                offset = logs[stream].next_kept(offsets[stream])
                data = logs[stream].read(offset, CHUNK_BYTES)
                offset = offset if data else logs[stream].total
                offsets[stream] = offset + len(data)
                await peer.send(Chunk(stream, offset, data))
        return command.outcome()

    return await context.while_connected(follow())
