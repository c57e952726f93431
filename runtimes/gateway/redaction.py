"""Finds secrets in a stream of bytes, plain or escaped, and replaces them."""

import html.entities
import json
import re
import sys
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import NamedTuple

# A shorter value would be found by chance, in data that has nothing to do with it.
MIN_SECRET_BYTES = 8
# A secret that repeats itself, in data that does too, would take quadratic time on the node's event loop.
MAX_STEPS_PER_BYTE = 4
SPARE_STEPS = 10_000
# Each takes a table of spellings. Any further ones in a secret are matched only as they are.
MAX_DISTINCT_SYMBOLS = 64

# No escaper in ordinary use changes a letter or a digit.
_PIECE = re.compile(r"[0-9A-Za-z]+|.", re.DOTALL)
# How far the slower search goes past an anchor. A short anchor is often found by chance.
_WINDOW_BYTES = 1024
# The end of a match that the data stops in the middle of.
_UNFINISHED = sys.maxsize


class Unredactable(ConnectionError):
    """The data may hold a secret that cannot be taken out. The message says why."""


def _escapes(character: str) -> set[str]:
    """The ways to write a character in a URL, in JSON or a string literal, and in HTML."""
    code, utf16 = ord(character), character.encode("utf-16-be").hex(" ", 2).split()
    found = {character, json.dumps(character)[1:-1], f"&#{code};", f"&#{code:03};"}
    for case in (str.lower, str.upper):
        found.add("".join(case(f"%{byte:02x}") for byte in character.encode()))
        found.add("".join(f"\\u{case(unit)}" for unit in utf16))
        found.add(f"&#x{case(f'{code:x}')};")
        if code < 256:
            found.add(f"\\x{case(f'{code:02x}')}")
    found |= {f"&{name}" for name, text in html.entities.html5.items() if text == character and ";" in name}
    return found | {"/": {"\\/"}, "'": {"\\'"}, " ": {"+"}}.get(character, set())


# What a second escaper does to the first one's punctuation, as with JSON in JSON or a URL in a URL.
_SECOND_ESCAPERS = [
    str.maketrans(table)
    for table in (
        {"\\": "\\\\", '"': '\\"'},
        {"\\": "\\\\", '"': '\\"', "/": "\\/"},
        {"&": "\\u0026"},
        {"&": "&amp;", '"': "&quot;", "'": "&#x27;"},
        {"&": "&amp;", '"': "&#34;", "'": "&#39;"},
        {character: f"%{ord(character):02X}" for character in "%\\\"'/&#;+"},
    )
]


@lru_cache(1024)
def _spellings(character: str) -> dict[bytes, bool]:
    """Every prefix of every way to write the character, and whether that prefix is a whole one."""
    # Many servers read a header's UTF-8 as Latin-1.
    misread = character.encode().decode("latin-1")
    texts = _escapes(character) | {misread, json.dumps(misread)[1:-1]}
    if ord(character) < 256:
        texts |= {text.translate(table) for text in texts for table in _SECOND_ESCAPERS}
    whole = {text.encode() for text in texts}
    return {text[:end]: text[:end] in whole for text in whole for end in range(1, len(text) + 1)}


class Pattern:
    """A secret, and what to show in its place."""

    def __init__(self, secret: bytes, replacement: bytes) -> None:
        self.replacement = replacement
        text = secret.decode(errors="replace")
        symbols = sorted({c for c in text if not c.encode().isalnum()})[:MAX_DISTINCT_SYMBOLS]
        spellings = {symbol: _spellings(symbol) for symbol in symbols}
        longest = {symbol: max(map(len, table)) for symbol, table in spellings.items()}
        parts = _PIECE.findall(text)
        self.pieces: list[bytes | dict[bytes, bool]] = [
            spellings.get(part) or part.encode() for part in parts
        ]
        self.max_bytes = sum(longest.get(part) or len(part.encode()) for part in parts)
        # Every spelling holds this, so one fast search clears most data.
        self.anchor = max((piece for piece in self.pieces if isinstance(piece, bytes)), key=len, default=b"")
        # Where a match could start: the first few characters, up to an escape or the end of the data.
        start = b""
        for index, character in reversed(list(enumerate(text[:MIN_SECRET_BYTES]))):
            plain = character.encode()
            choices = [re.escape(plain[:1]) + (start if len(plain) == 1 else b"")]
            choices += [] if plain.isalnum() else [rb"[%&+\\\xc3]"]
            choices += [rb"\Z"] if index else []
            start = b"(?:%s)" % b"|".join(choices)
        self.start = re.compile(start)


class _Match(NamedTuple):
    start: int
    end: int
    pattern: Pattern


class Redactor:
    """Redacts one stream. The output does not depend on how the input is split.

    `patterns` is asked at each piece, since a token may be renewed while the stream runs.
    With `keep_length`, each replacement is cut, or padded with `*`, to the length of what it replaces.
    """

    def __init__(self, patterns: Callable[[], Collection[Pattern]], *, keep_length: bool = False) -> None:
        self._patterns, self._keep_length = patterns, keep_length
        self._held, self._steps_left = b"", 0
        self.found = False

    def feed(self, data: bytes, *, last: bool = False, more_soon: bool = False) -> bytes:
        """What may go on now: all but a tail that could begin a secret.

        Where the output stops would tell a sandbox that can choose the data whether it has guessed the start
        of a secret, and so give it away byte by byte. `more_soon` holds the end of the line, whatever it is.
        """
        data, self._held = self._held + data, b""
        patterns = self._patterns()
        self._steps_left = SPARE_STEPS + MAX_STEPS_PER_BYTE * len(data)
        matches = [match for pattern in patterns if (match := self._search(pattern, data, 0, last))]
        output, done, stop = [], 0, len(data)
        if more_soon and not last:
            stop = max(0, stop - max((pattern.max_bytes for pattern in patterns), default=0))
            stop = max(stop, data.rfind(b"\n", stop) + 1, data.rfind(b"\r", stop) + 1)
        while matches:
            start, end, pattern = min(matches, key=lambda match: (match.start, -match.end))
            if end == _UNFINISHED:
                stop = min(stop, start)
                break
            output.append(data[done:start])
            shown = pattern.replacement
            output.append(shown[: end - start].ljust(end - start, b"*") if self._keep_length else shown)
            self.found, done = True, end
            later = (m if m.start >= done else self._search(m.pattern, data, done, last) for m in matches)
            matches = [match for match in later if match]
        self._held = data[max(done, stop) :]
        return b"".join([*output, data[done:stop]])

    def _search(self, pattern: Pattern, data: bytes, at: int, last: bool) -> _Match | None:
        while at < len(data):
            anchor = data.find(pattern.anchor, at)
            anchor = len(data) if anchor < 0 else anchor
            at, stop = max(at, anchor - pattern.max_bytes), anchor + _WINDOW_BYTES
            while candidate := pattern.start.search(data, at, stop):
                if end := self._match_end(pattern, data, candidate.start(), last):
                    return _Match(candidate.start(), end, pattern)
                at = candidate.start() + 1
            at = stop
        return None

    def _match_end(self, pattern: Pattern, data: bytes, start: int, last: bool) -> int | None:
        # Several, because `%25` is both one escaped character and three plain ones.
        ends = {start}
        for piece in pattern.pieces:
            self._steps_left -= len(ends)
            if self._steps_left < 0:
                raise Unredactable("It repeats parts of a secret too often to be searched.")
            starts, ends = ends, set()
            for at in starts:
                if isinstance(piece, bytes):
                    if data.startswith(piece, at):
                        ends.add(at + len(piece))
                    elif not last and len(data) - at < len(piece) and piece.startswith(data[at:]):
                        return _UNFINISHED
                    continue
                end = at
                while end < len(data) and (whole := piece.get(data[at : end + 1])) is not None:
                    end += 1
                    if whole:
                        ends.add(end)
                if not last and end == len(data) and _can_grow(data[at:], piece):
                    return _UNFINISHED
            if not ends:
                return None
        return max(ends)


def _can_grow(prefix: bytes, spellings: dict[bytes, bool]) -> bool:
    return not spellings.get(prefix) or any(other[:-1] == prefix for other in spellings)


def redact(data: bytes, patterns: Collection[Pattern], *, keep_length: bool = False) -> bytes:
    return Redactor(lambda: patterns, keep_length=keep_length).feed(data, last=True)
