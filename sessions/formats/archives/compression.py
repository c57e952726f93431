"""Decompresses in pieces of bounded size, with bounded memory, and notices a missing end."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, Protocol

import zstandard

from sessions.formats.archives.entries import CHUNK_BYTES, Limits, OverLimit, damaged, size_text

Method = Literal["gzip", "deflate", "bzip2", "xz", "zstd"]

READ_BYTES = 64 * 1024
# zstandard cannot limit what one call gives, and four bytes can stand for 128 KiB.
ZSTD_STEP_BYTES = 256

_SIGNATURES: dict[Method, bytes] = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00",
    # pzstd starts with a frame that is to be skipped.
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _Zlib:
    def __init__(self, window_bits: int) -> None:
        self._inner = zlib.decompressobj(window_bits)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        out = self._inner.decompress(self._inner.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        self.needs_input = len(out) < max_length and not self._inner.unconsumed_tail
        return out


class _Zstd:
    def __init__(self, memory: int) -> None:
        self._inner = zstandard.ZstdDecompressor(max_window_size=memory).decompressobj()
        self._pending = memoryview(b"")
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        pending, out = memoryview(data) if data else self._pending, bytearray()
        while pending and len(out) < max_length and not self._inner.eof:
            out += self._inner.decompress(pending[:ZSTD_STEP_BYTES])
            pending = pending[ZSTD_STEP_BYTES:]
        self._pending, self.needs_input, self.eof = pending, not pending, self._inner.eof
        if self.eof:
            self.unused_data = self._inner.unused_data + bytes(pending)
        return bytes(out)


def _decompressor(method: Method, limits: Limits) -> _Decompressor:
    match method:
        case "gzip":
            return _Zlib(16 + zlib.MAX_WBITS)
        case "deflate":
            return _Zlib(-zlib.MAX_WBITS)
        case "bzip2":
            return bz2.BZ2Decompressor()
        case "xz":
            return lzma.LZMADecompressor(memlimit=limits.decompressor_bytes)
        case "zstd":
            return _Zstd(limits.decompressor_bytes)


def method_of(start: bytes) -> Method | None:
    return next((method for method, pattern in _SIGNATURES.items() if re.match(pattern, start)), None)


def decompressed(read: Callable[[int], bytes], method: Method, limits: Limits) -> Iterator[bytes]:
    """Use it inside `reporting_damage`. Parallel compressors write one stream after another."""
    data = read(READ_BYTES)
    while data:
        stream = _decompressor(method, limits)
        while not stream.eof:
            if stream.needs_input and not data and not (data := read(READ_BYTES)):
                raise EOFError
            try:
                out, data = stream.decompress(data, CHUNK_BYTES), b""
            except OSError as error:  # How bz2 reports bad data.
                raise EOFError from error
            if out:
                yield out
        # bsdtar pads what it writes to a pipe with zeros.
        data = stream.unused_data.lstrip(b"\0")
        while not data and (more := read(READ_BYTES)):
            data = more.lstrip(b"\0")


@contextmanager
def reporting_damage(entry: str | None, limits: Limits) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        if "memory" not in str(error).lower():
            raise damaged(entry) from None
        raise OverLimit(
            f"needs over {size_text(limits.decompressor_bytes)} of memory to unpack. "
            "Compress it with a smaller dictionary or window.",
            entry,
        ) from None
