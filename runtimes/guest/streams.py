"""The guest's end of the channel, and the streams on it."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from runtimes.channel.flow import INPUT, WINDOW_BYTES, Outflow
from runtimes.channel.frames import Frame, Kind, encode, pack
from runtimes.guest.loop import loop

Message = dict[str, Any]


class Refused(Exception):
    """A request that cannot be carried out. The host passes `code` on to the caller."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code


class Uplink:
    """Frames on their way to the host."""

    FD = 1

    def __init__(self) -> None:
        self.epoch = 0
        self._waiting = bytearray()

    def begin(self, epoch: int) -> None:
        self.epoch = epoch
        self._waiting.clear()

    def send(self, kind: Kind, stream: int = 0, lane: int = 0, offset: int = 0, payload: bytes = b"") -> None:
        self._waiting += encode(Frame(self.epoch, kind, stream, lane, offset, payload))
        if self.FD not in loop.writers:
            self._flush()

    def notify(self, **message: Any) -> None:
        """Tell the host something about the sandbox, unless it is away and notices would pile up."""
        if len(self._waiting) < WINDOW_BYTES:
            self.send(Kind.MESSAGE, payload=pack(message))

    def _flush(self) -> None:
        with suppress(BlockingIOError):
            del self._waiting[: os.write(self.FD, self._waiting)]
        if self._waiting:
            loop.writers[self.FD] = self._flush
        else:
            loop.writers.pop(self.FD, None)


uplink = Uplink()
# Each is given a stream's request before the host hears how it ended.
before_result: list[Callable[[Message], None]] = []


class Stream:
    """One command, terminal, file transfer or connection.

    A stream with a name outlives the host's connection, and is sent again from its last acknowledgement.
    """

    window = WINDOW_BYTES

    def __init__(self, stream_id: int, request: Message) -> None:
        self.id = stream_id
        self.request = request
        self.name: str | None = request.get("name")
        self.received = 0
        self.result: Message | None = None
        self.on_credit: dict[int, Callable[[], None]] = {}
        self._consumed = 0
        self._outflows: dict[int, Outflow] = {}

    def start(self) -> None:
        """Begin the work. May raise Refused or OSError."""

    def on_input(self, data: bytes) -> None:
        self.consumed(len(data))

    def on_input_end(self) -> None:
        """The host has no more bytes for this stream."""

    def on_message(self, message: Message) -> None:
        """The host asks for something while the stream runs."""

    def close(self) -> None:
        """Stop the work and free what it holds. May be called more than once."""

    def outflow(self, lane: int) -> Outflow:
        if lane not in self._outflows:
            self._outflows[lane] = Outflow(self.window)
        return self._outflows[lane]

    def send(self, lane: int, data: bytes) -> None:
        for offset, payload in self.outflow(lane).add(data):
            uplink.send(Kind.DATA, self.id, lane, offset, payload)

    def tell(self, **message: Any) -> None:
        uplink.send(Kind.MESSAGE, self.id, payload=pack(message))

    def consumed(self, count: int) -> None:
        self._consumed += count
        uplink.send(Kind.ACK, self.id, INPUT, self._consumed)

    def finish(self, **result: Any) -> None:
        if self.result is None:
            self.result = result
            for hook in before_result:
                hook(self.request)
            uplink.send(Kind.RESULT, self.id, payload=pack(result))

    def attempt(self, step: Callable[..., object], *arguments: Any) -> None:
        """Run one step of the work. If it fails, the stream ends with the reason and the agent goes on."""
        error: Message
        try:
            step(*arguments)
            return
        except Refused as refusal:
            error = {"code": refusal.code, "detail": str(refusal)}
        except OSError as failure:
            error = {"code": "os_error", "errno": failure.errno, "detail": failure.strerror or str(failure)}
        except Exception as failure:
            error = {"code": "agent_error", "detail": repr(failure)[:500]}
        self.finish(error=error)
        self.close()

    def replay(self) -> None:
        for lane, outflow in self._outflows.items():
            for offset, payload in outflow.unacknowledged():
                uplink.send(Kind.DATA, self.id, lane, offset, payload)
        if self.result is not None:
            uplink.send(Kind.RESULT, self.id, payload=pack(self.result))
