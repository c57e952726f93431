"""Tells text from binary, chooses its encoding, and shows what is invisible in it."""

import codecs
import re
from dataclasses import dataclass
from typing import IO

MIB = 1024 * 1024
# Findings, previews and diffs all read at least this much, so they agree on what a file is.
SAMPLE_BYTES = MIB

BIDI = r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
_UNSEEN = (
    r"\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2\u115f\u1160"
    r"\u17b4\u17b5\u180b-\u180f\u200b-\u200d\u2028\u2029\u2060-\u206f\u3164\ud800-\udfff\ufe00-\ufe0f"
    r"\ufeff\uffa0\ufff0-\ufffb\U000110bd\U000110cd\U00013430-\U0001343f\U0001bca0-\U0001bca3"
    r"\U0001d173-\U0001d17a\U000e0000-\U000e0fff"
)
# Emoji, Persian and Indic words are spelled with joiners and selectors. In ASCII or in runs they hide data.
HIDDEN = re.compile(
    rf"[{BIDI}{_UNSEEN}]"
    r"(?<![^\x00-\x7f\u200c\u200d][\u200c\u200d])"
    r"(?<![^\x00-\x7f\u200c\u200d\ufe0e\ufe0f][\ufe0e\ufe0f])"
    r"(?!(?<=[0-9#*]\ufe0f)\u20e3)"
)
_BINARY_BYTES = bytes([*range(0x07), *range(0x0E, 0x1B), *range(0x1C, 0x20)])
_ASCII_BYTES = bytes(range(0x80))
_CYRILLIC_WORD = re.compile(rb"[\xc0-\xff]{3,}")


@dataclass(frozen=True)
class Encoding:
    name: str
    codec: str
    mark: bytes = b""
    unit: int = 1
    guessed: bool = False

    def decode(self, data: bytes) -> str:
        return data.decode(self.codec, "backslashreplace")

    def decode_start(self, data: bytes, *, whole: bool) -> str:
        """The text of a file's first bytes, without the mark or a character that the end cuts in two."""
        decoder = codecs.getincrementaldecoder(self.codec)("backslashreplace")
        return decoder.decode(data[len(self.mark) :], whole)

    @property
    def note(self) -> str:
        if self.guessed:
            return f"Read as {self.name}, a guess: the file is not UTF-8 and does not name its encoding."
        return f"Read as {self.name}."


UTF8 = Encoding("UTF-8", "utf-8")
_MARKED = [
    Encoding(f"{codec.upper()} with a byte-order mark", codec, "\ufeff".encode(codec), unit)
    for codec, unit in [("utf-8", 1), ("utf-32le", 4), ("utf-32be", 4), ("utf-16le", 2), ("utf-16be", 2)]
]


def read_at(file: IO[bytes], offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(max(count, 0))


def encoding_of(data: bytes) -> Encoding | None:
    """The encoding of a file that starts with these bytes, or None if it is binary."""
    data = data[:SAMPLE_BYTES]
    for encoding in _MARKED:
        if data.startswith(encoding.mark):
            return encoding if encoding.unit == 1 or _reads_as(data, encoding) else None
    controls = len(data) - len(data.translate(None, _BINARY_BYTES))
    if b"\0" in data and (wide := _unmarked_utf16(data)):
        return wide
    if controls > 2 + len(data) // 100 or controls * 4 > len(data):
        return None
    if data.isascii():
        return UTF8
    text, used = codecs.utf_8_decode(data, "ignore", len(data) < SAMPLE_BYTES)
    valid = len(text.encode()) - len(text.encode("ascii", "ignore"))
    high = len(data[:used].translate(None, _ASCII_BYTES))
    if valid * 4 >= high * 3:
        return UTF8
    if controls:
        return None
    if sum(map(len, _CYRILLIC_WORD.findall(data))) * 2 > high:
        return Encoding("Windows-1251", "cp1251", guessed=True)
    return Encoding("Windows-1252", "cp1252", guessed=True)


def _unmarked_utf16(data: bytes) -> Encoding | None:
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) * 8 < len(data) or min(even, odd) * 4 > max(even, odd):
        return None
    codec = "utf-16le" if odd > even else "utf-16be"
    encoding = Encoding(codec.upper(), codec, unit=2, guessed=True)
    return encoding if _reads_as(data, encoding) else None


def _reads_as(data: bytes, encoding: Encoding) -> bool:
    try:
        narrow = codecs.getincrementaldecoder(encoding.codec)().decode(data).encode()
    except UnicodeError:
        return False
    return len(narrow) - len(narrow.translate(None, _BINARY_BYTES)) <= 2 + len(narrow) // 100


def line_end(text: str) -> str:
    """A lone CR ends lines only in a file with next to no LF. Elsewhere it overwrites one, so it is shown."""
    return "\r" if text.count("\r") > 2 * text.count("\n") and "\n" not in text.rstrip("\n") else "\n"


def with_newlines(text: str, end: str) -> str:
    text = text.replace("\r\n", "\n")
    return text.replace("\r", "\n") if end == "\r" else text


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def shown(text: str) -> str:
    """Escape all but newline and tab. Unlike `safe_text` it drops no colours: a reviewer must see it all."""
    return HIDDEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int) -> str:
    text = shown(text[: limit + 1]).replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= limit else text[: limit - 1] + "…"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
