"""The host's end of the channel. Nothing that the guest sends is believed or left unbounded."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable

from runtimes.base.waiting import Changes, in_background
from runtimes.channel import VERSION
from runtimes.channel.flow import MAX_OFFSET, WINDOW_BYTES
from runtimes.channel.frames import (
    CHUNK_BYTES,
    PADDING,
    Decoder,
    Frame,
    Kind,
    ProtocolError,
    TooLarge,
    encode,
    pack,
    unpack,
)
from runtimes.drivers.contract import ByteStream
from runtimes.drivers.streams import GuestMessage, Stream, checked
from runtimes.protocol.errors import NodeError

MAX_STREAMS = 512
# What an earlier epoch can have left in the pipe.
MAX_STALE_BYTES = 64 * WINDOW_BYTES
MAX_UNREAD_BYTES = 32 * WINDOW_BYTES
# One session may use this share of the node's only thread, after a burst. Otherwise `yes` would slow all.
TIME_SHARE, BURST_SECONDS = 0.6, 0.25

log = logging.getLogger(__name__)


class Link:
    def __init__(
        self,
        pipe: ByteStream,
        *,
        claim: Callable[[str], Stream | None],
        accept: Callable[[], Stream | None],
        on_notice: Callable[[GuestMessage], None],
        on_broken: Callable[[str | None], None],
    ) -> None:
        """`claim` finds a stream that outlived the last link, and `accept` makes one for the guest's proxy.

        `on_broken` gets what the agent did wrong, or None if the sandbox has gone.
        """
        self._accept = accept
        self._pipe, self._claim, self._on_notice, self._on_broken = pipe, claim, on_notice, on_broken
        self._epoch = secrets.randbits(64)
        self._decoder = Decoder(self._epoch)
        self._streams: dict[int, Stream] = {}
        self._stream_ids = itertools.count(1, 2)
        self._pings = itertools.count(1)
        self._pong: tuple[int, GuestMessage] = (0, {})
        self._changes = Changes()
        self.version: int | None = None
        self.trust = self._git_config = ""
        self._accepting = False
        self.closed = False
        self.takes_input = True
        self._reading = in_background(self._read())

    async def handshake(self, settings: GuestMessage, seconds: float) -> bool:
        self._pipe.writer.write(PADDING)
        self.send(Kind.HELLO, payload=pack({"version": VERSION, **settings}))
        await self._changes.until(lambda: self.version or self.closed, seconds)
        return self.version is not None and not self.closed

    async def ping(self, seconds: float, **question: bool) -> GuestMessage | None:
        """The answer, if one comes. It also shows that the agent has dealt with all that was sent before."""
        number = next(self._pings)
        self.send(Kind.PING, offset=number, payload=pack(question))
        await self._changes.until(lambda: self._pong[0] >= number or self.closed, seconds)
        return self._pong[1] if self._pong[0] >= number else None

    def open(self, stream: Stream, request: GuestMessage) -> None:
        if len(self._streams) >= MAX_STREAMS:
            raise NodeError("too_many_streams", f"A session may have {MAX_STREAMS} streams open at once.")
        stream_id = next(self._stream_ids)
        try:
            # In a path they stand for bytes that are not UTF-8, and a question mark would name another file.
            self.send(Kind.OPEN, stream_id, payload=pack(request, keep_surrogates=True))
        except TooLarge as error:
            raise NodeError(
                "too_large", f"The request, with the session's env, is too large: {error}."
            ) from None
        self._attach(stream, stream_id, 0)

    def release(self, stream_id: int) -> None:
        self._streams.pop(stream_id, None)
        self.send(Kind.CLOSE, stream_id)

    def accept_connections(self, accept: bool) -> None:
        self._accepting = accept
        self.send(Kind.MESSAGE, payload=pack({"accept": accept}))

    def set_git_config(self, text: str) -> None:
        if text != self._git_config:
            self._git_config = text
            # Agents of every release require `accept`, and older ones ignore the rest.
            self.send(Kind.MESSAGE, payload=pack({"accept": self._accepting, "git_config": text}))

    def block_input(self) -> None:
        """Before a snapshot: end the transfers, and hold back what would be lost with the pipe."""
        self.takes_input = False
        for stream in [stream for stream in self._streams.values() if not stream.durable]:
            stream.release()

    def unblock_input(self) -> None:
        self.takes_input = True
        self.accept_connections(True)
        for stream in self._streams.values():
            stream.changes.notify()

    def send(self, kind: Kind, stream: int = 0, lane: int = 0, offset: int = 0, payload: bytes = b"") -> None:
        writer = self._pipe.writer
        if self.closed or writer.is_closing():
            return
        writer.write(encode(Frame(self._epoch, kind, stream, lane, offset, payload)))
        if writer.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            self._break("it stopped reading its input")

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._reading.cancel()
        self._pipe.close()
        while self._streams:
            self._streams.popitem()[1].detach()
        self._changes.notify()

    def _break(self, fault: str | None) -> None:
        if not self.closed:
            self.close()
            self._on_broken(fault)

    def _attach(self, stream: Stream, stream_id: int, input_offset: int) -> None:
        self._streams[stream_id] = stream
        stream.attach(self, stream_id, input_offset)

    async def _read(self) -> None:
        debt, counted_at = 0.0, time.monotonic()
        try:
            while data := await self._pipe.reader.read(CHUNK_BYTES):
                began = time.monotonic()
                self._feed(data)
                now = time.monotonic()
                debt = max(0.0, debt - (now - counted_at) * TIME_SHARE) + now - began
                counted_at = now
                # Yield even with no debt: a full buffer is read without ever suspending.
                await asyncio.sleep(max(0.0, debt - BURST_SECONDS) / TIME_SHARE)
            self._break(None)
        except ProtocolError as error:
            self._break(f"it sent {error}")
        except Exception:
            log.exception("A guest's frame could not be handled")
            self._break("it sent something that the node could not handle")

    def _feed(self, data: bytes) -> None:
        decoder = self._decoder
        for frame in decoder.feed(data):
            if self.version is None:
                decoder.skipped = 0
                self._on_welcome(frame)
            elif not decoder.skipped and not self.closed:
                self._dispatch(frame)
        if decoder.skipped > (MAX_STALE_BYTES if self.version is None else 0):
            raise ProtocolError("bytes that are not a frame, or a frame that is too large")

    def _on_welcome(self, frame: Frame) -> None:
        if frame.kind != Kind.WELCOME:
            raise ProtocolError("a frame before its greeting")
        welcome = unpack(frame.payload)
        version, kept = checked(welcome, "version", int), checked(welcome, "streams", list)
        if not 1 <= version <= VERSION:
            raise ProtocolError(f"protocol version {version}, which this release does not know")
        for entry in kept:
            stream_id, input_offset = checked(entry, "id", int), checked(entry, "received", int)
            if not (0 < stream_id < 2**31 and 0 <= input_offset <= MAX_OFFSET) or stream_id in self._streams:
                raise ProtocolError("a stream that cannot exist")
            stream = self._claim(checked(entry, "name", str))
            if stream and not stream.attached:
                self._attach(stream, stream_id, input_offset)
            else:
                self.release(stream_id)
        self._stream_ids = itertools.count(max((entry["id"] for entry in kept), default=0) + 2 | 1, 2)
        self.version, self.trust = version, str(welcome.get("trust"))
        self._changes.notify()

    def _dispatch(self, frame: Frame) -> None:
        if frame.kind == Kind.PONG:
            self._pong = frame.offset, unpack(frame.payload)
            self._changes.notify()
        elif frame.kind == Kind.MESSAGE and frame.stream == 0:
            self._on_notice(unpack(frame.payload))
        elif frame.kind == Kind.OPEN:
            self._accept_stream(frame.stream)
        elif stream := self._streams.get(frame.stream):
            stream.deliver(frame)

    def _accept_stream(self, stream_id: int) -> None:
        if stream_id % 2 or not stream_id or stream_id in self._streams:
            raise ProtocolError("a stream that cannot exist")
        if self.takes_input and (stream := self._accept()):
            self._attach(stream, stream_id, 0)
        else:
            self.release(stream_id)
