"""Tells a person's typing from what a browser sends while they only look, and follows pastes."""

import re

_REPORT = re.compile(rb"\x1b\[(?:[IO]|<(\d{1,3});\d{1,4};\d{1,4}[Mm]|M([ -\xff])[ -\xff]{2})")
_MOTION, _WHEEL = 32, 64
_LEGACY_OFFSET = 32
_PASTE_START, _PASTE_END = b"\x1b[200~", b"\x1b[201~"


def is_passive(data: bytes) -> bool:
    """Whether `data` holds only focus, mouse-motion and wheel reports, which must not wake a session."""
    position = 0
    while report := _REPORT.match(data, position):
        sgr_button, legacy_button = report.groups()
        if sgr_button or legacy_button:
            button = int(sgr_button) if sgr_button else legacy_button[0] - _LEGACY_OFFSET
            if not button & (_MOTION | _WHEEL):
                return False
        position = report.end()
    return position == len(data)


class PasteBracket:
    """Knows whether the input so far ends inside a bracketed paste."""

    def __init__(self) -> None:
        self._open = False
        # A marker can be split between two messages.
        self._tail = b""

    def follow(self, keys: bytes) -> None:
        recent = self._tail + keys
        start, end = recent.rfind(_PASTE_START), recent.rfind(_PASTE_END)
        if start != end:
            self._open = start > end
        self._tail = recent[1 - len(_PASTE_END) :]

    def close(self) -> bytes:
        """What must be typed to end the paste, if one is open."""
        was_open, self._open, self._tail = self._open, False, b""
        return _PASTE_END if was_open else b""
