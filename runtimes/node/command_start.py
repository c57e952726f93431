"""Starting a command: what must reach the agent before it, and the notices that it is handed."""

import json
from contextlib import AsyncExitStack
from functools import partial
from importlib import resources

from msgspec import to_builtins

from runtimes.channel.flow import WINDOW_BYTES
from runtimes.channel.frames import MAX_PAYLOAD_BYTES, ProtocolError, pack
from runtimes.drivers.link import Link
from runtimes.drivers.streams import GuestMessage, Stream, checked, interrupted
from runtimes.images.agents import PYTHON_ARGV
from runtimes.node.commands import Command
from runtimes.node.session import Session
from runtimes.protocol.commands import StartCommand
from runtimes.protocol.errors import NodeError
from runtimes.protocol.kernels import Cell
from runtimes.protocol.programs import Argv
from runtimes.protocol.records import Notice

# One argument of a Linux program may have 128 KiB.
MAX_INLINE_SCRIPT_BYTES = 120 * 1024
# Leaves room for the command's name.
MAX_INLINE_REQUEST_BYTES = MAX_PAYLOAD_BYTES - 1024
_TOO_OLD = (
    f"This session woke with an earlier agent, which takes a command of {MAX_INLINE_SCRIPT_BYTES} bytes. "
    "Send the content as a file, or restart the session by suspending it with memory: false."
)
_KERNEL_CLIENT, _KERNEL_SERVER = (
    resources.files("runtimes.kernels").joinpath(name).read_text() for name in ("client.py", "server.py")
)


async def start(session: Session, request: StartCommand) -> tuple[Command, bool]:
    """Return the command, and whether this call started it."""
    generation, command_id = request.generation, request.command.hex
    link, commands = await session.use(generation), session.commands
    program, kernel = request.program, ""
    if isinstance(program, Cell):
        kernel, program = program.kernel, _client_for(session, program)
    message = to_builtins(program) | {"env": session.environment(program.env)}
    is_long, needs_probe = _is_long(message), commands.shells.needs_probe(message)
    async with AsyncExitStack() as stack:
        if is_long or needs_probe:
            await stack.enter_async_context(commands.preparing)
        if repeated := commands.find(command_id):
            return repeated, False
        try:
            if needs_probe:
                await commands.shells.probe(await session.use(generation), message)
                link = await session.use(generation)
            if is_long:
                link, script = await session.use(generation), Stream()
                stack.callback(script.release)
                message = await _send_script(session, link, script, message)
        except NodeError as error:
            if error.code != "interrupted":
                raise
            # Nothing has run, so the caller can wake the session and ask again.
            raise NodeError("not_running", "The session is not running.") from None
        take_notices = partial(_take_notices, session, message.get("shell"))
        return commands.start(link, command_id, message, request.timeout_seconds, take_notices, kernel), True


def _client_for(session: Session, cell: Cell) -> Argv:
    records = (command.record for command in session.commands.running.values())
    earlier = [record.pid for record in records if record.kernel == cell.kernel and record.pid]
    argv = [*PYTHON_ARGV, "-c", _KERNEL_CLIENT, cell.kernel, json.dumps(earlier), _KERNEL_SERVER]
    return Argv(argv=argv, cwd=cell.cwd, env=cell.env, stdin=True)


def _take_notices(session: Session, shell: str | None, opening: GuestMessage) -> list[Notice]:
    notices, session.record.notices = session.record.notices, []
    return notices + (session.commands.shells.notices_for(shell, opening) if shell else [])


def _script_of(message: GuestMessage) -> str:
    index = message.get("script_index")
    return str(message.get("script", "") if index is None else message["argv"][index])


def _is_long(message: GuestMessage) -> bool:
    size = len(_script_of(message).encode())
    return size > MAX_INLINE_SCRIPT_BYTES or (size > 0 and len(pack(message)) > MAX_INLINE_REQUEST_BYTES)


async def _send_script(session: Session, link: Link, stream: Stream, message: GuestMessage) -> GuestMessage:
    """Return the request that runs it. The agent keeps the script for as long as the stream is open."""
    script, step = _script_of(message).encode(), WINDOW_BYTES // 4
    link.open(stream, {"type": "script", "user": message["user"]})
    try:
        for offset in range(0, len(script), step):
            session.touch()
            await stream.write(script[offset : offset + step])
        stream.end_input()
        await stream.started()
        if not stream.attached:
            raise interrupted()
        if stream.opening is None:
            raise NodeError("too_many_commands", "The sandbox has no room for another long command just now.")
        stored = {"script_id": checked(stream.opening, "script_id", int)}
    except ProtocolError as error:
        raise NodeError("guest_error", f"The sandbox's agent sent {error}.") from None
    except NodeError as error:
        raise (NodeError(error.code, _TOO_OLD) if error.code == "agent_too_old" else error) from None
    if (index := message.get("script_index")) is None:
        return message | stored | {"script": ""}
    return message | stored | {"argv": [*message["argv"][:index], "", *message["argv"][index + 1 :]]}
