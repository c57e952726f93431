import sys
import tracemalloc

import pytest

from runtimes.terminal.emulator import character_width
from runtimes.terminal.filter import MAX_BULK_STRING_CHARS, MAX_STRING_CHARS, Filter, takes_a_cell
from tests.terminal.support import CAPTURES, cut, filtered, noise, without

ATTACKS = {
    "clipboard write": (b"\x1b]52;c;ZXZpbA==\x07", b"", ["clipboard"]),
    "clipboard read": (b"\x1b]052;c;?\x1b\\", b"", ["clipboard"]),
    "clipboard through tmux": (b"\x1bPtmux;\x1b\x1b]52;c;ZXZpbA==\x07\x1b\\", b"", ["clipboard"]),
    "title report": (b"\x1b]2;evil\x07\x1b[21t", b"", ["title_report"]),
    "disguised title report": (b"\x1b\x7f[0\x0021t", b"", ["title_report"]),
    "DECRQSS": (b"\x1bP$qevil\x1b\\", b"", ["setting_report"]),
    "file transfer": (b"\x1b]1337;File=name=YQ==:ZXZpbA==\x07", b"", ["file_transfer"]),
    "key definition": (b"\x1bP1;1|17/6576696c\x1b\\", b"", ["key_definition"]),
    "font": (b"\x1b]50;?\x07", b"", ["font"]),
    "C1 control": ("\u009b6n".encode(), "\ufffd6n".encode(), ["c1_control"]),
    "raw C1 byte": (b"\x9b6n", "\ufffd6n".encode(), []),
    "bidi control": ("\u202eexe".encode(), "\ufffdexe".encode(), ["bidi_control"]),
    "huge repeat": (b"x\x1b[2147483647b", b"x\x1b[80b", []),
    "huge scroll": (b"\x1b[2147483647T", b"\x1b[24T", []),
    "repeat of a cluster": ("e\u0301\x1b[80b".encode(), "e\u0301".encode(), []),
    "endless OSC": (b"\x1b]0;evil\r\n", b"\r\n", ["unterminated_string"]),
    "endless APC": (b"\x1b_evil\x07\n", b"\n", ["unterminated_string"]),
    "overlong CSI": (b"\x1b[" + b"1;" * 200 + b"n", b"", []),
    "a query inside a query": (b"\x1b[\x1b[>q6n", b"6n", []),
}


@pytest.mark.parametrize(("attack", "shown", "kinds"), ATTACKS.values(), ids=ATTACKS)
def test_an_attack_split_at_any_byte_reaches_nobody(new_terminal, attack, shown, kinds):
    terminal = new_terminal()
    data = b"\r" + attack + b"later"
    splits = [[data[:at], data[at:]] for at in range(len(data))] + [[bytes([byte]) for byte in data]]
    for chunks in splits:
        results = [terminal.feed(chunk) for chunk in chunks]
        assert b"".join(fed.output for fed in results) == b"\r" + shown + b"later"
        assert not any(fed.replies for fed in results)
        assert [kind for fed in results for kind in fed.blocked] == kinds
        assert "later" in "".join(terminal.screen().lines)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (b"\x1b]0;title\x07\x1b[22;0;0t\x1b[>4;2m\x1b[?4m\x1b[?u\x1bPzz\x1b\\\x1b[0%m\x1bP$q q\x1b\\", b""),
        (b"\x1b]8;;https://example.com\x1b\\label\x1b]8;;\x1b\\", b"label"),
        (b"\x1b]11;#000000\x07\x1b]4;1;#000000\x07\x1b[8m\x1b[8;1;1t\x05\x7f", b""),
        (b"\x1b[?3;1000;9999;1006h", b"\x1b[?1000h\x1b[?1006h"),
        (b"\x1b[38:2::1:2:3;4:3;48:5:9m", b"\x1b[38;2;1;2;3m\x1b[4:3m\x1b[48;5;9m"),
        (b"\x1b[38;5;256;1m\x1b[38;2;1m\x1b[38m", b"\x1b[1m\x1b[38;2;1;0;0m"),
        (b"\x1b[1\n;2H", b"\n\x1b[1;2H"),
        (b"\x1b[31\x18m", b"m"),
    ],
)
def test_harmless_sequences_are_dropped_or_rewritten_without_a_notice(raw, expected):
    result = Filter(80, 24).feed(raw)
    assert (result.output, result.blocked) == (expected, [])


@pytest.mark.parametrize(
    ("start", "limit"), [(b"\x1b]0;", MAX_STRING_CHARS), (b"\x1b]52;", MAX_BULK_STRING_CHARS)]
)
def test_a_string_with_no_end_and_no_line_break_hides_a_bounded_amount(start, limit):
    data = start + b"A" * limit + b"later"
    assert filtered(data) == filtered(*cut(data, seed=0)) == b"A" * (len(start) - 2) + b"later"


@pytest.mark.parametrize("start", [b"\x1b]52;", b"\x1bP", b"\x1b[", b"\x1b"])
@pytest.mark.parametrize("filler", [b"1", b" ", b"\x00"])
def test_memory_stays_bounded(start, filler):
    output_filter, chunk = Filter(80, 24), filler * 65536
    tracemalloc.start()
    try:
        output_filter.feed(start)
        for _ in range(12):
            output_filter.feed(chunk)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 32 * 1024


def test_a_flood_of_whole_screen_changes_is_cut_short():
    output_filter = Filter(500, 200)
    result = output_filter.feed(b"\x1bc" * 32_000 + b"later")
    assert (result.output, result.blocked) == (b"\x1bc" * 1000 + b"later", ["flood"])
    assert output_filter.feed(b"\x1bc").output == b"\x1bc"


def test_nothing_that_the_emulator_joins_to_a_cluster_can_be_repeated():
    joining = [
        character for character in map(chr, range(sys.maxunicode + 1)) if not character_width(character)
    ]
    assert len(joining) > 2000
    assert list(filter(takes_a_cell, joining)) == []


def test_bells_are_throttled(new_terminal):
    assert new_terminal().feed(b"a\a" * 1000).output == b"a\a" + b"a" * 999


@pytest.mark.parametrize("name", ["bash", "vim", "tmux", "top"])
def test_real_programs_look_the_same_filtered(oracle, name):
    for sixth in range(1, 7):
        raw = CAPTURES[name][: len(CAPTURES[name]) * sixth // 6]
        result = Filter(80, 24).feed(raw)
        assert without(oracle.play(result.output), "replies") == without(oracle.play(raw), "replies")
        assert result.blocked == []


def test_any_chunking_gives_the_same_output():
    for seed, raw in enumerate([*CAPTURES.values(), *map(noise, range(500))]):
        whole = filtered(raw)
        assert filtered(*cut(raw, seed)) == whole, seed
        assert filtered(*(bytes([byte]) for byte in raw)) == whole, seed


def test_filtering_twice_changes_nothing():
    for seed, raw in enumerate([*CAPTURES.values(), *map(noise, range(1000))]):
        once = filtered(raw)
        again = Filter(80, 24).feed(once)
        assert (again.parts, again.blocked) == ([once], []), seed


def test_filtered_output_never_makes_the_browser_reply(oracle):
    assert oracle.play(CAPTURES["vim"])["replies"]
    output = filtered(*CAPTURES.values(), *map(noise, range(1000)))
    assert oracle.play(output)["replies"] == ""
