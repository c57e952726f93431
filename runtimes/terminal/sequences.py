"""The allow-list: whether each complete escape sequence is rewritten, answered, blocked or dropped."""

import re
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

ESC = "\x1b"
CSI = "\x1b["

ANSI_MODES = (4, 20)
ALTERNATE_SCREEN_MODES = (1049, 1047, 47)
MOUSE_MODES = (1000, 1002, 1003)
PRIVATE_MODES = (1, 6, 7, 12, 25, 45, 66, 1004, 1006, 1048, 2004, 2026, *ALTERNATE_SCREEN_MODES, *MOUSE_MODES)

MAX_POSITION = 999


class Blocked(StrEnum):
    CLIPBOARD = "clipboard"
    FILE_TRANSFER = "file_transfer"
    TITLE_REPORT = "title_report"
    SETTING_REPORT = "setting_report"
    KEY_DEFINITION = "key_definition"
    FONT = "font"
    C1_CONTROL = "c1_control"
    BIDI_CONTROL = "bidi_control"
    UNTERMINATED_STRING = "unterminated_string"
    FLOOD = "flood"


class QueryKind(Enum):
    PRIMARY_ATTRIBUTES = auto()
    SECONDARY_ATTRIBUTES = auto()
    STATUS = auto()
    CURSOR = auto()
    PRIVATE_CURSOR = auto()
    ANSI_MODE = auto()
    PRIVATE_MODE = auto()
    SIZE = auto()
    PALETTE_COLOR = auto()
    THEME_COLOR = auto()


@dataclass(frozen=True)
class Query:
    """Holds no text, so a reply cannot echo anything that the program chose."""

    kind: QueryKind
    number: int = 0

    @property
    def is_for_known_mode(self) -> bool:
        return self.number in {QueryKind.ANSI_MODE: ANSI_MODES, QueryKind.PRIVATE_MODE: PRIVATE_MODES}.get(
            self.kind, ()
        )


@dataclass(frozen=True)
class Costly:
    """An allowed sequence that can touch every cell of the screen."""

    text: str


Verdict = str | Costly | Query | Blocked

_CSI_PARTS = re.compile(r"([<=>?]?)([0-9;:]*)([ -/]*[@-~])")
_PLAIN_STYLES = frozenset(
    [*range(8), 9, *range(21, 26), *range(27, 38), *range(39, 48), 49, 53, 55, 59]
    + [base + color for base in (90, 100) for color in range(8)]
)
_CSI_QUERIES = {
    ("c", 0): Query(QueryKind.PRIMARY_ATTRIBUTES),
    (">c", 0): Query(QueryKind.SECONDARY_ATTRIBUTES),
    ("n", 5): Query(QueryKind.STATUS),
    ("n", 6): Query(QueryKind.CURSOR),
    ("?n", 6): Query(QueryKind.PRIVATE_CURSOR),
    ("t", 18): Query(QueryKind.SIZE),
}
# The server's emulator and xterm.js disagree on what DECSTR resets, so it is spelled out for both.
_SOFT_RESET = "\x1b[0m\x1b(B\x1b)B\x0f\x1b[4l\x1b[?1l\x1b[?7h\x1b[?25h\x1b[?45l\x1b>\x1b7\x1b[r\x1b8"

_BYTE = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_STYLE = (
    rf"(?:[345]8;(?:5;{_BYTE}|2;{_BYTE};{_BYTE};{_BYTE})"
    r"|[34][0-79]|2[1-57-9]|9[0-7]|10[0-7]|0?[0-79])"
)
# The common sequences, in spellings so narrow that they need no rewriting. This is the filter's fast path.
ALREADY_SAFE = (
    rf"\x1b(?:\[(?:(?:{_STYLE}(?:;{_STYLE}){{0,3}})?m"
    r"|(?:[1-9][0-9]{0,2}(?:;[1-9][0-9]{0,2})?)?H"
    r"|(?:[1-9][0-9]{0,2})?[A-Gd@PX]"
    r"|[012]?K|\?(?:25|12|2004|2026)[hl])"
    r"|[()][0B]|[78=>M])"
)


def classify_escape(body: str) -> list[Verdict]:
    """`body` is what follows ESC in a sequence that is neither a CSI nor a string."""
    if body in ("7", "8", "D", "E", "H", "M", "=", ">", "(0", ")0"):
        return [ESC + body]
    if body in ("c", "#8"):
        return [Costly(ESC + body)]
    if body[0] in "()":
        return [f"{ESC}{body[0]}B"]
    return []


def classify_csi(body: str, cols: int, rows: int) -> list[Verdict]:
    """`body` is what follows `ESC [`."""
    parts = _CSI_PARTS.fullmatch(body)
    if not parts:
        return []
    prefix, parameters, final = parts.groups()
    name = prefix + final
    if name == "m":
        return [f"{CSI}{style}m" for style in _styles(parameters)]
    if ":" in parameters:
        return []
    numbers = [int(number or 0) for number in parameters.split(";")]
    first = numbers[0]
    count = max(first, 1)
    match name:
        case "A" | "B" | "C" | "D" | "E" | "F" | "G" | "`" | "a" | "d" | "e" | "@" | "P" | "X":
            return [f"{CSI}{min(count, MAX_POSITION)}{name}"]
        case "H" | "f":
            column = max(numbers[1], 1) if numbers[1:] else 1
            return [f"{CSI}{min(count, MAX_POSITION)};{min(column, MAX_POSITION)}H"]
        # xterm.js loops over these counts, so a dozen bytes could hang a tab for an hour.
        case "b" | "I" | "Z":
            return [f"{CSI}{min(count, cols)}{name}"]
        case "L" | "M" | "S" | "T" if len(numbers) == 1:
            return [Costly(f"{CSI}{min(count, rows)}{name}")]
        case "J" | "?J" if first <= 3:
            return [Costly(f"{CSI}{first}J")]
        case "K" | "?K" if first <= 2:
            return [f"{CSI}{first}K"]
        case "r":
            bottom = numbers[1] if numbers[1:] else 0
            return [f"{CSI}{min(count, rows)};{min(bottom or rows, rows)}r" if any(numbers) else f"{CSI}r"]
        case "g" if first in (0, 3):
            return [f"{CSI}{first}g"]
        case " q" if first <= 6:
            return [f"{CSI}{first} q"]
        case "s" | "u" if not parameters:
            return ["\x1b7" if name == "s" else "\x1b8"]
        case "!p":
            return [_SOFT_RESET]
        case "h" | "l":
            return [f"{CSI}{mode}{final}" for mode in numbers if mode in ANSI_MODES]
        case "?h" | "?l":
            return [_private_mode(mode, final) for mode in numbers if mode in PRIVATE_MODES]
        case "$p" | "?$p" if first <= 0xFFFF:
            return [Query(QueryKind.PRIVATE_MODE if prefix else QueryKind.ANSI_MODE, first)]
        case "t" if first in (20, 21):
            return [Blocked.TITLE_REPORT]
    query = _CSI_QUERIES.get((name, first))
    return [query] if query else []


def _private_mode(mode: int, final: str) -> Verdict:
    text = f"{CSI}?{mode}{final}"
    return Costly(text) if mode in ALTERNATE_SCREEN_MODES else text


def _styles(parameters: str) -> list[str]:
    """Split SGR parameters into known attributes. Conceal is not one: it hides text from a watcher."""
    styles = []
    groups = iter([int(number or 0) for number in group.split(":")] for group in parameters.split(";"))
    for code, *details in groups:
        if code in (38, 48, 58):
            if not details:
                details = next(groups, [0])[:1]
                details += [next(groups, [0])[0] for _ in range({5: 1, 2: 3}.get(details[0], 0))]
            elif details[0] == 2 and len(details) == 5:
                del details[1]  # The colon form may name a colour space.
            if (details[0], len(details)) in ((5, 2), (2, 4)) and max(details) <= 255:
                styles.append(";".join(map(str, (code, *details))))
        elif code == 4 and len(details) == 1 and details[0] <= 5:
            styles.append(f"4:{details[0]}")
        elif code in _PLAIN_STYLES and not details:
            styles.append(str(code))
    return styles


_DANGEROUS_STRINGS = [
    (re.compile(r"\]0*(?:52|5522);|Ptmux;.*\]52;"), Blocked.CLIPBOARD),
    (re.compile(r"\]0*1337;Copy"), Blocked.CLIPBOARD),
    (re.compile(r"\]0*(?:1337;(?:File|MultipartFile|RequestUpload)|5113;)"), Blocked.FILE_TRANSFER),
    (re.compile(r"\]0*50;"), Blocked.FONT),
    # Editors ask for the cursor shape and the pen as they start. Those go unanswered too, but unreported.
    (re.compile(r"P[0-9;]*\$q(?! q$|m$)"), Blocked.SETTING_REPORT),
    (re.compile(r"P[0-9;]*\|"), Blocked.KEY_DEFINITION),
]
_BULK_STRING = re.compile(r"\]0*(?:52|1337);|P[0-9;]*q|Ptmux;|_G")
_PALETTE_QUERIES = re.compile(rf"\]4(?:;{_BYTE};\?)+")
_THEME_QUERIES = re.compile(r"\](1[012])((?:;\?)+)")


def is_bulk_string(start: str) -> bool:
    """Whether a string that starts so holds an image or a clipboard, and may legitimately be long."""
    return bool(_BULK_STRING.match(start))


def classify_string(start: str) -> list[Verdict]:
    """`start` is the beginning of an OSC, DCS, APC, PM or SOS, without its ESC. None of them passes."""
    for pattern, kind in _DANGEROUS_STRINGS:
        if pattern.match(start):
            return [kind]
    if _PALETTE_QUERIES.fullmatch(start):
        return [Query(QueryKind.PALETTE_COLOR, int(index)) for index in start.split(";")[1::2]]
    if asked := _THEME_QUERIES.fullmatch(start):
        numbers = range(int(asked[1]), 13)[: asked[2].count("?")]
        return [Query(QueryKind.THEME_COLOR, number) for number in numbers]
    return []
