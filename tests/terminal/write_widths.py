"""Writes the browser's table of character widths. Run `python -m tests.terminal.write_widths`."""

import sys
import textwrap
from itertools import groupby
from pathlib import Path

from runtimes.terminal.emulator import character_width

TABLE = Path(__file__).parents[2] / "static/js/terminal-width-table.js"


def width_table() -> str:
    runs = groupby(range(sys.maxunicode + 1), lambda codepoint: character_width(chr(codepoint)))
    entries = " ".join(f"[{next(codepoints):#x},{width}]," for width, codepoints in runs)
    return (
        "// Written from the server's emulator by `python -m tests.terminal.write_widths`.\n"
        "// Each entry is the first code point of a run, and the run's width in cells.\n"
        f"export const WIDTH_RUNS = [\n{textwrap.indent(textwrap.fill(entries, 108), '  ')}\n];\n"
    )


if __name__ == "__main__":
    TABLE.write_text(width_table())
