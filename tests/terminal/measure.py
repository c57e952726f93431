"""Prints the terminal's speed. Run `python -m tests.terminal.measure`."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

from runtimes.terminal.filter import Filter
from runtimes.terminal.terminal import MAX_COLS, MAX_ROWS, Terminal
from tests.terminal.support import CAPTURES

CHUNK_BYTES = 64 * 1024
CHUNKS = 64
ORDINARY = {
    "plain text": b"The quick brown fox jumps over the lazy dog, and then does it again.\r\n",
    "yes": b"y\r\n",
    "vim and tmux": CAPTURES["vim"] + CAPTURES["tmux"],
}
HOSTILE = {
    "resets": b"\x1bc",
    "escapes": b"\x1b",
    "queries": b"\x1b[6n",
    "long styles": b"\x1b[" + b"1;" * 120 + b"m",
    "repeats": b"x\x1b[500b",
    "strings": b"\x1b]",
    "a colour a cell": b"".join(b"\x1b[38;5;%dmx" % color for color in range(256)),
    "coloured blanks": b"\x1b[41m\x1b[X\x1b[C\x1b[42m\x1b[X\x1b[C" * 249 + b"\r\n",
}


def milliseconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - started) * 1000


def measure(name, pattern, cols, rows):
    stream = pattern * (CHUNKS * CHUNK_BYTES // len(pattern) + 1)
    chunks = [stream[index * CHUNK_BYTES :][:CHUNK_BYTES] for index in range(CHUNKS)]
    output_filter = Filter(cols, rows)
    filtering = sum(milliseconds(output_filter.feed, chunk) for chunk in chunks)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with closing(Terminal.create(folder, cols=cols, rows=rows, recording_limit_bytes=2**26)) as terminal:
            feeds = [milliseconds(terminal.feed, chunk) for chunk in chunks]
        kilobytes = CHUNKS * CHUNK_BYTES / 1000
        print(
            f"{name:16} {cols}x{rows}: filter {kilobytes / filtering:.1f} MB/s, "
            f"feed {kilobytes / sum(feeds):.1f} MB/s, slowest chunk {max(feeds):.0f} ms, "
            f"repaint {milliseconds(terminal.repaint):.0f} ms, "
            f"open {milliseconds(lambda: Terminal.open(folder).close()):.0f} ms"
        )


if __name__ == "__main__":
    for name, pattern in ORDINARY.items():
        measure(name, pattern, 120, 40)
    for name, pattern in HOSTILE.items():
        measure(name, pattern, MAX_COLS, MAX_ROWS)
