"""Turns the records of an execution, which a hostile sandbox wrote, into bounded and inert results."""

import base64
import io
import re
import time
from contextlib import suppress

import msgspec
from msgspec import Struct

from runtimes.base.sizes import MIB
from runtimes.terminal.safe_text import head_and_tail, safe_text
from sessions.formats.inspection import rendering

MAX_RESULTS = 100
MAX_RECORDS = 2 * MAX_RESULTS
MAX_TOTAL_BYTES, MAX_RECORDS_BYTES = 12 * MIB, 16 * MIB
MAX_TEXT_BYTES, MAX_TRACEBACK_BYTES, MAX_NAME_BYTES = 128 * 1024, 32 * 1024, 200
MAX_HTML_BYTES = MIB
# For all of an execution's images and HTML together.
MAX_RENDER_SECONDS = 30

WITHHELD = (
    "[An image was withheld, since this tenant's exports are reviewed. Save it in /output and publish it.]"
)
UNREADABLE = "[An image was left out: it is damaged or too large, or took too long to decode.]"
REMOVED = "[An image was removed from the HTML.]"

_PICTURE = re.compile("<(?:img|svg)", re.IGNORECASE)


class Result(Struct):
    text: str
    html: str | None = None
    # In base64.
    png: str | None = None
    # The cell's value, as opposed to something that it displayed.
    main: bool = False

    def without_image(self, why: str) -> "Result":
        return Result(f"{self.text}\n{why}".lstrip("\n"), self.html, None, self.main)


class Error(Struct):
    name: str
    value: str
    traceback: str


class Rendered(Struct):
    """Field names are stored keys."""

    results: list[Result] = []
    error: Error | None = None
    execution_count: int | None = None
    began: bool = False
    ended: bool = False
    # It got a new kernel in place of one that was lost.
    reset: bool = False
    incomplete: bool = False


class _Record(Struct, forbid_unknown_fields=True):
    pass


class _Began(_Record, tag="began"):
    reset: bool


class _Result(_Record, tag="result"):
    main: bool
    text: str
    html: str
    image: str


class _Error(_Record, tag="error"):
    name: str
    value: str
    traceback: str


class _Ended(_Record, tag="ended"):
    count: int | None


_DECODER = msgspec.json.Decoder(_Began | _Result | _Error | _Ended)


def _text(text: str, max_bytes: int) -> str:
    data, half = text.encode(), max_bytes // 2
    if len(data) <= max_bytes:
        return safe_text(data)
    return head_and_tail(data[:half], len(data) - 2 * half, data[-half:])


class Renderer:
    def __init__(self, max_bytes: int = MAX_TOTAL_BYTES) -> None:
        self.rendered = Rendered()
        self._decoded = self._waited_in_vain = False
        self._room, self._seconds_left = max_bytes, float(MAX_RENDER_SECONDS)
        self._records = 0
        self._partial = bytearray()

    @property
    def worth_keeping(self) -> bool:
        """It has run a decoder, and none timed out, as they do when the host is busy."""
        return self._decoded and not self._waited_in_vain

    def feed(self, data: bytes) -> list[Result | Error]:
        """Takes the records in any pieces, and returns what these complete."""
        *ends, rest = data.split(b"\n", max(0, MAX_RECORDS - self._records))
        made = []
        for end in ends:
            line, self._partial = self._partial + end, bytearray()
            self._records += 1
            if item := self._take(line):
                made.append(item)
        if self._records >= MAX_RECORDS or len(self._partial) + len(rest) > MAX_RECORDS_BYTES:
            self.rendered.incomplete, self._partial = True, bytearray()
        else:
            self._partial += rest
        return made

    def finish(self) -> Rendered:
        self.rendered.incomplete |= bool(self._partial)
        return self.rendered

    def _take(self, line: bytearray) -> Result | Error | None:
        rendered, record = self.rendered, None
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            record = _DECODER.decode(line.removeprefix(b"\x1e"))
        match record:
            case _Began():
                rendered.began, rendered.reset = True, record.reset
            case _Ended(count) if count is None or 0 <= count < 2**31:
                rendered.ended, rendered.execution_count = True, count
            case _Error(name, value, traceback):
                texts = (_text(text, MAX_TRACEBACK_BYTES) for text in (value, traceback))
                rendered.error = Error(_text(name, MAX_NAME_BYTES), *texts)
                return rendered.error
            case _Result() if len(rendered.results) < MAX_RESULTS and (result := self._result(record)):
                rendered.results.append(result)
                return result
            case _:
                rendered.incomplete = True
        return None

    def _fits(self, text: str) -> bool:
        if fits := (size := len(text.encode())) <= self._room:
            self._room -= size
        self.rendered.incomplete |= not fits
        return fits

    def _result(self, record: _Result) -> Result | None:
        result, started = Result(_text(record.text, MAX_TEXT_BYTES), main=record.main), time.monotonic()
        if not self._fits(result.text):
            return None
        self._decoded |= bool(record.html or record.image)
        if record.html:
            result.html = self._html(record.html.encode())
        if record.image:
            result.png = self._png(record.image)
        self._seconds_left -= (seconds := time.monotonic() - started)
        self._waited_in_vain |= seconds >= rendering.MAX_SECONDS and not (result.png or result.html)
        if _PICTURE.search(record.html):
            result.text += f"\n{REMOVED}"
        return result.without_image(UNREADABLE) if record.image and not result.png else result

    def _html(self, data: bytes) -> str | None:
        if len(data) > MAX_HTML_BYTES or self._seconds_left <= 0:
            self.rendered.incomplete = True
            return None
        # Afterwards, since the parser turns character references into controls.
        html = safe_text(rendering.sanitize_html(data)).strip()
        return html if html and self._fits(html) else None

    def _png(self, encoded: str) -> str | None:
        png = None
        with suppress(ValueError):
            if self._seconds_left > 0:
                png = rendering.render_image(io.BytesIO(base64.b64decode(encoded)))
        text = base64.b64encode(png or b"").decode()
        return text if text and self._fits(text) else None
