"""Calls about terminals. Only opening one and typing need the sandbox."""

from typing import Never
from uuid import UUID

from msgspec import Struct

from runtimes.protocol.events import TerminalOutcome, TerminalState
from runtimes.protocol.messages import SessionRequest, StreamRequest
from runtimes.protocol.programs import TerminalProgram
from runtimes.protocol.records import Phase


class OpenTerminal(SessionRequest[None]):
    """Safe to repeat."""

    generation: int
    terminal: UUID
    program: TerminalProgram


class ListTerminals(SessionRequest[dict[UUID, TerminalOutcome]]):
    pass


class CloseTerminal(SessionRequest[None]):
    """A suspended session hangs up on the program when it next wakes."""

    terminal: UUID


class TypeText(SessionRequest[None]):
    terminal: UUID
    text: str


class Cursor(Struct):
    row: int
    col: int


class Screen(Struct):
    lines: list[str]
    cursor: Cursor
    cols: int
    rows: int


class ReadScreen(SessionRequest[Screen]):
    terminal: UUID


class ReadRecording(StreamRequest[None, Never, bytes | None]):
    session: UUID
    terminal: UUID


# The websocket's text frames are these same messages, so their tags and fields are public.
class Ack(Struct, tag="ack"):
    bytes: int


class Resize(Struct, tag="resize"):
    cols: int
    rows: int


class Reflow(Struct, tag="reflow"):
    """The viewer resizes its own grid at each state, so it needs no repaint for that."""


class ViewerState(Struct, tag="state"):
    session: Phase
    terminal: TerminalState
    cols: int
    rows: int


class Blocked(Struct, tag="blocked"):
    kind: str


class InputAck(Struct, tag="input_ack"):
    bytes: int


class InputDropped(Struct, tag="input_dropped"):
    bytes: int
    code: str
    detail: str


# These two pass only between the node and web.
class WakeWanted(Struct, tag="wake"):
    pass


class WakeRefused(Struct, tag="wake_refused"):
    code: str
    detail: str


FromViewer = bytes | Ack | Resize | Reflow | WakeRefused
ToViewer = bytes | ViewerState | Blocked | InputAck | InputDropped | WakeWanted | None


class ViewTerminal(StreamRequest[None, FromViewer, ToViewer]):
    """The bytes are keys one way, and output the other."""

    session: UUID
    terminal: UUID
