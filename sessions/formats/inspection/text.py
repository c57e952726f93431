"""Line ends and line numbers, and escapes for the characters that a reviewer could not see."""

import re
from typing import IO

from sessions.formats.encoding import Encoding

BIDI = r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
_INVISIBLE = (
    r"\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u115f\u1160"
    r"\u17b4\u17b5\u180b-\u180f\u200b-\u200d\u2028\u2029\u2060-\u206f\u3164\ud800-\udfff\ufe00-\ufe0f"
    r"\ufeff\uffa0\ufff0-\ufffb\U000110bd\U000110cd\U00013430-\U0001343f\U0001bca0-\U0001bca3"
    r"\U0001d173-\U0001d17a\U000e0000-\U000e0fff"
)
# Emoji, Persian and Indic words are spelled with joiners and selectors. In ASCII or in runs they hide data.
HIDDEN = re.compile(
    rf"[{BIDI}{_INVISIBLE}]"
    r"(?<![^\x00-\x7f\u200c\u200d][\u200c\u200d])"
    r"(?<![^\x00-\x7f\u200c\u200d\ufe0e\ufe0f][\ufe0e\ufe0f])"
    r"(?!(?<=[0-9#*]\ufe0f)\u20e3)"
)


def read_at(file: IO[bytes], offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(max(count, 0))


def encoding_note(encoding: Encoding, *, chosen: bool) -> str:
    if chosen:
        return f"Read as {encoding.name}, as you chose."
    if encoding.is_evident:
        return f"Read as {encoding.name}."
    return f"Read as {encoding.name}, a guess: the file is not UTF-8 and has no byte-order mark."


def line_end(text: str) -> str:
    """A lone CR ends lines only in a file with next to no LF. Elsewhere it overwrites one, so it is shown."""
    return "\r" if text.count("\r") > 2 * text.count("\n") and "\n" not in text.rstrip("\n") else "\n"


def with_newlines(text: str, end: str) -> str:
    text = text.replace("\r\n", "\n")
    return text.replace("\r", "\n") if end == "\r" else text


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def escaped(text: str) -> str:
    """Escape all but newline and tab. Unlike `safe_text` it drops no colours: a reviewer must see it all."""
    return HIDDEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int) -> str:
    text = escaped(text[: limit + 1]).replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= limit else text[: limit - 1] + "…"


def pluralize(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
