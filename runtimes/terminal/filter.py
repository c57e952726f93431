"""Parses a program's output into text and whole sequences, and keeps what the allow-list passes.

Output always ends between characters and between sequences, so it can be cut at any chunk.
"""

import codecs
import json
import re
import unicodedata
from dataclasses import dataclass, field

from runtimes.terminal.sequences import (
    ALREADY_SAFE,
    Blocked,
    Costly,
    Query,
    Verdict,
    classify_csi,
    classify_escape,
    classify_string,
    is_bulk_string,
)

MAX_SEQUENCE_CHARS = 256
MAX_STRING_CHARS = 4096
MAX_BULK_STRING_CHARS = 1024 * 1024
# A two-byte reset rewrites the whole screen, so one chunk of them would stall every tenant for a second.
MAX_COSTLY_CELLS_PER_CHUNK = 100_000_000

_BIDI = "\u202a-\u202e\u2066-\u2069"
_SAFE_RUN = re.compile(rf"(?:[^\x00-\x06\x10-\x1f\x7f-\x9f{_BIDI}]++|{ALREADY_SAFE})++")
_UNSAFE_RUN = re.compile(rf"([\x80-\x9f]+)|([{_BIDI}]+)|[\x00-\x06\x10-\x1a\x1c-\x1f\x7f]+")
# Terminals obey a control in the middle of a sequence and carry on; CAN, SUB and ESC abort it.
_INNER = r"\x00-\x17\x19\x1c-\x1f\x7f"
_SEQUENCE = re.compile(
    rf"\x1b(?:(?P<csi>[{_INNER}]{{0,16}}+\[[ -?{_INNER}]{{0,{MAX_SEQUENCE_CHARS}}}+)"
    rf"|[ -/{_INNER}]{{0,16}}+)(?P<final>(?(csi)[@-~]|[0-~]))?"
)
_REST_OF_CSI = re.compile(r"[ -?]*+([@-~])?")
_INNER_CONTROLS = re.compile(f"[{_INNER}]")
_ALLOWED_CONTROLS = re.compile(r"[\x07-\x0f]")
# A line break ends a string too, or one that is never closed would hide all later output.
_OSC_BODY = re.compile(r"[^\x07\n\r\x18\x1a\x1b\x9c]*+")
_STRING_BODY = re.compile(r"[^\n\r\x18\x1a\x1b\x9c]*+")
_TMUX_BODY = re.compile(r"(?:[^\n\r\x18\x1a\x1b\x9c]++|\x1b\x1b)*+")
_CONTROLS = re.compile(rf"[\x00-\x1f\x7f-\x9f{_BIDI}]")
# An unassigned code point (Cn) may be a combining mark in the browser's newer Unicode.
_ZERO_WIDTH_CATEGORIES = ("Cc", "Cf", "Cn", "Cs", "Me", "Mn", "Zl", "Zp")
_JOINING_HANGUL = re.compile("[\u115f-\u11ff\u3164\ud7b0-\ud7ff\uffa0]")


def takes_a_cell(character: str) -> bool:
    return unicodedata.category(character) not in _ZERO_WIDTH_CATEGORIES and not _JOINING_HANGUL.match(
        character
    )


def without_controls(line: str) -> str:
    return _CONTROLS.sub("\ufffd", line)


@dataclass
class Filtered:
    parts: list[bytes | Query] = field(default_factory=list)
    blocked: list[str] = field(default_factory=list)

    @property
    def output(self) -> bytes:
        return b"".join(part for part in self.parts if isinstance(part, bytes))


class Filter:
    def __init__(self, cols: int, rows: int) -> None:
        self.cols, self.rows = cols, rows
        self._partial_character = b""
        self._partial_sequence = ""
        self._in_overlong_csi = False
        self._string = ""  # The start of the string being swallowed, from its introducer.
        self._string_chars = 0
        self._last_character = " "
        self._result = Filtered()
        self._passed: list[str] = []
        self._costly_cells = 0

    def feed(self, raw: bytes) -> Filtered:
        data = self._partial_character + raw
        decoded, used = codecs.utf_8_decode(data, "replace", False)
        self._partial_character = data[used:]
        text, self._partial_sequence = self._partial_sequence + decoded, ""
        self._costly_cells = 0
        position = 0
        while position < len(text):
            if self._string:
                position = self._swallow_string(text, position)
            elif self._in_overlong_csi:
                position = self._swallow_csi(text, position)
            elif text[position] != "\x1b" and (unsafe := _UNSAFE_RUN.match(text, position)):
                self._replace(unsafe)
                position = unsafe.end()
            elif safe := _SAFE_RUN.match(text, position):
                self._pass(safe[0])
                position = safe.end()
            else:
                position = self._read_sequence(text, position)
        self._flush()
        result, self._result = self._result, Filtered()
        return result

    def save(self) -> bytes:
        """Where the parser stands, for `restore`. Empty between sequences, and never a string's payload."""
        state = [
            self._partial_character.hex(),
            self._partial_sequence.encode().hex(),
            self._in_overlong_csi,
            self._string[:1],
        ]
        return json.dumps(state).encode() if any(state) else b""

    def restore(self, saved: bytes) -> None:
        if saved:
            character, sequence, self._in_overlong_csi, introducer = json.loads(saved)
            self._partial_character = bytes.fromhex(character)
            self._partial_sequence = bytes.fromhex(sequence).decode()
            # Without the filler, the rest of the payload could be read as the start of a query.
            self._string = introducer and introducer + "~"

    def _replace(self, unsafe: re.Match[str]) -> None:
        if unsafe.lastindex:
            self._block(Blocked.C1_CONTROL if unsafe[1] else Blocked.BIDI_CONTROL)
            self._pass("\ufffd" * len(unsafe[0]))

    def _read_sequence(self, text: str, position: int) -> int:
        sequence = _SEQUENCE.match(text, position)
        assert sequence, "Every character but ESC belongs to a safe or an unsafe run."
        if not sequence["final"] and sequence.end() == len(text):
            self._partial_sequence = sequence[0]
            return len(text)
        body = sequence[0][1:]
        if not body.isprintable():
            self._apply(_ALLOWED_CONTROLS.findall(body))
            body = _INNER_CONTROLS.sub("", body)
        if not sequence["final"]:
            self._in_overlong_csi = bool(sequence["csi"])
        elif sequence["csi"]:
            # xterm.js repeats a whole cluster, and a cluster of combining marks has no bound.
            if body[-1] != "b" or takes_a_cell(self._last_character):
                self._apply(classify_csi(body[1:], self.cols, self.rows))
        elif body in ("]", "P", "X", "^", "_"):
            self._string, self._string_chars = body, 0
        else:
            self._apply(classify_escape(body))
        return sequence.end()

    def _swallow_csi(self, text: str, position: int) -> int:
        rest = _REST_OF_CSI.match(text, position)
        assert rest
        self._in_overlong_csi = not rest[1] and rest.end() == len(text)
        return rest.end()

    def _swallow_string(self, text: str, position: int) -> int:
        start = self._string[:32] + text[position : position + 32]
        limit = MAX_BULK_STRING_CHARS if is_bulk_string(start[:32]) else MAX_STRING_CHARS
        wrapped = start.startswith("Ptmux;")
        pattern = _TMUX_BODY if wrapped else _OSC_BODY if start[0] == "]" else _STRING_BODY
        body = pattern.match(text, position, position + limit - self._string_chars)
        assert body
        end = body.end()
        self._string += body[0][: MAX_STRING_CHARS - len(self._string)]
        self._string_chars += end - position
        if end == len(text):
            return end
        if wrapped and end == len(text) - 1 and text[end] == "\x1b":
            self._partial_sequence = "\x1b"  # Only the next character tells a doubled ESC from the end.
            return len(text)
        self._apply(classify_string(self._string))
        self._string = ""
        if text[end] in "\x07\x9c":
            return end + 1
        if text[end] not in "\x18\x1a\x1b":
            self._block(Blocked.UNTERMINATED_STRING)
        return end

    def _apply(self, verdicts: list[Verdict]) -> None:
        for verdict in verdicts:
            if isinstance(verdict, Blocked):
                self._block(verdict)
            elif isinstance(verdict, str):
                self._pass(verdict)
            elif isinstance(verdict, Costly):
                self._pass_within_budget(verdict.text)
            else:
                self._flush()
                self._result.parts.append(verdict)

    def _pass_within_budget(self, text: str) -> None:
        self._costly_cells += self.cols * self.rows
        if self._costly_cells <= MAX_COSTLY_CELLS_PER_CHUNK:
            self._pass(text)
        else:
            self._block(Blocked.FLOOD)

    def _pass(self, text: str) -> None:
        self._passed.append(text)
        self._last_character = text[-1]

    def _block(self, kind: Blocked) -> None:
        if kind not in self._result.blocked:
            self._result.blocked.append(kind.value)

    def _flush(self) -> None:
        if self._passed:
            self._result.parts.append("".join(self._passed).encode())
            self._passed.clear()
