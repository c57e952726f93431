"""Forwards a response from a credential's host without the secrets in its body.

Replacing a secret changes the body's length and its compressed bytes, yet the head goes first.
So the gateway reads ahead a little before it chooses how to send the rest.
"""

import asyncio
import re
from http import HTTPStatus

import h11

from runtimes.base.sizes import MIB
from runtimes.gateway.content_coding import Decoder, Encoder, coding_of
from runtimes.gateway.headers import SecretSwap, listed
from runtimes.gateway.http_connection import HttpConnection
from runtimes.gateway.redaction import Redactor, Unredactable

READ_AHEAD_BYTES = MIB
READ_AHEAD_SECONDS = 1.0
# For compressed text with no length, which may be a stream that someone is watching.
STREAM_READ_AHEAD_SECONDS = 0.1
# The end of an unfinished line waits this long for more: see Redactor.feed.
PAUSE_SECONDS = 1.0
STREAM_PAUSE_SECONDS = 0.05

_TEXT = re.compile(rb"text/|[^;]*(json|xml|javascript|yaml)")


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


class RedactedResponse:
    def __init__(self, server: HttpConnection, client: HttpConnection, swap: SecretSwap) -> None:
        self._server, self._client, self._swap = server, client, swap
        self._end: h11.EndOfMessage | None = None
        # What was read ahead, and how much of it the checker has passed.
        self._ahead, self._ahead_passed = bytearray(), 0
        self._pause_seconds, self._paused = PAUSE_SECONDS, False

    async def forward(self, request: h11.Request, head: h11.Response) -> None:
        """`head` has been redacted. Raises Unredactable, before or after sending it."""
        fields, status = list(head.headers.raw_items()), head.status_code
        length = [] if listed(fields, b"transfer-encoding") else listed(fields, b"content-length")
        if request.method == b"HEAD" or status in (204, 304) or length == [b"0"]:
            await self._client.send(head)
            await self._server.forward_body_to(self._client)
            return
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
        may_reframe = not partial and (events or status >= 400 or (not length and bool(decoded)))

        if events or not length:
            self._pause_seconds = STREAM_PAUSE_SECONDS
        checker, found = _Checker(coding, self._swap), False
        if not events and (coding or (length and not partial)):
            seconds = STREAM_READ_AHEAD_SECONDS if may_reframe and not length else READ_AHEAD_SECONDS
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
        await self._send_trailers()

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

    async def _send_trailers(self) -> None:
        assert self._end
        takes_them = self._client.http.their_http_version == b"1.1"
        trailers = self._swap.redact(list(self._end.headers.raw_items())) if takes_them else []
        await self._client.send(h11.EndOfMessage(headers=trailers))
