"""Bounded, checksummed frames that can be found again after either end was cut off in mid-write."""

import enum
import json
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

MAX_PAYLOAD_BYTES = 256 * 1024
CHUNK_BYTES = 64 * 1024

_MAGIC = b"\xf5STK"
_FIELDS = struct.Struct(">4sQBBIQII")  # magic, epoch, kind, lane, stream, offset, length, payload CRC
_HEADER_BYTES = _FIELDS.size + 4  # and the CRC of those

# A host that was killed may have left half a frame. Without this, that frame would swallow the next HELLO.
PADDING = bytes(_HEADER_BYTES + MAX_PAYLOAD_BYTES)


class Kind(enum.IntEnum):
    HELLO = 1  # Host: begins an epoch.
    WELCOME = 2  # Guest: its version, and the streams that it still has.
    PING = 3
    PONG = 4
    OPEN = 5  # Begins a stream. The host's have odd numbers, and the guest's even.
    DATA = 6  # A lane's bytes, from `offset`.
    ACK = 7  # A lane's bytes before `offset` are dealt with.
    END = 8  # A lane has no more bytes.
    MESSAGE = 9  # About a stream, or about the sandbox on stream 0.
    RESULT = 10  # Guest: how a stream ended.
    CLOSE = 11  # Host: stop the stream and forget it.


class Frame(NamedTuple):
    epoch: int
    kind: int
    stream: int = 0
    lane: int = 0
    offset: int = 0
    payload: bytes = b""


class ProtocolError(Exception):
    """The other end broke the protocol."""


class TooLarge(ValueError):
    """A payload does not fit in one frame."""


def encode(frame: Frame) -> bytes:
    epoch, kind, stream, lane, offset, payload = frame
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise TooLarge(f"{len(payload)} bytes is past the limit of {MAX_PAYLOAD_BYTES}")
    fields = _FIELDS.pack(_MAGIC, epoch, kind, lane, stream, offset, len(payload), zlib.crc32(payload))
    return fields + zlib.crc32(fields).to_bytes(4, "big") + payload


def pack(message: dict[str, Any], *, keep_surrogates: bool = False) -> bytes:
    """A lone surrogate becomes a JSON escape if it is kept, and otherwise a question mark."""
    text = json.dumps(message, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace" if keep_surrogates else "replace")


def unpack(payload: bytes) -> dict[str, Any]:
    try:
        message = json.loads(payload.decode())
    except (ValueError, RecursionError):
        raise ProtocolError("a message that is not JSON") from None
    if not isinstance(message, dict):
        raise ProtocolError("a message that is not a JSON object")
    return message


class Decoder:
    """Finds frames in a byte stream, and counts the bytes that belong to none.

    The host gives its epoch, a random number. It may start reading in the middle of a payload, where a
    workload's output could otherwise pass for a frame.
    """

    def __init__(self, epoch: int | None = None) -> None:
        self._marker = _MAGIC if epoch is None else _MAGIC + epoch.to_bytes(8, "big")
        self._buffer = bytearray()
        self.skipped = 0

    def feed(self, data: bytes) -> Iterator[Frame]:
        buffer = self._buffer
        buffer += data
        while self._find_header():
            _, epoch, kind, lane, stream, offset, length, checksum = _FIELDS.unpack_from(buffer)
            sound = (
                zlib.crc32(buffer[: _FIELDS.size]).to_bytes(4, "big") == buffer[_FIELDS.size : _HEADER_BYTES]
            )
            if not sound or length > MAX_PAYLOAD_BYTES:
                self._skip(1)
                continue
            end = _HEADER_BYTES + length
            if len(buffer) < end:
                return
            payload = bytes(buffer[_HEADER_BYTES:end])
            if zlib.crc32(payload) != checksum:
                # Skip it whole: searching a torn payload could find a frame in someone's data.
                self._skip(end)
                continue
            del buffer[:end]
            yield Frame(epoch, kind, stream, lane, offset, payload)

    def _find_header(self) -> bool:
        buffer, marker = self._buffer, self._marker
        start = buffer.find(marker)
        if start < 0:
            start = max(0, len(buffer) - len(marker) + 1)
            while start < len(buffer) and not marker.startswith(buffer[start:]):
                start += 1
        self._skip(start)
        return len(buffer) >= _HEADER_BYTES

    def _skip(self, count: int) -> None:
        del self._buffer[:count]
        self.skipped += count
