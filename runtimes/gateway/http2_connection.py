"""One side of an HTTP/2 connection, parsed by h2. Its streams give and take h11's events."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any

import h11
from h2 import events
from h2.config import H2Configuration
from h2.connection import ConnectionInputs, H2Connection, H2ConnectionStateMachine
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings

from runtimes.base.sizes import MIB
from runtimes.base.waiting import Changes, first_of
from runtimes.gateway.headers import Header
from runtimes.gateway.pipes import Pipe
from runtimes.gateway.stream_budget import MAX_WIDE_STREAMS, StreamBudget

MAX_CONNECTION_STREAMS = 100
# Also the size of a frame.
MAX_HEADER_BYTES = 64 * 1024
WINDOW_BYTES, WIDE_WINDOW_BYTES = 256 * 1024, 8 * MIB
# Streams wait while this much is unsent. At four times as much, so do pings and all else from the peer.
MAX_UNSENT_BYTES = 256 * 1024
# For a peer that has stopped reading to take the last frames.
CLOSING_SECONDS = 30
# h2 decodes headers in Python, and the event loop serves other sessions too.
BUSY_SECONDS = 0.002

_PREFACE_BYTES, _FRAME_HEADER_BYTES, _CONTINUATION, _HPACK_TABLE_BYTES = 24, 9, 9, 4096


class StreamReset(ConnectionError):
    def __init__(self, code: int | None) -> None:
        """There is no code if the whole connection has ended."""
        super().__init__("The stream was reset.")
        self.code = code


class _GracefulStates(H2ConnectionStateMachine):
    """h2 refuses every frame after a GOAWAY, which would cut off the streams that may still finish."""

    def process_input(self, input_: ConnectionInputs) -> list[events.Event]:
        going = input_ in (ConnectionInputs.SEND_GOAWAY, ConnectionInputs.RECV_GOAWAY)
        return [] if going else super().process_input(input_)


class _H2Connection(H2Connection):
    MAX_CLOSED_STREAMS = 1024

    def __init__(self, *, client_side: bool) -> None:
        # h11 checks a response's headers. h2 would end every stream over one value with a trailing space.
        super().__init__(H2Configuration(client_side=client_side, validate_inbound_headers=not client_side))
        self.state_machine = _GracefulStates()
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_CONNECTION_STREAMS,
            SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
            SettingCodes.MAX_FRAME_SIZE: MAX_HEADER_BYTES,
            SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
        }
        self.local_settings = Settings(client_side, settings)
        self.decoder.max_header_list_size = self.max_inbound_frame_size = MAX_HEADER_BYTES
        self.initiate_connection()
        # The streams' own windows bound the memory. A small shared one would let a stalled stream stop all.
        self.increment_flow_control_window(1024 * MIB)


class Stream:
    def __init__(self, connection: "Http2Connection", stream_id: int = 0) -> None:
        self._connection, self._h2, self.id = connection, connection.h2, stream_id
        self._changes = Changes()
        # A server may send any number of interim responses. The last head is the one that matters.
        self._heads: deque[list[Header]] = deque(maxlen=4)
        self._data, self._trailers = bytearray(), list[Header]()
        self._unacknowledged = self._taken = 0
        self._wide = False
        self._reset: StreamReset | None = None
        self.ended = self.ended_with_head = self.head_sent = self.end_sent = False
        # Set to end the stream with the response's head. gRPC tells that from an empty body.
        self.ends_with_head = False
        self.takes_trailers = True
        self.on_reset: Callable[[], object] = lambda: None

    def receive(self, event: events.Event) -> None:
        match event:
            case events.InformationalResponseReceived():
                self._heads.append(_fields(event.headers))
            case events.ResponseReceived():
                self._heads.append(_fields(event.headers))
                self.ended_with_head = bool(event.stream_ended)
            case events.DataReceived():
                self._data += event.data
                self._unacknowledged += event.flow_controlled_length
            case events.TrailersReceived():
                self._trailers = _fields(event.headers)
            case events.StreamEnded():
                self.ended = True
            case events.StreamReset():
                self.fail(event.error_code)
        self._changes.notify()

    def fail(self, code: int | None) -> None:
        if not self._reset:
            self._reset = StreamReset(code)
            self.on_reset()
        self._changes.notify()
        self._connection.changes.notify()

    async def next_event(self) -> object:
        """Safe to cancel. What came before a reset is given first."""
        while True:
            await self._changes.until(
                lambda: self._heads or self._unacknowledged or self.ended or self._reset
            )
            if self._heads:
                (name, status), *fields = self._heads.popleft() or [(b"", b"")]
                if name != b":status" or not status.isdigit() or len(status) != 3 or status == b"101":
                    raise StreamReset(ErrorCodes.PROTOCOL_ERROR)
                kind = h11.InformationalResponse if status.startswith(b"1") else h11.Response
                return kind(status_code=int(status), headers=fields)
            if data := self._take():
                return h11.Data(data=data)
            if self.ended:
                return h11.EndOfMessage(headers=self._trailers)
            if self._reset:
                raise self._reset

    def _take(self) -> bytes:
        data = bytes(self._data[:WINDOW_BYTES])
        del self._data[:WINDOW_BYTES]
        self._acknowledge(self._unacknowledged - len(self._data))
        self._taken += len(data)
        budget = self._connection.budget
        if self._taken > WINDOW_BYTES and not self._wide and budget.wide_streams < MAX_WIDE_STREAMS:
            self._wide = True
            budget.wide_streams += 1
            if not (self.ended or self._reset):
                self._h2.increment_flow_control_window(WIDE_WINDOW_BYTES - WINDOW_BYTES, self.id)
        self._connection.flush()
        return data

    def _acknowledge(self, count: int) -> None:
        self._unacknowledged -= count
        if count:
            self._h2.acknowledge_received_data(count, self.id)

    def send_headers(self, fields: list[Header], *, end: bool = False) -> None:
        """Never waits."""
        if self._reset:
            raise self._reset
        if not self.id:
            self.id = self._connection.number(self)
        self._h2.send_headers(self.id, fields, end_stream=end)
        self.end_sent = end
        self._connection.flush()

    def send_available(self, data: bytes | memoryview) -> int:
        """Sends as much as the peer's window takes, and says how much."""
        if self._reset:
            raise self._reset
        count = max(0, min(len(data), MAX_UNSENT_BYTES, self._h2.local_flow_control_window(self.id)))
        for start in range(0, count, size := self._h2.max_outbound_frame_size):
            self._h2.send_data(self.id, bytes(data[start : min(count, start + size)]))
        self._connection.flush()
        return count

    async def send(self, event: h11.Event) -> None:
        if self.end_sent:
            return
        await self._await_room(for_data=False)
        if isinstance(event, h11.InformationalResponse | h11.Response):
            final = isinstance(event, h11.Response)
            fields = [(b":status", b"%d" % event.status_code), *event.headers]
            self.send_headers(fields, end=final and self.ends_with_head)
            self.head_sent = final
        elif isinstance(event, h11.Data):
            data = memoryview(event.data)
            while data := data[self.send_available(data) :]:
                await self._await_room(for_data=True)
        elif isinstance(event, h11.EndOfMessage):
            self.end(list(event.headers))

    async def _await_room(self, *, for_data: bool) -> None:
        def has_room() -> bool:
            has_window = not for_data or self._h2.local_flow_control_window(self.id) > 0
            return has_window and self._connection.has_room

        await self._connection.changes.until(lambda: self._reset or has_room())

    def end(self, trailers: list[Header]) -> None:
        if trailers or self._reset:
            self.send_headers(trailers, end=True)
        else:
            self._h2.end_stream(self.id)
            self.end_sent = True
            self._connection.flush()

    def close(self, code: int = ErrorCodes.CANCEL) -> None:
        """Resets it, unless both sides have ended it. Safe to repeat."""
        self.on_reset = lambda: None
        if self.id and not self._reset and not (self.ended and self.end_sent):
            self._h2.reset_stream(self.id, code)
            # Counted towards the server, since a client can also bring a reset about with a bad body.
            if self._h2.config.client_side and not self.ended:
                self._connection.budget.count_reset()
        self.fail(code)
        self._data.clear()
        self._acknowledge(self._unacknowledged)
        self._connection.budget.wide_streams -= self._wide
        self._wide = False
        self._connection.forget(self)


def _fields(headers: Iterable[Any]) -> list[Header]:
    return [(name, value.strip()) for name, value in headers]


class Http2Connection:
    def __init__(self, pipe: Pipe, budget: StreamBudget, *, client_side: bool) -> None:
        self.pipe, self.budget, self.h2 = pipe, budget, _H2Connection(client_side=client_side)
        self.changes, self._output = Changes(), Changes()
        self._unsent, self._writing = bytearray(self.h2.data_to_send()), False
        self._streams: dict[int, Stream] = {}
        self._reserved: set[Stream] = set()
        # No new stream may begin.
        self.going = False
        self.on_request: Callable[[Stream, list[Header]], None] = lambda stream, fields: None
        self.on_going: Callable[[], None] = lambda: None

    @property
    def has_room(self) -> bool:
        return len(self._unsent) < MAX_UNSENT_BYTES

    def flush(self) -> None:
        if data := self.h2.data_to_send():
            self._unsent += data
            self._output.notify()

    async def reserve(self) -> Stream:
        """A stream whose head can then be sent with no wait."""

        def is_free() -> bool:
            limit = self.h2.remote_settings.max_concurrent_streams
            return self.has_room and len(self._streams) + len(self._reserved) < limit

        await self.changes.until(lambda: self.going or is_free())
        self._reserved.add(stream := Stream(self))
        return stream

    def number(self, stream: Stream) -> int:
        if self.going or self.h2.open_outbound_streams >= self.h2.remote_settings.max_concurrent_streams:
            raise StreamReset(ErrorCodes.REFUSED_STREAM)
        self._reserved.discard(stream)
        self._streams[stream_id := self.h2.get_next_available_stream_id()] = stream
        return stream_id

    def forget(self, stream: Stream) -> None:
        self._streams.pop(stream.id, None)
        self._reserved.discard(stream)
        self.flush()
        self.changes.notify()

    def go_away(self) -> None:
        """Tell the client to make a new connection for any further request."""
        if not self.going:
            self.going = True
            self.h2.close_connection()
            self.flush()
            self.changes.notify()

    async def run(self) -> None:
        """Until the peer has gone or broken the protocol, or has no streams left after a GOAWAY."""
        try:
            with suppress(OSError):
                await first_of(self._write(), self._read_then_flush())
        finally:
            self._fail_streams(above=0, code=None)

    async def _read_then_flush(self) -> None:
        def is_done() -> bool:
            return self.going and not self._streams

        # h2 has sent a GOAWAY with the cause.
        with suppress(ProtocolError):
            await first_of(self._read(), self.changes.until(is_done))
        self._fail_streams(above=0, code=None)
        self.flush()
        await self.changes.until(lambda: not self._unsent and not self._writing, CLOSING_SECONDS)

    def _fail_streams(self, *, above: int, code: int | None) -> None:
        self.going = True
        self.on_going()
        for stream in [each for each in self._streams.values() if each.id > above]:
            stream.fail(code)
        self.changes.notify()

    async def _write(self) -> None:
        while await self._output.until(lambda: self._unsent):
            data, self._unsent, self._writing = bytes(self._unsent), bytearray(), True
            self.changes.notify()
            await self.pipe.write(data)
            self._writing = False
            self.changes.notify()

    async def _read(self) -> bool:
        rested = time.monotonic()
        async for frame in self._frames():
            for event in self.h2.receive_data(frame):
                self._dispatch(event)
            self.flush()
            if len(self._unsent) > 4 * MAX_UNSENT_BYTES:
                await self.changes.until(lambda: self.has_room)
            if time.monotonic() > rested + BUSY_SECONDS:
                await asyncio.sleep(0)
                rested = time.monotonic()
        return True

    async def _frames(self) -> AsyncIterator[bytes]:
        """One at a time: h2 would buffer a frame of 16 MiB, and decode thousands of heads in one call."""
        buffer, block = bytearray(), 0
        size = 0 if self.h2.config.client_side else _PREFACE_BYTES
        while data := await self.pipe.read():
            buffer += data
            while len(buffer) >= (size or _FRAME_HEADER_BYTES):
                if size:
                    yield bytes(buffer[:size])
                    del buffer[:size]
                    size = 0
                    continue
                length = int.from_bytes(buffer[:3])
                size, block = _FRAME_HEADER_BYTES + length, length + block * (buffer[3] == _CONTINUATION)
                if block > MAX_HEADER_BYTES:
                    detail = b"Stockade: A frame or a head may have %d bytes." % MAX_HEADER_BYTES
                    self.h2.close_connection(ErrorCodes.ENHANCE_YOUR_CALM, detail)
                    raise ProtocolError(detail)

    def _dispatch(self, event: events.Event) -> None:
        match event:
            case events.RequestReceived():
                self._streams[event.stream_id] = new = Stream(self, event.stream_id)
                new.ended = new.ended_with_head = bool(event.stream_ended)
                self.on_request(new, _fields(event.headers))
            case events.ConnectionTerminated() if self.h2.config.client_side:
                self._fail_streams(above=event.last_stream_id or 0, code=ErrorCodes.REFUSED_STREAM)
            case events.WindowUpdated() | events.RemoteSettingsChanged():
                # The peer may ask for a table of 4 GiB, which would keep every header that it is sent.
                if self.h2.encoder.header_table_size > _HPACK_TABLE_BYTES:
                    self.h2.encoder.header_table_size = _HPACK_TABLE_BYTES
                self.changes.notify()
            case _ if stream := self._streams.get(getattr(event, "stream_id", 0)):
                stream.receive(event)
