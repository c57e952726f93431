import random

import pytest

from runtimes.terminal.emulator import SCROLLBACK_ROWS, Emulator
from runtimes.terminal.repaint import repaint
from runtimes.terminal.screen import ScreenText
from runtimes.terminal.terminal import MAX_COLS, MAX_ROWS, MAX_SCROLLBACK_BYTES
from tests.terminal.support import CAPTURES, filtered, noise, without

STALE = (
    b"old\r\n" * 40
    + b"\x1b[?1049;1003;1004;1006;2004;6;1h\x1b[?7;25l\x1b[4;20h\x1b[3;9r\x1b[41m\x1b(0\x1b[6 q"
)

# Output before a repaint, and output after it that reveals state which the screen does not show.
SCENES = {
    "nothing": ("", "x"),
    "colours": ("\x1b[1;3;4;31;42ma\x1b[0;2;7;9;38;2;1;2;3;48;5;200mb", "pen"),
    "erased in colour": ("\x1b[44m\x1b[2J\x1b[48;2;9;8;7m\x1b[2;3H\x1b[4X\x1b[3;1Ha\x1b[3Cb\x1b[m", ""),
    "gaps": ("\x1b[41;4ma\x1b[3Cb\x1b[m", ""),
    "wide and combining": ("x" * 19 + "日本e\u0301 🫠 ❤\ufe0f 👩\u200d💻|", "|"),
    "about to wrap": ("\x1b[31m" + "x" * 20 + "\x1b[32m", "y"),
    "about to wrap after a wide character": ("x" * 18 + "日", "y"),
    "erase after a full line": ("x" * 19 + "y\x1b[m\x1b[K", "z"),
    "long lines in the scrollback": (("ab" * 25 + "\r\n\r\n" + "x" + "日" * 15 + "\r\n") * 5, "y"),
    "margins": ("top\x1b[2;4r\x1b[4;2H", "a\nb\nc\nd"),
    "origin mode": ("\x1b[2;5r\x1b[?6h\x1b[2;2H", "a\x1b[Hb"),
    "tab stops": ("\x1b[3g\x1b[4G\x1bH\x1b[15G\x1bH\r", "\ta\tb"),
    "line drawing": ("\x1b(0lqk", "mqj"),
    "shifted out": ("\x1b)0\x0eq", "q\x0fq"),
    "saved cursor": ("\x1b[3;4H\x1b[35m\x1b7\x1b[m\x1b[H", "\x1b8x"),
    "modes": ("abc\r\x1b[?1;1002;1006;1004;2004h\x1b[?25;7l\x1b[4h\x1b=\x1b[4 q", "x" * 30),
    "soft reset": ("\x1b[2;4r\x1b[?25l\x1b[4h\x1b[31m\x1b[3;3H\x1b[!p", "x"),
    "alternate screen": ("line\r\n" * 9 + "\x1b[33m$ \x1b[?1049h\x1b[44m\x1b[2J\x1b[Hvim", "\x1b[?1049lx"),
    "old alternate screen": ("$ \x1b7\x1b[?47h\x1b[Hvi", "\x1b[?47l\x1b8x"),
}


@pytest.mark.parametrize(("before", "after"), SCENES.values(), ids=SCENES)
def test_a_repainted_viewer_matches_one_that_saw_everything(new_terminal, oracle, before, after):
    terminal = new_terminal(20, 6)
    seen, repaint = terminal.feed(before.encode()).output, terminal.repaint()
    assert oracle.play(STALE, repaint, size=(20, 6)) == oracle.play(seen, size=(20, 6))
    later = terminal.feed(after.encode()).output
    direct = oracle.play(seen, later, size=(20, 6))
    assert oracle.play(STALE, repaint, later, size=(20, 6)) == direct
    assert terminal.screen().lines == direct["lines"]


@pytest.mark.parametrize("name", CAPTURES)
def test_a_viewer_can_join_a_real_program_at_any_moment(new_terminal, oracle, name):
    raw = CAPTURES[name]
    for moment in random.Random(name).sample(range(len(raw)), 12):
        terminal = new_terminal()
        seen, repaint, screen = terminal.feed(raw[:moment]).output, terminal.repaint(), terminal.screen()
        direct = oracle.play(seen)
        # The two emulators differ on when an edit ends a wrapped line, which does not show.
        assert without(oracle.play(STALE, repaint), "wrapped") == without(direct, "wrapped"), moment
        assert screen == ScreenText(direct["lines"], direct["cursor"][0], min(direct["cursor"][1], 79))
        later = terminal.feed(raw[moment:]).output
        assert without(oracle.play(repaint, later), "wrapped") == without(oracle.play(seen, later), "wrapped")


def test_a_repaint_of_any_screen_is_filtered_and_shows_that_screen(new_terminal, oracle):
    terminal = new_terminal(20, 6)
    for seed in range(150):
        terminal.feed(noise(seed))
        repaint = terminal.repaint()
        assert filtered(repaint) == repaint
        assert oracle.play(repaint, size=(20, 6))["lines"] == terminal.screen().lines, seed


def test_scrollback_is_bounded(new_terminal, oracle):
    terminal = new_terminal()
    terminal.feed(b"".join(b"%d\r\n" % number for number in range(9000)))
    shown = oracle.play(terminal.repaint())
    assert shown["scrollback"] == [str(number) for number in range(9000 - 23)][-SCROLLBACK_ROWS:]
    for _ in range(20):
        terminal.feed(b"\x1b[31ma\x1b[32mb" * 4000)
    assert len(terminal.repaint()) < 2 * MAX_SCROLLBACK_BYTES


def test_a_screen_with_a_colour_in_every_cell_keeps_its_text_and_colours(new_terminal, oracle):
    terminal = new_terminal(200, 80)
    seen = b"".join(
        terminal.feed(b"".join(b"\x1b[38;2;%d;%d;0m%d" % (row, col, col % 10) for col in range(200))).output
        for row in range(80)
    )
    assert oracle.play(terminal.repaint(), size=(200, 80)) == oracle.play(seen, size=(200, 80))


def test_resizing_reflows_the_screen(new_terminal, oracle):
    terminal = new_terminal(10, 4)
    terminal.feed(b"0123456789abcde\r\n$ ")
    terminal.resize(20, 3)
    assert terminal.screen() == ScreenText(["0123456789abcde", "$", ""], 1, 2)
    assert oracle.play(terminal.repaint(), size=(20, 3))["lines"] == terminal.screen().lines


def test_a_resize_through_a_wide_character_can_be_repainted(new_terminal, oracle):
    terminal = new_terminal(10, 3)
    terminal.feed("$ vi\x1b[?1049h\x1b[Habc日本\r\nnext".encode())
    terminal.resize(4, 3)
    repaint = terminal.repaint()
    assert oracle.play(repaint, size=(4, 3))["lines"] == terminal.screen().lines == ["abc", "next", ""]
    leave = terminal.feed(b"\x1b[?1049l").output
    assert oracle.play(repaint, leave, size=(4, 3))["lines"][0] == terminal.screen().lines[0] == "$ vi"


def test_a_wide_character_in_line_drawing_mode_keeps_its_two_cells(new_terminal, oracle):
    terminal = new_terminal()
    terminal.feed("\x1b(0日q".encode())
    assert oracle.play(terminal.repaint())["lines"][0] == "  ─"


@pytest.mark.parametrize("size", [(1, 24), (80, 1), (MAX_COLS + 1, 24), (80, MAX_ROWS + 1)])
def test_a_size_out_of_range_is_refused(new_terminal, size):
    terminal = new_terminal(MAX_COLS, MAX_ROWS)
    with pytest.raises(ValueError, match="2 to 500 columns"):
        terminal.resize(*size)
    assert (terminal.cols, terminal.rows) == (MAX_COLS, MAX_ROWS)


def test_input_modes_end_with_their_program(new_terminal, oracle):
    terminal = new_terminal()
    seen = terminal.feed(b"\x1b[?1;1003;1004;1006;2004h\x1b=\x1b[?25l").output
    assert oracle.play(seen, terminal.reset_input_modes()) == oracle.play()
    assert oracle.play(terminal.repaint()) == oracle.play()


@pytest.mark.parametrize(
    "before", ["", "\x1b[44m\x1b[3;9Hold", "\x1b[2;5r\x1b[9;1Hbelow the margins", "\x1b[?1049h", "\x1b)0"]
)
def test_a_flood_leaves_the_same_screen_and_history_whole_as_in_small_pieces(before):
    chance = random.Random(before)
    for shift in (b"", b"\x0e"):
        flood = shift + b"\r\n".join(
            bytes(chance.choices(b"ab \t\x08", k=chance.randint(0, 30))) for _ in range(3000)
        )
        whole, pieces = Emulator(20, 10), Emulator(20, 10)
        for emulator, step in ((whole, len(flood)), (pieces, 500)):
            emulator.feed(before.encode())
            for start in range(0, len(flood), step):
                emulator.feed(flood[start : start + step])
        assert repaint(whole, MAX_SCROLLBACK_BYTES) == repaint(pieces, MAX_SCROLLBACK_BYTES)
