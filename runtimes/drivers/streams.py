"""The host's side of one stream on the channel."""

import errno
import os
from typing import Any, Protocol, TypeVar, cast, get_args

from runtimes.base.waiting import Changes
from runtimes.channel.flow import INPUT, OUTPUT, WINDOW_BYTES, Inflow, Outflow
from runtimes.channel.frames import Frame, Kind, ProtocolError, pack, unpack
from runtimes.protocol.errors import ErrorCode, GuestCode, NodeError
from runtimes.terminal.safe_text import label

Value = TypeVar("Value")
# JSON on the channel. One from the guest is untrusted: read its fields with `checked`.
GuestMessage = dict[str, Any]

# An echoed keystroke is not worth a frame in return. The guest keeps so little that it does not mind.
ACK_EVERY_BYTES = 16 * 1024
ANSWER_SECONDS = 50

_ERRNO_CODES: dict[int, ErrorCode] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EBUSY: "permission_denied",
    errno.ENOSPC: "disk_full",
    errno.EISDIR: "is_a_directory",
    errno.ENOTDIR: "not_a_directory",
    errno.EEXIST: "not_a_directory",
    errno.ENOTEMPTY: "directory_not_empty",
    errno.ENAMETOOLONG: "bad_path",
    errno.ELOOP: "bad_path",
    errno.EINVAL: "bad_path",
}


def checked(message: Any, name: str, kind: type[Value]) -> Value:
    """A field of a guest's message."""
    value = message.get(name) if isinstance(message, dict) else None
    if type(value) is not kind or (isinstance(value, int) and abs(value) >= 2**63):
        raise ProtocolError(f"a message with a bad `{name}`")
    return value


def guest_text(text: object, limit: int = 500) -> str:
    return label(str(text)[:limit].encode(errors="replace").decode())


def exit_code_of(result: GuestMessage) -> int:
    return checked(result, "exit_code", int) & 0xFF


def refusal_of(result: GuestMessage) -> NodeError | None:
    if "error" not in result:
        return None
    code = checked(result["error"], "code", str)
    if code == "os_error" and (number := result["error"].get("errno")) in list(_ERRNO_CODES):
        return NodeError(_ERRNO_CODES[number], f"{os.strerror(int(number))}.")
    return NodeError(
        cast(GuestCode, code) if code in get_args(GuestCode) else "guest_error",
        guest_text(result["error"].get("detail")),
    )


def interrupted() -> NodeError:
    return NodeError("interrupted", "The session was suspended or stopped during the call. Try again.")


class Carrier(Protocol):
    """What a stream needs of its link."""

    takes_input: bool

    def send(self, kind: Kind, stream: int, lane: int, offset: int, payload: bytes) -> None: ...

    def release(self, stream_id: int) -> None: ...


class Stream:
    """A durable stream outlives its link, and is attached to the next one."""

    durable = False
    lanes: tuple[int, ...] = (OUTPUT,)
    window = WINDOW_BYTES

    def __init__(self) -> None:
        self.changes = Changes()
        self.opening: GuestMessage | None = None
        self.refusal: NodeError | None = None
        self.output_ended = False
        self._link: Carrier | None = None
        self._id = 0
        self._outflow = Outflow()
        self._inflows: dict[int, Inflow] = {}

    def stored(self, lane: int) -> int:
        """How much of a lane the node already has."""
        return 0

    def on_data(self, lane: int, offset: int, data: bytes) -> None:
        """Take new bytes, and call `consumed` when more may follow."""

    def on_result(self, result: GuestMessage) -> None:
        """The guest's work is over. `refusal` is set if it failed."""

    @property
    def attached(self) -> bool:
        return self._link is not None

    def attach(self, link: Carrier, stream_id: int, input_offset: int) -> None:
        self._link, self._id = link, stream_id
        self._outflow = Outflow(self.window, input_offset)
        self._inflows = {lane: Inflow(self.stored(lane), self.window) for lane in self.lanes}

    def detach(self) -> None:
        self._link = None
        self.changes.notify()

    def release(self) -> None:
        if self._link:
            self._link.release(self._id)
            self.detach()

    def deliver(self, frame: Frame) -> None:
        if frame.kind == Kind.DATA and frame.lane in self._inflows:
            inflow = self._inflows[frame.lane]
            if fresh := inflow.accept(frame.offset, frame.payload):
                self.on_data(frame.lane, inflow.received - len(fresh), fresh)
            else:
                self.consumed(frame.lane, 0)
        elif frame.kind == Kind.ACK:
            self._outflow.acknowledge(frame.offset)
        elif frame.kind == Kind.END:
            self.output_ended = True
        elif frame.kind == Kind.MESSAGE:
            self.opening = unpack(frame.payload)
        elif frame.kind == Kind.RESULT:
            result = unpack(frame.payload)
            self.refusal = refusal_of(result)
            self.on_result(result)
            self.release()
        else:
            raise ProtocolError("a frame of a kind that it may not send")
        self.changes.notify()

    def consumed(self, lane: int, count: int) -> None:
        inflow = self._inflows[lane]
        inflow.consumed += count
        if inflow.consumed - inflow.acknowledged >= ACK_EVERY_BYTES:
            inflow.acknowledged = inflow.consumed
            self._send(Kind.ACK, lane, inflow.consumed)

    async def started(self) -> None:
        """Wait until the guest has taken the request or the link has gone. Raises the guest's refusal."""
        await self.changes.until(lambda: self.opening is not None or not self.attached, ANSWER_SECONDS)
        if self.refusal:
            raise self.refusal

    def _fits(self, data: bytes) -> bool:
        return self._link is not None and self._link.takes_input and len(data) <= self._outflow.room

    def try_write(self, data: bytes) -> bool:
        """Send all of it or, without the credit, none."""
        if not self._fits(data):
            return False
        for offset, payload in self._outflow.add(data):
            self._send(Kind.DATA, INPUT, offset, payload)
        return True

    async def write(self, data: bytes, seconds: float | None = ANSWER_SECONDS) -> None:
        if len(data) > WINDOW_BYTES:
            raise NodeError("too_large", f"Send at most {WINDOW_BYTES} bytes at a time.")
        await self.changes.until(lambda: not self.attached or self._fits(data), seconds)
        if self.try_write(data):
            return
        if self.attached:
            raise NodeError("input_full", "The program is not reading its input. None of this was sent.")
        raise self.refusal or interrupted()

    def end_input(self) -> None:
        self._send(Kind.END, INPUT)

    def send_message(self, **message: Any) -> None:
        self._send(Kind.MESSAGE, payload=pack(message))

    def _send(self, kind: Kind, lane: int = 0, offset: int = 0, payload: bytes = b"") -> None:
        if self._link:
            self._link.send(kind, self._id, lane, offset, payload)


class Transfer(Stream):
    """A stream that lasts for one call: its bytes wait here, within its credit, until they are read."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting = bytearray()
        self._result: GuestMessage | None = None

    def on_data(self, lane: int, offset: int, data: bytes) -> None:
        self._waiting += data

    def on_result(self, result: GuestMessage) -> None:
        self._result = result

    async def read(self) -> bytes:
        """The next bytes, or none at a clean end."""
        await self.changes.until(lambda: self._waiting or self.output_ended or not self.attached)
        if not self._waiting:
            if not self.output_ended:
                await self.result()
            return b""
        data = bytes(self._waiting)
        self._waiting.clear()
        self.consumed(OUTPUT, len(data))
        return data

    async def result(self) -> GuestMessage:
        await self.changes.until(lambda: not self.attached)
        if self.refusal or self._result is None:
            raise self.refusal or interrupted()
        return self._result
