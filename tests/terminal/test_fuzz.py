"""Seeded random output and resizes, from raw bytes through the filter to the emulator's process."""

import random
from contextlib import closing

import pytest

from runtimes.terminal.filter import Filter
from runtimes.terminal.terminal import MAX_COLS, MAX_ROWS
from tests.terminal.support import CAPTURES, BlockingTerminal, cut, noise

STEPS = 40
TEXT = [
    "x",
    "wrap " * 9,
    "日本",
    "🙂",
    "e\u0301",
    "\u0301" * 70,
    "👩\u200d💻",
    "\ufe0f",
    "\u1100\u1161",
    *"\r\n\b\t\x0e\x0f",
]
ESCAPES = ["7", "8", "D", "E", "H", "M", "c", "#8", "(0", ")0", "(B", "[!p", "[4h", "[4l", "[6n"]
MODES = [6, 7, 45, 47, 1047, 1048, 1049]


def allowed_sequence(chance):
    """Noise seldom gets past the filter. These do, so they exercise the emulator."""
    first, second = (chance.choice([0, 1, 2, 3, chance.randrange(30), 999]) for _ in range(2))
    return chance.choice(
        [
            chance.choice(TEXT),
            chance.choice(TEXT) * chance.randrange(40),
            f"\x1b{chance.choice(ESCAPES)}",
            f"\x1b[{first}{chance.choice('ABCDEFGIJKLMPSTXZ@bdg')}",
            f"\x1b[{first};{second}{chance.choice('Hr')}",
            f"\x1b[?{chance.choice(MODES)}{chance.choice('hl')}",
            f"\x1b[{chance.choice('345')}8;2;{chance.randrange(256)};{first};{second}m",
            f"\x1b[{chance.randrange(60)}m",
        ]
    )


def output(chance):
    match chance.randrange(6):
        case 0:
            return chance.randbytes(500)
        case 1:
            return noise(chance.random())
        case 2:
            return b"".join(chance.sample(cut(chance.choice([*CAPTURES.values()]), chance.random(), 200), 20))
    return "".join(allowed_sequence(chance) for _ in range(chance.randrange(200))).encode()


def size(chance):
    cols, rows = chance.choice([(6, 4), (30, 10), (30, 10), (130, 50)] * 5 + [(MAX_COLS, MAX_ROWS)])
    return chance.randint(2, cols), chance.randint(2, rows)


def play(seed, folder):
    chance = random.Random(seed)
    with closing(BlockingTerminal.create(folder, *size(chance), limit=100_000)) as terminal:
        for _ in range(STEPS):
            terminal.feed(output(chance))
            if chance.random() < 0.3:
                terminal.resize(*size(chance))
            if chance.random() < 0.2:
                repaint = terminal.repaint()
                assert Filter(terminal.cols, terminal.rows).feed(repaint).parts == [repaint], seed
                assert len(terminal.screen().lines) == terminal.rows, seed


@pytest.mark.parametrize(
    "seeds",
    [range(15), pytest.param(range(15, 400), marks=[pytest.mark.soak, pytest.mark.timeout(900)])],
    ids=["quick", "long"],
)
def test_no_output_makes_the_emulator_fail(seeds, tmp_path, caplog):
    failures = {}
    for seed in seeds:
        (folder := tmp_path / str(seed)).mkdir()
        play(seed, folder)
        if caplog.messages:
            failures[seed] = caplog.messages[0]
            caplog.clear()
    assert failures == {}
