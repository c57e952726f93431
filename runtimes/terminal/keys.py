"""Tells a person's typing from what a browser sends while they only look."""

import re

_REPORT = re.compile(rb"\x1b\[(?:[IO]|<(\d{1,3});\d{1,4};\d{1,4}[Mm]|M([ -\xff])[ -\xff]{2})")
_MOTION, _WHEEL = 32, 64
_LEGACY_OFFSET = 32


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
