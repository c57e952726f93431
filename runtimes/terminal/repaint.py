"""Writes the output that rebuilds an emulator's state in another terminal of the same size."""

from itertools import groupby

from pyghostty._ffi import GhosttyError

from runtimes.terminal.emulator import SCROLLBACK_ROWS, Emulator, RowReader
from runtimes.terminal.filter import Filter
from runtimes.terminal.sequences import ALTERNATE_SCREEN_MODES, ANSI_MODES, CSI, MOUSE_MODES

# Past this many styles and clusters, rows take the library's faster, rougher form. Otherwise a screen
# with a different colour in every cell would take a second.
MAX_LOOKUPS = 10_000

PLAIN = f"{CSI}0m"
ASCII = "\x1b(B\x1b)B\x0f"

# The layout of libghostty-vt's packed cell.
_KIND_MASK, _CLUSTER, _PALETTE_BLANK, _RGB_BLANK = 0b11, 1, 2, 3
_CONTENT_SHIFT, _CONTENT_MASK = 2, 0xFFFFFF
_STYLE_SHIFT, _STYLE_MASK = 26, 0xFFFF
_WIDTH_SHIFT, _WIDTH_MASK, _WIDE, _AFTER_WIDE, _BEFORE_WRAPPED_WIDE = 42, 0b11, 1, 2, 3
_WIDE_SPACE_MASK = _WIDTH_MASK << _WIDTH_SHIFT | _CONTENT_MASK << _CONTENT_SHIFT
_WIDE_SPACE = _WIDE << _WIDTH_SHIFT | ord(" ") << _CONTENT_SHIFT


def repaint(emulator: Emulator, scrollback_bytes: int) -> bytes:
    """The result is not yet filtered."""
    try:
        scratch = emulator.copy()
    except GhosttyError:
        # The library refuses to copy some screens that it made itself, such as one whose edge a resize
        # has put through a wide character. Read the original instead, and rebuild it from the result.
        picture = _paint(emulator, scrollback_bytes)
        emulator.feed(Filter(*emulator.size).feed(picture).output)
        return picture
    with scratch:
        return _paint(scratch, scrollback_bytes)


def _paint(emulator: Emulator, scrollback_bytes: int) -> bytes:
    return _Painter(emulator).paint(scrollback_bytes).encode(errors="replace")


def _content(cell: int) -> int:
    return cell >> _CONTENT_SHIFT & _CONTENT_MASK


def _width(cell: int) -> int:
    return cell >> _WIDTH_SHIFT & _WIDTH_MASK


def _has_text(cell: int) -> bool:
    return cell & _KIND_MASK <= _CLUSTER and _content(cell) != 0


def _run_key(cell: int) -> int:
    """Equal for neighbours that one style draws: their style's id, or for blanks a negative number."""
    if _has_text(cell) or _width(cell) == _AFTER_WIDE:
        return cell >> _STYLE_SHIFT & _STYLE_MASK
    return ~(cell & (1 << _WIDTH_SHIFT) - 1)


class _Painter:
    """Changes the emulator that it reads."""

    def __init__(self, emulator: Emulator) -> None:
        self.emulator = emulator
        self.cols, self.rows = emulator.size
        self.reader = RowReader(emulator)
        self.cells, self.cursor_shape = emulator.visible_cells()
        self.lookups = 0

    def paint(self, scrollback_bytes: int) -> str:
        emulator = self.emulator
        start = f"\x1bc{CSI}20l{self._tab_stops()}"
        top, bottom = emulator.margins()
        end = f"{CSI}{top};{bottom}r{self._cursor(top, bottom)}{self._modes()}"
        alternate = ""
        if emulator.on_alternate_screen():
            mode = next((mode for mode in ALTERNATE_SCREEN_MODES if emulator.mode(mode)), 47)
            alternate = f"{CSI}?{mode}h{PLAIN}{ASCII}{CSI}?6l{CSI}2J{self._screen()}{self._saved_cursor()}"
            emulator.feed(b"\x1b[?47l")
            self.cells, _ = emulator.visible_cells()
        primary = self._scrollback(scrollback_bytes) + self._screen(from_home=False) + self._saved_cursor()
        return f"{start}{primary}{alternate}{PLAIN}{ASCII}{end}"

    def _tab_stops(self) -> str:
        stops = self.emulator.tab_stops()
        if stops == list(range(9, self.cols + 1, 8)) or stops == list(range(9, self.cols, 8)):
            return ""
        return f"{CSI}3g" + "".join(f"{CSI}{column}G\x1bH" for column in stops) + "\r"

    def _modes(self) -> str:
        mode = self.emulator.mode
        # Each is written even when off, since a full reset leaves some of them alone in xterm.js.
        private = [f"?{n}{'h' if mode(n) else 'l'}" for n in (1, 7, 12, 25, 45, 66, 1004, 1006, 2004)]
        mouse = [f"?{n}h" for n in MOUSE_MODES if mode(n)]
        ansi = [f"{n}h" for n in ANSI_MODES if mode(n, ansi=True)]
        shape = (self.cursor_shape or 2) - 1 if mode(12) else self.cursor_shape
        return "".join(CSI + setting for setting in (f"{shape} q", *private, *mouse, *ansi))

    def _cursor(self, top_margin: int, bottom_margin: int) -> str:
        emulator = self.emulator
        column, row = emulator.cursor
        relative = emulator.mode(6)
        line = max(row + 2 - top_margin, 1) if relative else row + 1
        last_character = ""
        reachable = not relative or top_margin <= row + 1 <= bottom_margin
        if reachable and column == self.cols - 1 and emulator.get("cursor_pending_wrap", "bool"):
            # No movement leaves the cursor waiting to wrap; only printing in the last column does.
            column -= _width(self.cells[row][column]) == _AFTER_WIDE
            self.reader.seek(row)
            last_character = self._cells(self.cells[row], column)
        place = f"{CSI}?6{'h' if relative else 'l'}{CSI}{line};{column + 1}H"
        return place + last_character + emulator.pen() + emulator.charsets()

    def _saved_cursor(self) -> str:
        self.emulator.feed(b"\x1b8")
        return self._cursor(1, self.rows) + "\x1b7"

    def _scrollback(self, budget_bytes: int) -> str:
        count = self.emulator.get("scrollback_rows", "size_t")
        lines = []
        for row in reversed(range(count)[-SCROLLBACK_ROWS:]):
            self.reader.seek(row, "history")
            line = self._formatted_row()
            budget_bytes -= len(line.encode())
            if budget_bytes < 0:
                break
            lines.append(line)
        return "".join(reversed(lines))

    def _screen(self, from_home: bool = True) -> str:
        lines = [f"{CSI}H"] if from_home else []
        for row, cells in enumerate(self.cells):
            self.reader.seek(row)
            last = row == self.rows - 1
            if self.lookups > MAX_LOOKUPS:
                lines.append(self.reader.formatted() if last else self._formatted_row())
            else:
                lines.append(self._cells(cells) + ("" if last else self._line_break()))
        return "".join(lines)

    def _formatted_row(self) -> str:
        text = self.reader.formatted()
        return text + self._line_break() if text else "\r\n"

    def _line_break(self) -> str:
        """Move to the next row. A long line must really wrap, or it would not copy or reflow as one."""
        if self.reader.wraps():
            last = self.reader.cell(self.cols - 1)
            if _width(last) == _BEFORE_WRAPPED_WIDE:
                return f"{CSI}{self.cols}G\u3000\r{CSI}2X"
            if _width(last) == _AFTER_WIDE or (_has_text(last) and _width(last) != _WIDE):
                return f" \r{CSI}X"
        return "\r\n"

    def _cells(self, cells: list[int], column: int = 0) -> str:
        if not any(cells):
            return ""
        if _width(cells[-1]) == _WIDE:
            cells = [*cells[:-1], 0]  # A resize cut it in half. Printed, it would wrap.
        pieces = []
        pen = PLAIN
        for key, group in groupby(cells[column:], _run_key):
            run = list(group)
            style = self._style(run[0], column)
            if style != pen:
                pieces.append(pen := style)
            if key >= 0:
                pieces.append(self._text(run, column))
            else:
                if style != PLAIN:
                    self.lookups += 1
                    pieces.append(f"{CSI}{len(run)}X")
                if column + len(run) < self.cols:
                    pieces.append(f"{CSI}{len(run)}C")
            column += len(run)
        return "".join(pieces) + ("" if pen == PLAIN else PLAIN)

    def _style(self, cell: int, column: int) -> str:
        kind, color = cell & _KIND_MASK, _content(cell)
        if kind == _PALETTE_BLANK:
            return f"{CSI}0;48;5;{color & 0xFF}m"
        if kind == _RGB_BLANK:
            return f"{CSI}0;48;2;{color & 0xFF};{color >> 8 & 0xFF};{color >> 16}m"
        if not cell >> _STYLE_SHIFT & _STYLE_MASK:
            return PLAIN
        self.lookups += 1
        return self.reader.style(column)

    def _text(self, run: list[int], first_column: int) -> str:
        characters = []
        for column, cell in enumerate(run, first_column):
            if cell & _KIND_MASK == _CLUSTER:
                self.lookups += 1
                characters.append(self.reader.cluster(column))
            elif codepoint := _content(cell):
                characters.append(chr(codepoint))
            # In line-drawing mode the emulator turns a wide character into a space that fills two cells.
            if cell & _WIDE_SPACE_MASK == _WIDE_SPACE:
                characters.append(" ")
        return "".join(characters)
