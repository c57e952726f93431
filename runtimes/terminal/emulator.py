"""libghostty-vt, with the parts of its C interface that pyghostty leaves unwrapped."""

import re
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

from pyghostty._ffi import check, ffi, lib
from pyghostty.core import Terminal as Ghostty
from pyghostty.core import init_sized, read_buf

SCROLLBACK_ROWS = 1000
SCROLLBACK_MEMORY_BYTES = 6 * 1024 * 1024
MAX_ROW_BYTES = 64 * 1024
_FLOOD_BYTES = 8 * 1024

_ERASE_AFTER_TEXT = re.compile(rb"\x1b(?<![\r\n]\x1b)\[0?K")
_MARGINS = re.compile(r"\x1b\[(\d+);(\d+)r")
_TAB_STOP = re.compile(r"\x1b\[(\d+)G\x1bH")
_CHARSET = re.compile(r"\x1b[()]0|\x0e")
_FLAG_CODES = {
    "bold": "1",
    "faint": "2",
    "italic": "3",
    "blink": "5",
    "inverse": "7",
    "strikethrough": "9",
    "overline": "53",
}
_STEADY_CURSOR_CODES = {
    lib.GHOSTTY_RENDER_STATE_CURSOR_VISUAL_STYLE_UNDERLINE: 4,
    lib.GHOSTTY_RENDER_STATE_CURSOR_VISUAL_STYLE_BAR: 6,
}


def character_width(character: str) -> int:
    return lib.ghostty_unicode_codepoint_width(ord(character))


def _sgr(style: Any) -> str:
    codes = ["0", *(code for flag, code in _FLAG_CODES.items() if getattr(style, flag))]
    for code, color in ((38, style.fg_color), (48, style.bg_color), (58, style.underline_color)):
        if color.tag == lib.GHOSTTY_STYLE_COLOR_PALETTE:
            codes.append(f"{code};5;{color.value.palette}")
        elif color.tag == lib.GHOSTTY_STYLE_COLOR_RGB:
            rgb = color.value.rgb
            codes.append(f"{code};2;{rgb.r};{rgb.g};{rgb.b}")
    if style.underline:
        codes.append("4" if style.underline == 1 else f"4:{style.underline}")
    return f"\x1b[{';'.join(codes)}m"


class Emulator(Ghostty):
    """Native code that parses what tenants choose. Only runtimes.terminal.fork_server may load it."""

    def __init__(self, cols: int, rows: int) -> None:
        # History is pruned a page of some hundred rows at a time, so an exact limit would keep too few.
        super().__init__(cols, rows, scrollback=2 * SCROLLBACK_ROWS)
        limit = ffi.new("size_t*", SCROLLBACK_MEMORY_BYTES)
        option = lib.GHOSTTY_TERMINAL_OPT_SCROLLBACK_MAX_BYTES
        check(lib.ghostty_terminal_set(self.handle, option, limit), "limit scrollback")

    @property
    def handle(self) -> Any:
        return self._t[0]

    def feed(self, data: bytes) -> None:
        self._write(self._without_scrolled_off_lines(data) if len(data) > _FLOOD_BYTES else data)

    def _without_scrolled_off_lines(self, data: bytes) -> bytes:
        """Scrolling is most of the cost, and plain lines that scroll out of the history leave no trace."""
        rows = self.size[1]
        dropped, *kept = data.rsplit(b"\r\n", SCROLLBACK_ROWS + 2 * rows)
        plain = not any(control in data for control in b"\x1b\x0e\x0f")
        if len(kept) < SCROLLBACK_ROWS + 2 * rows or not plain or self.margins() != (1, rows):
            return data
        return data[len(dropped) :]

    def _write(self, data: bytes) -> None:
        # When a line is exactly full, an erase to its end takes the last character in libghostty-vt and
        # does nothing in xterm.js. top and grep write that, and a repaint must match the live view.
        handle, write = self.handle, lib.ghostty_terminal_vt_write
        first, *pieces = _ERASE_AFTER_TEXT.split(data)
        write(handle, first, len(first))
        full = ffi.new("bool*")
        for piece in pieces:
            lib.ghostty_terminal_get(handle, lib.GHOSTTY_TERMINAL_DATA_CURSOR_PENDING_WRAP, full)
            if not full[0]:
                piece = b"\x1b[K" + piece
            write(handle, piece, len(piece))

    def text(self) -> str:
        """The visible rows, untrimmed: the library's trimming drops the combining marks on a space."""
        cols, rows = self.size
        first, last = self.ref(0, 0), self.ref(cols - 1, rows - 1)
        selection = init_sized("GhosttySelection")
        selection.start, selection.end = first[0], last[0]
        options = init_sized("GhosttyTerminalSelectionFormatOptions")
        options.emit, options.selection = lib.GHOSTTY_FORMATTER_FORMAT_PLAIN, selection
        return str(read_buf(partial(lib.ghostty_terminal_selection_format_buf, self.handle, options[0])))

    def copy(self) -> "Emulator":
        """The hidden screen and the saved cursors can be read only by changing a terminal's state."""
        data, size = ffi.new("uint8_t**"), ffi.new("size_t*")
        decoder, handle = ffi.new("GhosttySnapshotDecoder*"), ffi.new("GhosttyTerminal*")
        with ExitStack() as cleanup:
            check(lib.ghostty_snapshot_encode_alloc(self.handle, ffi.NULL, data, size), "encode")
            cleanup.callback(lib.ghostty_free, ffi.NULL, data[0], size[0])
            check(lib.ghostty_snapshot_decoder_new_buf(ffi.NULL, decoder, data[0], size[0]), "decoder")
            cleanup.callback(lib.ghostty_snapshot_decoder_free, decoder[0])
            check(lib.ghostty_snapshot_decoder_decode(decoder[0], handle), "decode")
        copy = Emulator.__new__(Emulator)
        copy._t = handle
        copy._free = weakref.finalize(copy, lib.ghostty_terminal_free, handle[0])
        return copy

    def on_alternate_screen(self) -> bool:
        return self.get("active_screen", "GhosttyTerminalScreen") == lib.GHOSTTY_TERMINAL_SCREEN_ALTERNATE

    def margins(self) -> tuple[int, int]:
        """The first and last row that scroll, from 1."""
        found = _MARGINS.search(self._describe(margins=True))
        return (int(found[1]), int(found[2])) if found else (1, self.size[1])

    def tab_stops(self) -> list[int]:
        return [int(column) for column in _TAB_STOP.findall(self._describe(tab_stops=True))]

    def charsets(self) -> str:
        """The sequences that select the present character sets, starting from ASCII."""
        return "".join(_CHARSET.findall(self._describe(charsets=True)))

    def pen(self) -> str:
        style = init_sized("GhosttyStyle")
        check(lib.ghostty_terminal_get(self.handle, lib.GHOSTTY_TERMINAL_DATA_CURSOR_STYLE, style), "pen")
        return _sgr(style)

    def visible_cells(self) -> tuple[list[list[int]], int]:
        """The packed cells of each visible row, and the cursor's shape as a DECSCUSR number."""
        state, iterator = ffi.new("GhosttyRenderState*"), ffi.new("GhosttyRenderStateRowIterator*")
        view, shape = ffi.new("GhosttyCellsView*"), ffi.new("GhosttyRenderStateCursorVisualStyle*")
        rows = []
        with ExitStack() as cleanup:
            check(lib.ghostty_render_state_new(ffi.NULL, state), "render state")
            cleanup.callback(lib.ghostty_render_state_free, state[0])
            check(lib.ghostty_render_state_row_iterator_new(ffi.NULL, iterator), "row iterator")
            cleanup.callback(lib.ghostty_render_state_row_iterator_free, iterator[0])
            check(lib.ghostty_render_state_update(state[0], self.handle), "render")
            for key, target in (
                (lib.GHOSTTY_RENDER_STATE_DATA_ROW_ITERATOR, iterator),
                (lib.GHOSTTY_RENDER_STATE_DATA_CURSOR_VISUAL_STYLE, shape),
            ):
                check(lib.ghostty_render_state_get(state[0], key, target), "read render state")
            while lib.ghostty_render_state_row_iterator_next(iterator[0]):
                key = lib.GHOSTTY_RENDER_STATE_ROW_DATA_CELLS_RAW
                check(lib.ghostty_render_state_row_get(iterator[0], key, view), "read row")
                rows.append(ffi.unpack(view.ptr, view.len))
        return rows, _STEADY_CURSOR_CODES.get(shape[0], 0)

    def _describe(self, *, margins: bool = False, tab_stops: bool = False, charsets: bool = False) -> str:
        # Some state has no getter, and shows only in the formatter's output. One cell keeps that short.
        formatter, corner = _Formatter(self), self.ref(0, 0)
        formatter.selection.start = formatter.selection.end = corner[0]
        extra = formatter.options.extra
        extra.scrolling_region, extra.tabstops, extra.screen.charsets = margins, tab_stops, charsets
        return formatter.format()


class _Formatter:
    """The library's own writer of a selection as text and escape sequences."""

    def __init__(self, emulator: Emulator) -> None:
        self._emulator = emulator
        self.selection = init_sized("GhosttySelection")
        self.options = init_sized("GhosttyFormatterTerminalOptions")
        self.options.emit, self.options.selection = lib.GHOSTTY_FORMATTER_FORMAT_VT, self.selection
        self._handle, self._size = ffi.new("GhosttyFormatter*"), ffi.new("size_t*")
        self._text = ffi.new("uint8_t[]", MAX_ROW_BYTES)

    def format(self) -> str:
        terminal = self._emulator.handle
        check(lib.ghostty_formatter_terminal_new(ffi.NULL, self._handle, terminal, self.options[0]), "format")
        too_long = lib.ghostty_formatter_format_buf(self._handle[0], self._text, MAX_ROW_BYTES, self._size)
        lib.ghostty_formatter_free(self._handle[0])
        return "" if too_long else ffi.buffer(self._text, self._size[0])[:].decode(errors="replace")


class RowReader:
    """Reads one row at a time through reused buffers. Seek again after the emulator changes."""

    def __init__(self, emulator: Emulator) -> None:
        self._emulator = emulator
        self._last_column = emulator.size[0] - 1
        self._formatter = _Formatter(emulator)
        self._style = init_sized("GhosttyStyle")
        self._grid_ref = init_sized("GhosttyGridRef")
        self._word, self._flag, self._size = ffi.new("uint64_t*"), ffi.new("bool*"), ffi.new("size_t*")
        self._codepoints = ffi.new("uint32_t[]", 128)

    def seek(self, row: int, area: str = "active") -> None:
        self._grid_ref = self._emulator.ref(0, row, area)

    def wraps(self) -> bool:
        check(lib.ghostty_grid_ref_row(self._grid_ref, self._word), "row")
        check(lib.ghostty_row_get(self._word[0], lib.GHOSTTY_ROW_DATA_WRAP, self._flag), "wrap")
        return self._flag[0]

    def cell(self, column: int) -> int:
        check(lib.ghostty_grid_ref_cell(self._at(column), self._word), "cell")
        return self._word[0]

    def style(self, column: int) -> str:
        check(lib.ghostty_grid_ref_style(self._at(column), self._style), "style")
        return _sgr(self._style)

    def cluster(self, column: int) -> str:
        """A cell's character with its combining marks."""
        capacity = len(self._codepoints)
        if lib.ghostty_grid_ref_graphemes(self._at(column), self._codepoints, capacity, self._size):
            return "\ufffd"
        return "".join(map(chr, ffi.unpack(self._codepoints, self._size[0])))

    def formatted(self) -> str:
        """The row as the library writes it: fast, but it miscolours empty cells."""
        selection = self._formatter.selection
        selection.start = self._at(0)[0]
        selection.end = self._at(self._last_column)[0]
        return self._formatter.format()

    def _at(self, column: int) -> Any:
        self._grid_ref.x = column
        return self._grid_ref
