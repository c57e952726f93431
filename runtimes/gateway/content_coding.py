"""The content codings that the gateway can read: gzip and deflate."""

import zlib
from collections.abc import Iterator

from runtimes.gateway.headers import Header, listed
from runtimes.gateway.pipes import READ_BYTES
from runtimes.gateway.redaction import Unredactable

_GZIP, _ZLIB, _RAW_DEFLATE = 16 + zlib.MAX_WBITS, zlib.MAX_WBITS, -zlib.MAX_WBITS
_FORMATS = {b"gzip": _GZIP, b"x-gzip": _GZIP, b"deflate": _ZLIB}
# Object stores repeat whatever the uploader put in Content-Encoding.
_UNCOMPRESSED = {b"identity", b"none", b"binary", b"utf-8", b"utf8", b"aws-chunked"}


def offer_readable(headers: list[Header]) -> list[Header]:
    """A request's headers, asking for nothing that would hide the response from the gateway."""
    # The middle of a compressed body cannot be read.
    ranged = bool(listed(headers, b"range"))
    headers = [header for header in headers if header[0].lower() != b"sec-websocket-extensions"]
    for name in (b"Accept-Encoding", b"grpc-accept-encoding"):
        if offers := listed(headers, name.lower()):
            readable = {b"identity", *_FORMATS}
            kept = [each for each in offers if not ranged and each.partition(b";")[0].strip() in readable]
            others = [header for header in headers if header[0].lower() != name.lower()]
            # Some gRPC servers take a space for part of a name.
            separator = b"," if name.startswith(b"grpc") else b", "
            headers = [*others, (name, separator.join(kept) or b"identity")]
    return headers


def coding_of(headers: list[Header]) -> bytes | None:
    codings = [coding for coding in listed(headers, b"content-encoding") if coding not in _UNCOMPRESSED]
    if len(codings) > 1 or not _FORMATS.keys() >= set(codings):
        raise Unredactable("Its Content-Encoding is neither gzip nor deflate.")
    return codings[0] if codings else None


class Decoder:
    def __init__(self, coding: bytes | None) -> None:
        self._format = _FORMATS[coding] if coding else None
        self._stream: zlib._Decompress | None = None

    @property
    def truncated(self) -> bool:
        return self._stream is not None and not self._stream.eof

    def decode(self, data: bytes) -> Iterator[bytes]:
        """In pieces of bounded size, since the data may expand a thousandfold."""
        if self._format is None:
            yield data
            return
        piece = b""
        while data or len(piece) == READ_BYTES:
            if self._stream is None or self._stream.eof:
                # gzip files may be joined end to end, and padded with zeros.
                if not (data := data.lstrip(b"\0") if self._stream else data):
                    return
                # Some servers send deflate without its zlib header.
                bare = self._format == _ZLIB and data[0] & 0x0F != zlib.DEFLATED
                self._stream = zlib.decompressobj(_RAW_DEFLATE if bare else self._format)
            try:
                piece = self._stream.decompress(data, READ_BYTES)
            except zlib.error:
                raise Unredactable("Its body does not match its Content-Encoding.") from None
            data = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            yield piece


class Encoder:
    """Writes the format without compressing: the data only has to reach a sandbox on this host."""

    def __init__(self, coding: bytes | None) -> None:
        self._stream = zlib.compressobj(0, wbits=_FORMATS[coding]) if coding else None

    def encode(self, data: bytes, *, last: bool = False) -> bytes:
        if self._stream is None or not (data or last):
            return data
        return self._stream.compress(data) + self._stream.flush(zlib.Z_FINISH if last else zlib.Z_SYNC_FLUSH)
