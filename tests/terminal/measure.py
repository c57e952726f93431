"""Prints the terminal's cost in CPU time, its emulator's included. Run `python -m tests.terminal.measure`."""

import os
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from runtimes.terminal.filter import Filter
from runtimes.terminal.terminal import MAX_COLS, MAX_ROWS
from tests.client import eventually
from tests.stack import resident_mb
from tests.terminal.support import CAPTURES, BlockingTerminal, emulators_of, fork_server_of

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


def emulators_ms():
    processes = [fork_server_of(os.getpid()), *emulators_of(os.getpid())]
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in processes) / 1e6


def own_ms(action, *arguments):
    started = time.process_time()
    action(*arguments)
    return (time.process_time() - started) * 1000


def total_ms(action):
    before = emulators_ms()
    return own_ms(action) + emulators_ms() - before


def private_mb(pid):
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1024


@contextmanager
def new_terminal(cols, rows):
    with tempfile.TemporaryDirectory() as folder:
        with closing(BlockingTerminal.create(Path(folder), cols, rows, 2**26)) as terminal:
            yield terminal, Path(folder)
        eventually(lambda: not emulators_of(os.getpid()))


def measure(name, pattern, cols, rows):
    stream = pattern * (CHUNKS * CHUNK_BYTES // len(pattern) + 1)
    chunks = [stream[index * CHUNK_BYTES :][:CHUNK_BYTES] for index in range(CHUNKS)]
    kilobytes, output_filter = CHUNKS * CHUNK_BYTES / 1000, Filter(cols, rows)
    filtering = sum(own_ms(output_filter.feed, chunk) for chunk in chunks)
    with new_terminal(cols, rows) as (terminal, folder), ExitStack() as cleanup:
        before = emulators_ms()
        feeds = [own_ms(terminal.feed, chunk) for chunk in chunks]
        feeding = sum(feeds) + emulators_ms() - before
        repainting = total_ms(terminal.repaint)
        (pid,) = emulators_of(os.getpid())
        opening = total_ms(lambda: cleanup.enter_context(closing(BlockingTerminal.open(folder))).screen())
        print(
            f"{name:16} {cols}x{rows}: filter {kilobytes / filtering:.1f} MB/s, "
            f"feed {kilobytes / feeding:.1f} MB/s, slowest chunk in the node {max(feeds):.0f} ms, "
            f"repaint {repainting:.0f} ms, reopen {opening:.0f} ms, "
            f"emulator {private_mb(pid):.1f} MB, peak address space {resident_mb(pid, 'VmPeak'):.0f} MB"
        )


def measure_quiet():
    with new_terminal(120, 40) as (terminal, _):
        terminal.screen()
    server = fork_server_of(os.getpid())
    print(f"fork server: {emulators_ms():.0f} ms to start, {private_mb(server):.1f} MB")
    with new_terminal(120, 40) as (terminal, _):
        opening = total_ms(terminal.repaint)
        (pid,) = emulators_of(os.getpid())
        echo = total_ms(lambda: [terminal.feed(b"x") for _ in range(1000)])
        print(f"first repaint {opening:.1f} ms, emulator {private_mb(pid):.1f} MB, echo {echo:.0f} µs")


if __name__ == "__main__":
    measure_quiet()
    for name, pattern in ORDINARY.items():
        measure(name, pattern, 120, 40)
    for name, pattern in HOSTILE.items():
        measure(name, pattern, MAX_COLS, MAX_ROWS)
