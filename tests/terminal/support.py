"""Inputs and small tools that the terminal tests share."""

import asyncio
import base64
import json
import random
import subprocess
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

from runtimes.terminal.filter import Filter
from runtimes.terminal.terminal import Terminal

HERE = Path(__file__).parent
# Raw output of real programs on a PTY of 80 by 24.
CAPTURES = {path.stem: path.read_bytes() for path in sorted((HERE / "captures").glob("*.raw"))}

_FRAGMENTS = [
    *(bytes([control]) for control in b"\x00\x05\x07\x08\t\n\r\x0e\x0f\x18\x1a\x7f\x9b\xff\xe6"),
    *[b"\x1b", b"\x1b[", b"\x1b[", b"\x1b[?", b"\x1b[>", b"\x1b]", b"\x1bP", b"\x1b_", b"\x1b\\", b"\x1b("],
    *b"0 1 2 4 5 6 21 38 52 1049 2004 1004 2147483647 ; ; : ? $ ! # tmux; 11;? text \x1b[6n \x1b[c".split(),
    *(bytes([final]) for final in b" mmmnnctqpbhlrHJKSTLMZIXsu78"),
    *(character.encode() for character in "é日🙂\u0301\u009b\u009d\u009c\u0090\u202e"),
]


def noise(seed, fragments=200):
    """Pieces of sequences in a random order, which reach far more parser states than random bytes do."""
    return b"".join(random.Random(seed).choices(_FRAGMENTS, k=fragments))


def cut(data, seed, pieces=20):
    cuts = sorted(random.Random(seed).choices(range(len(data) + 1), k=pieces))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


def filtered(*chunks):
    output_filter = Filter(80, 24)
    return b"".join(output_filter.feed(chunk).output for chunk in chunks)


run = asyncio.new_event_loop().run_until_complete


class BlockingTerminal:
    """Drives a Terminal as the node does, and waits for its emulator."""

    def __init__(self, terminal):
        self.inner, self._replies = terminal, []
        terminal.on_reply = self._replies.append

    @classmethod
    def create(cls, folder, cols=80, rows=24, limit=10_000_000):
        return cls(Terminal.create(folder, cols=cols, rows=rows, recording_limit_bytes=limit))

    @classmethod
    def open(cls, folder):
        return cls(Terminal.open(folder))

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def feed(self, raw):
        self._replies.clear()
        fed = self.inner.feed(raw)
        if self.inner.is_behind:
            run(self.inner.catch_up())
        return SimpleNamespace(output=fed.output, blocked=fed.blocked, replies=b"".join(self._replies))

    def repaint(self):
        return run(self.inner.repaint())

    def screen(self):
        return run(self.inner.text())


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def fork_server_of(pid):
    (server,) = (child for child in children(pid) if b"terminal.fork_server" in _command_line(child))
    return server


def emulators_of(pid):
    return set(children(fork_server_of(pid)))


def _command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


class Oracle:
    """Headless xterm.js: what a browser would show."""

    def __init__(self, process: subprocess.Popen):
        self._process = process

    def play(self, *steps, size=(80, 24)):
        """Each step is output, or a new `(cols, rows)`."""
        encoded = [base64.b64encode(step).decode() if isinstance(step, bytes) else step for step in steps]
        job = {"cols": size[0], "rows": size[1], "steps": encoded}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def without(state, *keys):
    return {key: value for key, value in state.items() if key not in keys}
