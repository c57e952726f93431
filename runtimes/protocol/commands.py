"""Calls about commands."""

from typing import Literal, Never
from uuid import UUID

from msgspec import Struct

from runtimes.protocol.events import CommandOutcome
from runtimes.protocol.kernels import Cell
from runtimes.protocol.messages import Message, SessionRequest, StreamRequest
from runtimes.protocol.programs import Argv, PtyArgv, ShellScript, Size

# Only an execution has records, which `sessions.formats.results` reads.
OutputName = Literal["stdout", "stderr", "records"]


class ProcessConfig(Struct, omit_defaults=True):
    cmd: str
    args: list[str]
    envs: dict[str, str]
    cwd: str | None = None


class Description(Struct):
    """What `ListProcesses` repeats about a command, for as long as it runs."""

    config: ProcessConfig
    tag: str | None
    pty: Size | None


class CommandView(Struct):
    outcome: CommandOutcome
    pid: int
    # The head and the tail of each. The tail is empty if the head is everything.
    stdout: tuple[bytes, bytes]
    stderr: tuple[bytes, bytes]
    # The wait ended early, since the session is asleep or frozen.
    stalled: bool


class StartCommand(SessionRequest[CommandView], kw_only=True):
    """Safe to repeat. It then waits as `ViewCommands` does."""

    generation: int
    command: UUID
    program: Argv | PtyArgv | ShellScript | Cell
    # All of its input.
    stdin: bytes | None = None
    timeout_seconds: float | None = None
    about: Description | None = None
    wait_seconds: float
    preview_bytes: int
    until_stalled: bool = False


class ViewCommands(SessionRequest[dict[UUID, CommandView]]):
    """Waits for the end of each. Those that the node does not have are left out."""

    commands: list[UUID]
    wait_seconds: float
    preview_bytes: int
    until_stalled: bool = False


class ProcessView(Struct):
    outcome: CommandOutcome
    pid: int
    about: Description


class ListProcesses(SessionRequest[dict[UUID, ProcessView]]):
    """The running commands that were started with an `about`."""


class WriteStdin(SessionRequest[None]):
    command: UUID
    data: bytes
    close: bool


class CancelCommand(SessionRequest[CommandOutcome]):
    command: UUID


class SignalCommand(SessionRequest[None]):
    command: UUID
    signal: int


class ResizeCommand(SessionRequest[None]):
    command: UUID
    size: Size


class ReadOutput(StreamRequest[int, Never, bytes | None]):
    """Opens with the total written so far. Sends what is kept from the offset, up to a gap or that total."""

    session: UUID
    command: UUID
    stream: OutputName
    offset: int


class Chunk(Message):
    """An offset that jumps is a gap."""

    stream: OutputName
    offset: int
    data: bytes


class Stalled(Message):
    """Sent repeatedly while the command cannot go on."""


class FollowOutput(StreamRequest[None, Never, Chunk | Stalled | CommandOutcome]):
    session: UUID
    command: UUID
    offsets: dict[OutputName, int]
    report_stalls: bool = False
