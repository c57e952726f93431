"""Turns untrusted bytes into text that is inert in a terminal, a page or a log."""

import codecs
import re
import unicodedata

# `tput sgr0` puts a character-set reset before a colour, and grep and gcc put an erase after one.
_COLOR = re.compile(r"(?:\x1b\(B)?\x1b\[[0-9;:]{0,64}m(?:\x1b\[K)?")
_UNDECIDED_END = re.compile(r"(?:\r|\x1b\(|\x1b\(B|(?:\x1b\(B)?\x1b(?:\[[0-9;:]{0,64}(?:m(?:\x1b\[?)?)?)?)\Z")
MAX_HELD_BYTES = 72

_CONTROLS = [
    *range(0x09),
    *range(0x0B, 0x20),
    *range(0x7F, 0xA0),
    *(0x061C, 0x200E, 0x200F),
    *range(0x2028, 0x202F),
    *range(0x2066, 0x206A),
]
_ANY_CONTROL = re.compile(f"[{''.join(map(chr, _CONTROLS))}]")
_CUT_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")
_UNSEEN_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"  # Persian, Indic scripts and emoji are spelled with these.


def _escape(character: str) -> str:
    return character.encode("unicode_escape").decode()


_ESCAPES = {code: _escape(chr(code)) for code in _CONTROLS}


def _clean(text: str) -> str:
    text = _COLOR.sub("", text.replace("\r\n", "\n"))
    return text.translate(_ESCAPES) if _ANY_CONTROL.search(text) else text


def safe_text(data: bytes) -> str:
    """Remove colours, turn CRLF into a newline, and show all controls but newline and tab as escapes."""
    return _clean(data.decode(errors="replace"))


class SafeText:
    """`safe_text` for a stream. Its only state is the held bytes, so a fresh one can resume before them."""

    def __init__(self) -> None:
        self._held = b""

    @property
    def held(self) -> int:
        return len(self._held)

    def feed(self, data: bytes) -> str:
        data = self._held + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        if used == len(data) and (undecided := _UNDECIDED_END.search(text[-MAX_HELD_BYTES:])):
            used -= len(undecided[0])
            text = text.removesuffix(undecided[0])
        self._held = data[used:]
        return _clean(text)

    def finish(self) -> str:
        held, self._held = self._held, b""
        return safe_text(held)


def head_and_tail(head: bytes, dropped_bytes: int, tail: bytes) -> str:
    """The two ends of a long output, around a line that counts what is left out."""
    if not dropped_bytes:
        return safe_text(head + tail)
    stream = SafeText()
    start = stream.feed(head)
    cut = _CUT_CHARACTER.match(tail)
    assert cut
    left_out = stream.held + dropped_bytes + cut.end()
    if start and not start.endswith("\n"):
        start += "\n"
    unit = "byte" if left_out == 1 else "bytes"
    return f"{start}[... {left_out} {unit} left out ...]\n{safe_text(tail[cut.end() :])}"


def label(text: str) -> str:
    """One line, such as a file name, with every control and invisible character shown as an escape."""
    if text.isprintable():
        return text
    return "".join(
        _escape(character)
        if unicodedata.category(character) in _UNSEEN_CATEGORIES and character not in _JOINERS
        else character
        for character in text
    )
