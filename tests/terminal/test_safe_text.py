import random
import re

import pytest

from runtimes.terminal.safe_text import MAX_HELD_BYTES, SafeText, head_and_tail, label, safe_text
from tests.terminal.support import CAPTURES, cut, noise


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"a\n\n\tb", "a\n\n\tb"),
        (b"a\r\nb\rc", "a\nb\\rc"),
        (b"\x1b[1;38:5:9mred\x1b(B\x1b[m \x1b[01;31m\x1b[Kgrep\x1b[m\x1b[K", "red grep"),
        (b"\x1b]52;c;?\x07\x1b[2J\x08\x7f", "\\x1b]52;c;?\\x07\\x1b[2J\\x08\\x7f"),
        (b"\xff\xfe\x00", "\ufffd\ufffd\\x00"),
        ("\u009b\u202e\u2066日🙂".encode(), "\\x9b\\u202e\\u2066日🙂"),
        (b"\x1b\x1b[m[2J", "\\x1b[2J"),
        (b"\xc2\x1b[m\x9b", "\ufffd\ufffd"),
    ],
)
def test_safe_text(data, text):
    assert safe_text(data) == text


def test_no_control_survives():
    text = safe_text(b"".join(map(noise, range(200))))
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", text)


def test_a_stream_resumed_before_its_held_bytes_has_no_gap_or_repeat():
    pieces = [
        b"\x1b",
        b"[",
        b"(B",
        b"m",
        b"K",
        b"\x1b[",
        b"\x1b[m",
        b"1" * 32,
        b"\r",
        b"\n",
        b"\xf0\x9f",
        b"\x99",
    ]
    colours = [b"".join(random.Random(seed).choices(pieces, k=60)) for seed in range(500)]
    for seed, data in enumerate([*CAPTURES.values(), *map(noise, range(100)), *colours]):
        stream, text, offset = SafeText(), "", 0
        for chunk in cut(data, seed):
            text += stream.feed(chunk)
            offset += len(chunk)
            assert stream.held <= MAX_HELD_BYTES
            assert text + safe_text(data[offset - stream.held :]) == safe_text(data), seed
        assert text + stream.finish() == safe_text(data)


def test_head_and_tail_count_the_characters_that_the_cuts_break():
    face = "🙂".encode()
    assert head_and_tail(b"a" + face[:2], 100, face[1:] + b"z") == "a\n[... 105 bytes left out ...]\nz"
    assert head_and_tail(b"a\n", 1, b"z") == "a\n[... 1 byte left out ...]\nz"
    assert head_and_tail(face[:2], 0, face[2:]) == "🙂"


def test_a_label_is_one_inert_line():
    assert label("résumé 日本 👩\u200d💻.txt") == "résumé 日本 👩\u200d💻.txt"
    assert label("a\n\tb\x1b[31m\u202egpj\u2028\u200b\udcff") == r"a\n\tb\x1b[31m\u202egpj\u2028\u200b\udcff"
