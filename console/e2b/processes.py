"""Commands and PTYs."""

import base64
import signal
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import to_builtins
from pydantic import ConfigDict

from console.api.command_output import Following
from console.common import threads
from console.e2b.callers import DEFAULT_CWD, Caller, SandboxGone
from console.e2b.connect import Json, Messages
from console.e2b.schemas import Schema
from runtimes.protocol import programs
from runtimes.protocol.commands import Description, ProcessConfig
from runtimes.protocol.events import CommandOutcome
from runtimes.terminal.filter import Filter
from runtimes.terminal.safe_text import SafeText
from sessions.core import validation
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Invalid, Unavailable
from sessions.lifecycle import lifetimes
from sessions.models import Tenant
from sessions.work import commands, processes, terminals

KEEPALIVE: Json = {"event": {"keepalive": {}}}


class Config(Schema):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class Size(Schema):
    cols: int = 80
    rows: int = 24


class Pty(Schema):
    size: Size = Size()


class Start(Schema):
    process: Config
    pty: Pty | None = None
    tag: str | None = None
    stdin: bool = True


class Selector(Schema):
    pid: int | None = None
    tag: str | None = None


class ProcessRequest(Schema):
    process: Selector


class Bytes(Schema):
    model_config = ConfigDict(val_json_bytes="base64")

    stdin: bytes = b""
    pty: bytes = b""


class Input(ProcessRequest):
    input: Bytes


class Signal(ProcessRequest):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


class Update(ProcessRequest):
    pty: Pty


class InputChunk(Schema):
    input: Bytes


class StreamInput(Schema):
    start: ProcessRequest | None = None
    data: InputChunk | None = None


def _find(caller: Caller, chosen: ProcessRequest) -> processes.Process:
    return processes.find(caller.session(), pid=chosen.process.pid, tag=chosen.process.tag)


def start(caller: Caller, body: Start) -> Messages:
    session, config = caller.session(), body.process
    size = programs.Size(body.pty.size.cols, body.pty.size.rows) if body.pty else None
    if size:
        terminals.check_size(size.cols, size.rows)
    # The node keeps this for listings, which must stay small however long the scripts are.
    listed_args = [argument[: validation.MAX_ARGUMENT_BYTES] for argument in config.args]
    about = Description(
        ProcessConfig(config.cmd, listed_args, config.envs, config.cwd), body.tag and body.tag[:256], size
    )
    lifetimes.wake(session, actor=caller.actor)
    view = commands.run_command(
        session,
        actor=caller.actor,
        wait_seconds=0,
        argv=[config.cmd, *config.args],
        env=config.envs,
        cwd=caller.path(config.cwd or session.env.get(DEFAULT_CWD, "~")),
        user=caller.user,
        stdin=body.stdin,
        pty=size,
        about=about,
    )
    return _follow(caller, processes.Process(view.command, view.pid, about, {"stdout": 0, "stderr": 0}))


def connect(caller: Caller, body: ProcessRequest) -> Messages:
    process = _find(caller, body)
    lifetimes.wake(caller.session(), actor=caller.actor)
    return _follow(caller, process)


def _data(name: str, data: bytes) -> Json:
    return {"event": {"data": {name: base64.b64encode(data).decode()}}}


def _as_text() -> Callable[[bytes], bytes]:
    text = SafeText()
    return lambda data: (text.feed(data) if data else text.finish()).encode()


def _output_filters(process: processes.Process, raw: bool) -> dict[str, Callable[[bytes], bytes]]:
    """What each stream's bytes go through. Each is given b"" at the end."""
    if size := process.about.pty:
        screen = Filter(size.cols, size.rows)
        return {"stdout": lambda data: screen.feed(data).output}
    return {stream: bytes if raw else _as_text() for stream in process.offsets}


async def _follow(caller: Caller, process: processes.Process) -> Messages:
    raw, offsets = caller.lifetime.session.tenant.exports == Tenant.Exports.OPEN, dict(process.offsets)
    filters, check = _output_filters(process, raw), caller.still_allowed(raw=raw)
    names = {"stdout": "pty" if process.about.pty else "stdout", "stderr": "stderr"}

    def waiter() -> Actor:
        # It raises once the sandbox is paused: a pause, unlike a suspension, lasts until it is lifted.
        check()
        return caller.actor

    yield {"event": {"start": {"pid": process.pid}}}
    call = await threads.in_own_thread(
        lambda: commands.follow_output(process.command, offsets, report_stalls=True)
    )
    if call is None:
        raise SandboxGone("The sandbox was killed or reached its end of life.")
    async with Following(process.command, call, offsets, check, waiter) as output:
        while not isinstance(message := await output.receive(), CommandOutcome):
            stream, data = message.stream, message.data
            if gap := message.offset - offsets[stream]:
                yield _data(
                    "stderr", f"\n[{gap} bytes of {stream} were not read in time, and are lost]\n".encode()
                )
            offsets[stream] = message.offset + len(data)
            if data and stream in filters and (passed := filters[stream](data)):
                yield _data(names[stream], passed)
    for name, output_filter in filters.items():
        if rest := output_filter(b""):
            yield _data(names[name], rest)
    if message.state == "lost":
        await threads.in_thread(check)
        raise Unavailable("lost", f"The process was lost with the sandbox's memory ({message.reason}).")
    yield {"event": {"end": _end_event(message)}}


def _end_event(outcome: CommandOutcome) -> Json:
    code = outcome.exit_code
    if code is None or outcome.reason:
        status = {137: "signal: killed", 143: "signal: terminated"}.get(code or 0)
        if status or code is None:
            status = status or outcome.state
            return {"exitCode": -1, "exited": False, "status": status, "error": status}
    status = f"exit status {code}"
    return {"exitCode": code, "exited": True, "status": status} | ({"error": status} if code else {})


def list_all(caller: Caller, body: Schema) -> Json:
    found = processes.running(caller.session())
    return {
        "processes": [
            {"pid": each.pid, "config": to_builtins(each.about.config), "tag": each.about.tag}
            for each in found
        ]
    }


def send_input(caller: Caller, body: Input) -> None:
    processes.send_input(_find(caller, body), body.input.stdin + body.input.pty, actor=caller.actor)


def stream_input(caller: Caller, messages: Iterator[StreamInput]) -> None:
    process = None
    for message in messages:
        if message.start:
            process = _find(caller, message.start)
        elif message.data:
            if process is None:
                raise Invalid("start", "It must come first.")
            processes.send_input(
                process, message.data.input.stdin + message.data.input.pty, actor=caller.actor
            )


def close_stdin(caller: Caller, body: ProcessRequest) -> None:
    process = _find(caller, body)
    if process.about.pty:
        raise Conflict("no_pty", "A PTY's input cannot be closed. Send Ctrl-D.")
    processes.send_input(process, b"", actor=caller.actor, close=True)


def send_signal(caller: Caller, body: Signal) -> None:
    number = signal.Signals[body.signal.removeprefix("SIGNAL_")]
    processes.send_signal(_find(caller, body), int(number), actor=caller.actor)


def update(caller: Caller, body: Update) -> None:
    processes.resize(_find(caller, body), body.pty.size.cols, body.pty.size.rows, actor=caller.actor)
