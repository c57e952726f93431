"""An upload's files, as they arrive. Django's own parser would cut the folders from their names."""

import re
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import MultipartParseError

from sessions.core.errors import Invalid, TooLarge

CHUNK_BYTES = 256 * 1024
MAX_HEADER_BYTES = 16 * 1024
_NAME = re.compile(rb'filename="((?:[^"\\]|\\.)*)"')
_FILE_FIELD = re.compile(rb';\s*name=(?:"file"|file(?![^;\s]))')
# How httpx and browsers write what a quoted name cannot hold.
_ESCAPE = re.compile(rb'\\([\\"])|%(22|[01][0-9A-F])')


def gunzipped(chunks: Iterator[bytes], max_bytes: int) -> Iterator[bytes]:
    inflater, size = zlib.decompressobj(wbits=31), 0
    try:
        for chunk in chunks:
            while chunk:
                if inflater.eof:
                    inflater = zlib.decompressobj(wbits=31)
                data = inflater.decompress(chunk, CHUNK_BYTES)
                chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                if (size := size + len(data)) > max_bytes:
                    raise TooLarge("too_large", f"A file may have {max_bytes} bytes.")
                yield data
        yield inflater.flush()
    except zlib.error as error:
        raise Invalid("body", f"It is not gzip: {error}.") from None
    if not inflater.eof:
        raise Invalid("body", "The compressed data is cut short, so nothing was written.")


class Parts:
    """Gives each file's name and its chunks, which must be read to their end before the next."""

    def __init__(self, chunks: Iterator[bytes], boundary: str) -> None:
        self._chunks, self._headers = chunks, bytearray()
        # A name, then that file's bytes, then None.
        self._events: deque[str | bytes | None] = deque()
        self._finished = self._is_file = False
        callbacks: Any = {
            "on_header_value": self._on_header,
            "on_header_end": lambda: self._headers.extend(b"\n"),
            "on_headers_finished": self._on_headers,
            "on_part_data": lambda data, start, end: self._add(bytes(data[start:end])),
            "on_part_end": lambda: self._add(None),
            "on_end": lambda: setattr(self, "_finished", True),
        }
        if not 0 < len(boundary) <= 70:
            raise Invalid("Content-Type", "It must have a boundary of 1 to 70 characters.")
        self._parser = MultipartParser(boundary, callbacks)

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > MAX_HEADER_BYTES:
            raise Invalid("body", f"A part's headers may have {MAX_HEADER_BYTES} bytes.")

    def _on_headers(self) -> None:
        quoted = found[1] if (found := _NAME.search(self._headers)) else b""
        name = _ESCAPE.sub(lambda escape: escape[1] or bytes.fromhex(escape[2].decode()), quoted)
        # A form's other fields would otherwise be written over the file.
        self._is_file = bool(_FILE_FIELD.search(self._headers))
        self._add(name.decode(errors="replace"))
        self._headers.clear()

    def _add(self, event: str | bytes | None) -> None:
        if self._is_file:
            self._events.append(event)

    def _next(self) -> str | bytes | None:
        while not self._events and not self._finished:
            if (chunk := next(self._chunks, None)) is None:
                raise Invalid("body", "It ends in the middle of a file, which was not written.")
            try:
                self._parser.write(chunk)
            except MultipartParseError as error:
                raise Invalid("body", f"It is not multipart: {error}.") from None
        return self._events.popleft() if self._events else None

    def _content(self) -> Iterator[bytes]:
        while isinstance(data := self._next(), bytes):
            yield data

    def __iter__(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        while isinstance(name := self._next(), str):
            yield name, self._content()
