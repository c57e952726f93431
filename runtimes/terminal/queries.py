"""Replies to a program's terminal queries. A reply holds only constants and numbers."""

from runtimes.terminal.messages import STATUS
from runtimes.terminal.sequences import CSI, Query, QueryKind

# static/js/terminal-core.js draws with the same colours.
FOREGROUND, BACKGROUND, CURSOR = "d8dee9", "11151c", "e5e9f0"
PALETTE = (
    *("2b313c", "f07178", "98c379", "e5c07b", "61afef", "c792ea", "56b6c2", "c8ced9"),
    *("7a8496", "ff8b92", "b5e890", "ffd68a", "82c4ff", "dfb0ff", "7fdbe6", "ffffff"),
)
_THEME_COLORS = {10: FOREGROUND, 11: BACKGROUND, 12: CURSOR}
_CUBE_LEVELS = (0, 95, 135, 175, 215, 255)


def answer(query: Query, status: bytes) -> bytes:
    """`status` is the emulator's answer to the query. Whatever it holds is read as numbers."""
    cols, rows, row, column, is_set = STATUS.unpack_from(status.ljust(STATUS.size))
    number, state = query.number, 0 if not query.is_for_known_mode else 1 if is_set else 2
    match query.kind:
        # What xterm.js says of itself, so that no program uses a feature that the browser lacks.
        case QueryKind.PRIMARY_ATTRIBUTES:
            reply = f"{CSI}?1;2c"
        case QueryKind.SECONDARY_ATTRIBUTES:
            reply = f"{CSI}>0;276;0c"
        case QueryKind.STATUS:
            reply = f"{CSI}0n"
        case QueryKind.CURSOR:
            reply = f"{CSI}{row};{column}R"
        case QueryKind.PRIVATE_CURSOR:
            reply = f"{CSI}?{row};{column}R"
        case QueryKind.ANSI_MODE:
            reply = f"{CSI}{number};{state}$y"
        case QueryKind.PRIVATE_MODE:
            reply = f"{CSI}?{number};{state}$y"
        case QueryKind.SIZE:
            reply = f"{CSI}8;{rows};{cols}t"
        case QueryKind.PALETTE_COLOR:
            reply = f"\x1b]4;{number};{_x11(_palette_color(number))}\x1b\\"
        case QueryKind.THEME_COLOR:
            reply = f"\x1b]{number};{_x11(bytes.fromhex(_THEME_COLORS[number]))}\x1b\\"
    return reply.encode()


def _palette_color(index: int) -> bytes:
    if index < 16:
        return bytes.fromhex(PALETTE[index])
    if index < 232:
        return bytes(_CUBE_LEVELS[(index - 16) // step % 6] for step in (36, 6, 1))
    return bytes([8 + 10 * (index - 232)] * 3)


def _x11(rgb: bytes) -> str:
    return "rgb:" + "/".join(f"{level:02x}" * 2 for level in rgb)
