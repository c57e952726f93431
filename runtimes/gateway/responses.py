"""Forwards a response without the secrets in it, whatever the version of HTTP.

Replacing a secret changes the body's length and its compressed bytes, yet the head goes first.
So the gateway reads ahead a little before it chooses how to send the rest.
"""

import asyncio
import itertools
import re
from http import HTTPStatus

import h11

from runtimes.base.sizes import MIB
from runtimes.gateway import grpc
from runtimes.gateway.content_coding import Decoder, Encoder, coding_of
from runtimes.gateway.forwarding import Prepared, Request
from runtimes.gateway.headers import Header, SecretSwap, for_next_hop, listed
from runtimes.gateway.http_connection import Peer
from runtimes.gateway.redaction import Redactor, Unredactable, redact

READ_AHEAD_BYTES = MIB
READ_AHEAD_SECONDS = 1.0
# For compressed text with no length, which may be a stream that someone is watching.
STREAM_READ_AHEAD_SECONDS = 0.1
# The end of an unfinished line waits this long for more: see Redactor.feed.
PAUSE_SECONDS = 1.0
STREAM_PAUSE_SECONDS = 0.05
# A gRPC message up to this size goes on whole or not at all, so that a denial can follow the last one.
WHOLE_MESSAGE_BYTES = 64 * 1024

_TEXT = re.compile(rb"text/|[^;]*(json|xml|javascript|yaml)")


def _redacted_fields(head: h11.InformationalResponse | h11.Response, prepared: Prepared) -> list[Header]:
    prepared.swap.note_status(head.status_code)
    prepared.swap.extra = prepared.mirror.patterns(head.status_code)
    return _redacted(for_next_hop(head.headers.raw_items()), prepared.swap)


def _redacted(fields: list[Header], swap: SecretSwap) -> list[Header]:
    return swap.redact(grpc.redact_binary(fields, swap.patterns())) if fields else []


def redacted_interim(head: h11.InformationalResponse, prepared: Prepared) -> h11.InformationalResponse:
    # Without the word, older AWS CLIs take it for the final response, and never send the body.
    reason = b"Continue" if head.status_code == HTTPStatus.CONTINUE else b""
    fields = _redacted_fields(head, prepared)
    return h11.InformationalResponse(status_code=head.status_code, reason=reason, headers=fields)


async def forward(head: h11.Response, server: Peer, client: Peer, prepared: Prepared) -> None:
    """Raises Unredactable, before or after sending the head."""
    swap, fields = prepared.swap, _redacted_fields(head, prepared)
    reason, for_head = redact(head.reason, swap.patterns()), swap.extra
    swap.extra = prepared.mirror.body_patterns(head.status_code, fields)
    if swap.extra:
        # To keep a long page's length, the placeholders in its links would be cut or padded.
        fields = [field for field in fields if field[0].lower() != b"content-length"]
    head = h11.Response(status_code=head.status_code, reason=reason, headers=fields)
    trailers = await _Body(server, client, swap).forward(prepared.request, head)
    swap.extra = for_head
    await client.send(h11.EndOfMessage(headers=_redacted(trailers, swap) if client.takes_trailers else []))


class _Checker:
    """Passes a body's own bytes, each piece once all that it decodes to is known to hold no secret."""

    def __init__(self, coding: bytes | None, swap: SecretSwap) -> None:
        self._decoder, self._redactor = Decoder(coding), Redactor(swap.patterns)
        self._waiting, self._decoded, self._cleared = b"", 0, 0
        # The first `_marked` waiting bytes may go once `_cleared` reaches `_decoded_at_mark`.
        self._marked = self._decoded_at_mark = 0

    async def feed(self, data: bytes, *, last: bool) -> bytes | None:
        """Empty data means that the server has paused or finished. None if there is a secret."""
        for index, piece in enumerate(self._decoder.decode(data)):
            self._decoded += len(piece)
            self._cleared += len(self._redactor.feed(piece, more_soon=True))
            if index:
                await asyncio.sleep(0)  # A bomb must not keep the event loop from other sessions.
        if not data:
            self._cleared += len(self._redactor.feed(b"", last=last))
        if self._redactor.found:
            return None
        self._waiting += data
        if self._cleared < self._decoded_at_mark:
            if len(self._waiting) > READ_AHEAD_BYTES:
                raise Unredactable("Its compressed body stalls in what could be a secret.")
            return b""
        count = len(self._waiting) if self._cleared == self._decoded else self._marked
        passed, self._waiting = self._waiting[:count], self._waiting[count:]
        self._marked, self._decoded_at_mark = len(self._waiting), self._decoded
        return passed


class _Body:
    def __init__(self, server: Peer, client: Peer, swap: SecretSwap) -> None:
        self._server, self._client, self._swap = server, client, swap
        self._end: h11.EndOfMessage | None = None
        # What was read ahead, and how much of it the checker has passed.
        self._ahead, self._ahead_passed = bytearray(), 0
        self._pause_seconds, self._paused = PAUSE_SECONDS, False

    async def forward(self, request: Request, head: h11.Response) -> list[Header]:
        """Sends `head`, which has been redacted, and the body. Returns the trailers."""
        fields, status = list(head.headers.raw_items()), head.status_code
        length = [] if listed(fields, b"transfer-encoding") else listed(fields, b"content-length")
        if not self._swap.redacts or request.method == b"HEAD" or status in (204, 304) or length == [b"0"]:
            await self._client.send(head)
            while not self._end:
                await self._write(await self._read())
        elif status == HTTPStatus.OK and grpc.is_grpc(fields, or_web=True) and not coding_of(fields):
            await self._client.send(head)
            await self._send_messages(b"".join(listed(fields, b"grpc-encoding")))
        else:
            await self._send_redacted(request, head, sized=bool(length))
        assert self._end
        return list(self._end.headers.raw_items())

    async def _send_redacted(self, request: Request, head: h11.Response, *, sized: bool) -> None:
        fields, status = list(head.headers.raw_items()), head.status_code
        coding = coding_of(fields)
        partial = status == HTTPStatus.PARTIAL_CONTENT
        if partial and not b"".join(listed(fields, b"content-range")).startswith(b"bytes 0-"):
            # No compression was asked for, so this is part of a stored archive, and those are not unpacked.
            coding = None
        media_type = b"".join(listed(fields, b"content-type")) or b"text/plain"
        # A client that asked for compressed text decodes it. Any other may keep the bytes as they come.
        offered = b",".join(listed(request.headers, b"accept-encoding"))
        decoded = not coding or (coding in offered and _TEXT.match(media_type))
        events = media_type.startswith(b"text/event-stream")
        may_reframe = not partial and (events or status >= 400 or (not sized and bool(decoded)))

        if events or not sized:
            self._pause_seconds = STREAM_PAUSE_SECONDS
        checker, found = _Checker(coding, self._swap), False
        if not events and (coding or (sized and not partial)):
            seconds = STREAM_READ_AHEAD_SECONDS if may_reframe and not sized else READ_AHEAD_SECONDS
            found = await self._read_ahead(head, checker, seconds)

        if found and partial:
            raise Unredactable("It is a range of a compressed body that holds a secret.")
        if found or (may_reframe and not self._end):
            unsized = [field for field in fields if field[0].lower() != b"content-length"]
            await self._client.send(h11.Response(status_code=status, reason=head.reason, headers=unsized))
            await self._send_rewritten(coding, keep_length=False)
        elif coding or self._end:
            await self._client.send(head)
            await self._send_unchanged(checker)
        else:
            await self._client.send(head)
            await self._send_rewritten(None, keep_length=True)

    async def _read_ahead(self, head: h11.Response, checker: _Checker, seconds: float) -> bool:
        """True if there is a secret."""
        deadline = asyncio.get_running_loop().time() + seconds
        while not self._end and len(self._ahead) <= READ_AHEAD_BYTES:
            try:
                async with asyncio.timeout_at(deadline) as wait:
                    data = await self._read()
            except (OSError, h11.ProtocolError):
                if wait.expired():
                    break
                # A client that got no answer at all would send its request again.
                await self._client.send(head)
                await self._write(self._ahead[: self._ahead_passed])
                raise
            self._ahead += data
            if (passed := await checker.feed(data, last=bool(self._end))) is None:
                return True
            self._ahead_passed += len(passed)
        return False

    async def _read(self) -> bytes:
        """The body's next bytes, or none at its end."""
        if self._end is None:
            event = await self._server.next_event()
            if isinstance(event, h11.Data):
                return bytes(event.data)
            assert isinstance(event, h11.EndOfMessage)
            self._end = event
        return b""

    async def _read_or_pause(self) -> bytes:
        """Also gives no bytes, once, when the server pauses."""
        seconds, self._paused = None if self._paused else self._pause_seconds, False
        try:
            async with asyncio.timeout(seconds) as pause:
                return await self._read()
        except TimeoutError:
            if not pause.expired():
                raise
            self._paused = True
            return b""

    async def _send_rewritten(self, coding: bytes | None, *, keep_length: bool) -> None:
        decoder, encoder = Decoder(coding), Encoder(coding)
        redactor = Redactor(self._swap.patterns, keep_length=keep_length)
        data, self._ahead = bytes(self._ahead), bytearray()
        while data or not self._end:
            for index, piece in enumerate(decoder.decode(data)):
                await self._write(encoder.encode(redactor.feed(piece, more_soon=True)))
                if index:
                    await asyncio.sleep(0)
            if not data:
                await self._write(encoder.encode(redactor.feed(b"")))
            data = await self._read_or_pause()
        if decoder.truncated:
            # Encoded again, it would look whole.
            raise Unredactable("Its compressed body is cut short.")
        await self._write(encoder.encode(redactor.feed(b"", last=True), last=True))

    async def _send_unchanged(self, checker: _Checker) -> None:
        await self._write(self._ahead[: self._ahead_passed])
        self._ahead = bytearray()
        while not self._end:
            data = await self._read_or_pause()
            if (passed := await checker.feed(data, last=bool(self._end))) is None:
                raise Unredactable("A secret turned up in a compressed download that had already begun.")
            await self._write(passed)

    async def _write(self, data: bytes | bytearray) -> None:
        if data:
            await self._client.send(h11.Data(data=bytes(data)))

    async def _send_messages(self, encoding: bytes) -> None:
        """gRPC's. Each keeps its length, or its prefix and the lengths within protobuf would be wrong."""
        for count in itertools.count(1):
            prefix = b""
            while len(prefix) < grpc.PREFIX_BYTES:
                if not (more := await self._read_at_most(grpc.PREFIX_BYTES - len(prefix))):
                    if prefix:
                        raise Unredactable("Its last gRPC message is cut short.")
                    return
                prefix += more
            await self._send_message(prefix, encoding)
            if not count % 64:
                await asyncio.sleep(0)

    async def _send_message(self, prefix: bytes, encoding: bytes) -> None:
        flags, left, output = prefix[0] & ~grpc.WEB_TRAILERS, int.from_bytes(prefix[1:]), bytearray(prefix)
        if flags not in (0, grpc.COMPRESSED):
            raise Unredactable("It is not a series of gRPC messages.")
        if flags and encoding not in (b"gzip", b"deflate"):
            raise Unredactable("Its grpc-encoding is neither gzip nor deflate.")
        checker = _Checker(encoding, self._swap) if flags else None
        redactor, data = Redactor(self._swap.patterns, keep_length=True), prefix
        while data:
            data = await self._read_at_most(left)
            if left and not data:
                raise Unredactable("Its last gRPC message is cut short.")
            left -= len(data)
            if not checker:
                output += redactor.feed(data, last=not left, more_soon=True) if data else b""
            elif (passed := await checker.feed(data, last=not data)) is None:
                raise Unredactable("A secret turned up in a compressed gRPC message.")
            else:
                output += passed
            if len(output) > WHOLE_MESSAGE_BYTES or not data:
                await self._write(output)
                output.clear()

    async def _read_at_most(self, count: int) -> bytes:
        while count and not self._ahead and not self._end:
            self._ahead += await self._read()
        data = bytes(self._ahead[:count])
        del self._ahead[:count]
        return data
