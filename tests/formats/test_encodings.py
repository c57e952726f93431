import io

import pytest

from sessions.formats.encoding import text_codec
from sessions.formats.inspection.previews import diff
from tests.formats.support import notes, view


@pytest.mark.parametrize(
    ("codec", "name", "header", "value"),
    [
        ("cp1250", "Windows-1250", "Datum;Částka", "9 Kč"),
        ("cp1250", "Windows-1250", "Data;Opis", "Płatność kartą"),
        ("cp932", "Shift JIS", "日付;摘要;金額", "ﾌﾘｺﾐ ﾔﾏﾀﾞ;1"),
        ("cp932", "Shift JIS", "date;city", "東京"),
        ("cp1252", "Windows-1252", "Date;Libellé", "Chèque"),
    ],
)
def test_a_value_that_fills_a_column_does_not_mislead_the_guess(codec, name, header, value):
    text = f"{header}\n" + "".join(f"{day};{value}\n" for day in range(300))
    shown = view("a.txt", text.encode(codec))
    assert (shown["text"], shown["encoding"]) == (text, codec)
    assert f"Read as {name}, a guess" in notes(shown)


@pytest.mark.parametrize(
    ("name", "data", "text"),
    [
        ("Windows-1250", b"K\xe8", "Kč"),
        ("Shift-JIS", b"\x89~", "円"),
        ("UTF-16", "\ufeffé".encode("utf-16-be"), "é"),
        ("utf-16le", "円".encode("utf-16-le"), "円"),
        ("utf8", b"\xef\xbb\xbfa\xff", "a\\xff"),
        ("latin-1", b"\xff\xfeplain!", "ÿþplain!"),
        ("ascii", b"a\0\0\1", "a\\x00\\x00\\x01"),
    ],
)
def test_a_chosen_encoding_beats_the_guess_and_the_byte_order_mark(name, data, text):
    shown = view("a.txt", data, codec=text_codec(name))
    assert shown["text"] == text
    assert "as you chose" in notes(shown)


@pytest.mark.parametrize(
    "name", ["klingon", "base64", "rot13", "zlib", "unicode_escape", "idna", "utf-7", "\0"]
)
def test_only_text_encodings_can_be_chosen(name):
    with pytest.raises(ValueError, match="Name a code page"):
        text_codec(name)


@pytest.mark.parametrize("old_codec", ["cp1250", "utf-8"])
def test_a_diff_takes_the_chosen_encoding(old_codec):
    old, new = "1 Kč\n".encode(old_codec), "2 Kč\n".encode("cp1250")
    changes = diff(io.BytesIO(old), len(old), io.BytesIO(new), len(new), codec="cp1250")
    assert [line["text"] for line in changes["lines"]] == ["1 Kč", "2 Kč"]
    assert "Read as Windows-1250" in notes(changes)
