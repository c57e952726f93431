import re

import pytest

from runtimes.terminal.terminal import REPLY_BURST
from tests.terminal.support import noise


@pytest.mark.parametrize(
    "raw",
    [
        b"\x1b[c\x1b[>c\x1b[5n",
        b"\x1b[6nab\x1b[6n\r\n\xe6\x97\xa5\x1b[?6n",
        b"\x1b[?2004$p\x1b[?2004h\x1b[?2004$p\x1b[?2026$p\x1b[?2027$p\x1b[4$p\x1b[4h\x1b[4$p",
    ],
)
def test_replies_are_the_ones_xterm_js_would_give(new_terminal, oracle, raw):
    assert new_terminal().feed(raw).replies.decode() == oracle.play(raw)["replies"] != ""


@pytest.mark.parametrize(
    ("raw", "reply"),
    [
        (b"\x1b[18t", b"\x1b[8;24;80t"),
        (b"\x1b[5;10r\x1b[?6h\x1b[2;3H\x1b[6n", b"\x1b[2;3R"),
        (b"\x1b]11;?\x07", b"\x1b]11;rgb:1111/1515/1c1c\x1b\\"),
        (b"\x1b]10;?;?\x1b\\", b"\x1b]10;rgb:d8d8/dede/e9e9\x1b\\\x1b]11;rgb:1111/1515/1c1c\x1b\\"),
        (b"\x1b]4;67;?;255;?\x07", b"\x1b]4;67;rgb:5f5f/8787/afaf\x1b\\\x1b]4;255;rgb:eeee/eeee/eeee\x1b\\"),
        (b"\x1b[>q\x1b[?u\x1bP+q544e\x1b\\\x1b]4;256;?\x07\x1b[?99999999$p\x05", b""),
    ],
)
def test_a_query_is_answered_and_never_shown(new_terminal, raw, reply):
    assert new_terminal().feed(raw).replies == reply


def test_replies_are_rate_limited(new_terminal, monkeypatch):
    now = 0.0
    monkeypatch.setattr("runtimes.terminal.terminal.time.monotonic", lambda: now)
    terminal = new_terminal()
    assert terminal.feed(b"\x1b[5n" * 10_000).replies == b"\x1b[0n" * REPLY_BURST
    assert terminal.feed(b"\x1b[5n").replies == b""
    now += 1
    assert terminal.feed(b"\x1b[5n").replies == b"\x1b[0n"


def test_replies_hold_only_constants_and_numbers(new_terminal):
    terminal = new_terminal()
    replies = b"".join(terminal.feed(noise(seed)).replies for seed in range(200))
    assert re.fullmatch(rb"(\x1b\[[?>]?[0-9;]+(c|n|R|t|\$y)|\x1b\][0-9;]+rgb:[0-9a-f/]+\x1b\\)+", replies)
