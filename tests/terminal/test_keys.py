import pytest

from runtimes.terminal.keys import PasteBracket, is_passive


@pytest.mark.parametrize(
    "data", [b"\x1b[I", b"\x1b[O\x1b[I", b"\x1b[<35;10;5M", b"\x1b[<65;1;1M", b"\x1b[MC\xc8!", b"\x1b[M`!!"]
)
def test_looking_is_passive(data):
    assert is_passive(data)


@pytest.mark.parametrize(
    "data",
    [b"a", b"\x1b", b"\x1b[A", b"\x1b[Ia", b"\x1b[<0;10;5M", b"\x1b[<16;1;1m", b"\x1b[M !!", b"\x1b[<35;1"],
)
def test_typing_and_clicking_are_not(data):
    assert not is_passive(data)


@pytest.mark.parametrize(
    ("messages", "end"),
    [
        ([b"plain"], b""),
        ([b"\x1b[200~a", b"b"], b"\x1b[201~"),
        ([b"\x1b[200~a\x1b[2", b"0", b"1~"], b""),
        ([b"\x1b[200~a\x1b[201~\x1b[200", b"~b"], b"\x1b[201~"),
    ],
)
def test_only_an_open_paste_is_closed(messages, end):
    bracket = PasteBracket()
    for message in messages:
        bracket.follow(message)
    assert (bracket.close(), bracket.close()) == (end, b"")
