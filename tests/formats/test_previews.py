import bz2
import gzip
import io
import lzma
import tarfile

import pytest
import zstandard
from PIL import Image

from sessions.formats.archives import listing
from sessions.formats.encoding import SAMPLE_BYTES
from sessions.formats.inspection import previews, rendering
from sessions.formats.inspection.previews import render_image
from tests.content.support import tar_entry, zip_with_raw_name
from tests.formats.support import (
    IMAGE_FORMATS,
    SAVED_TEXTS,
    Huge,
    animation,
    image,
    notes,
    pages,
    tarred,
    view,
    zipped,
)

ROWS = [["Konto", "Betrag", "Notiz"], ["007", "-1,50", "Müller €"], ["1E5", "2,00", ""]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16le", "utf-16be", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_reads_the_same_however_it_was_saved(delimiter, end, encoding):
    lines = (delimiter.join(f'"{cell}"' if delimiter in cell else cell for cell in row) for row in ROWS)
    table = view("a.csv", "".join(line + end for line in lines).encode(encoding))
    assert [table["header"], *table["rows"]] == ROWS
    assert (table["title_lines"], table["first_row"], table["has_more"]) == ([], 2, False)


@pytest.mark.parametrize(
    ("content", "titles", "grid"),
    [
        ("sep=;\na,x;b\n1,2;3\n", [], [["a,x", "b"], ["1,2", "3"]]),
        ("Totals, May\n\na;b;c\n1;2;3\n", ["Totals, May"], [["a", "b", "c"], ["1", "2", "3"]]),
        ("Totals,,\n,,\na,b,c\n1,2,3\n", ["Totals"], [["a", "b", "c"], ["1", "2", "3"]]),
        (
            "From,May\na,b,c\n1,2,3\n4,5,6\n",
            ["From,May"],
            [["a", "b", "c"], ["1", "2", "3"], ["4", "5", "6"]],
        ),
        (",a\n0,x\n1,y\n", [], [["", "a"], ["0", "x"], ["1", "y"]]),
        ("a,b\n\n1,2\n", [], [["a", "b"], ["", ""], ["1", "2"]]),
        ("a,b\n1\n1,2,3\n4,5\n", [], [["a", "b", ""], ["1", "", ""], ["1", "2", "3"], ["4", "5", ""]]),
        ("a,b\n1,2,3\n", [], [["a", "b", ""], ["1", "2", "3"]]),
        ('a,b\n"x\r\ny", 2 \n', [], [["a", "b"], ["x\ny", "2 "]]),
        ('a, b\n1, "x, y"\n', [], [["a", "b"], ["1", "x, y"]]),
        ('"a;x",b\n"1;2",3\n', [], [["a;x", "b"], ["1;2", "3"]]),
        ("name\nann\n", [], [["name"], ["ann"]]),
        ("a,b\n\u202e1,\x1b[31m\n", [], [["a", "b"], ["\\u202e1", "\\x1b[31m"]]),
        ("имя;город\nЮлия;Москва\n".encode("cp1251"), [], [["имя", "город"], ["Юлия", "Москва"]]),
    ],
)
def test_awkward_tables(content, titles, grid):
    table = view("a.csv", content)
    assert table["title_lines"] == titles
    assert [table["header"], *table["rows"]] == grid


@pytest.mark.parametrize("encoding", SAVED_TEXTS)
def test_a_short_table_in_each_common_encoding(encoding):
    table = view("a.csv", SAVED_TEXTS[encoding].encode(encoding))
    assert [table["header"], *table["rows"]] == [
        line.split(";") for line in SAVED_TEXTS[encoding].splitlines()
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "cp932"])
@pytest.mark.parametrize("padding", range(3))
def test_a_character_that_the_sample_cuts_in_two_changes_no_guess(encoding, padding):
    text = "x" * padding + "日本語のテキストです。" * (SAMPLE_BYTES // 20)
    assert view("a.txt", text.encode(encoding))["text"][:50] == text[:50]


def test_a_coloured_log_is_text():
    assert view("a.log", "\x1b[32mok\x1b[0m\n" * 9)["text"] == "\\x1b[32mok\\x1b[0m\n" * 9


def test_table_pages_hold_every_row_once():
    found = pages("a.csv", "Title\nn,m\n" + "".join(f"{n},x\n" for n in range(450)))
    assert [row[0] for page in found for row in page["rows"]] == [str(n) for n in range(450)]
    assert [page["first_row"] for page in found] == [3, 203, 403]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("a,b\n1," + "x" * 3000, "cuts 1 cell"),
        ("a," * 300, "200 of 301 columns"),
        ('a,b\n1,2\n"' + "x" * 200_000, "unclosed quote"),
        ("a,b\n1,2,3\n4,5\n", "more or fewer cells"),
        ('a, b\n1, "x, y"\n', "Spaces at the start"),
        ("a;é\n".encode("cp1252"), "Windows-1252, a guess"),
    ],
    ids=range(6),
)
def test_a_table_says_what_it_leaves_out_or_guesses(content, note):
    assert note in notes(view("a.csv", content))


def test_a_large_table_shows_no_half_row(monkeypatch):
    monkeypatch.setattr(previews, "MAX_TABLE_BYTES", 14)
    table = view("a.csv", "a,b\n1,2\n3,456789\n")
    assert table["rows"] == [["1", "2"]]
    assert "only the start" in notes(table)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_pages_hold_all_of_the_file(encoding, end):
    text = "".join(f"{n},é\u0a0a\u0100\n" for n in range(9000)) + "a😀€" * 30_000 + "\nend"
    found = pages("a.csv", text.replace("\n", end).encode(encoding), as_text=True)
    seen = ""
    for page in found:
        assert page["first_line"] == seen.count("\n") + 1
        seen += page["text"]
    assert seen == text


def test_markup_is_only_text():
    shown = view("a.svg", "<svg onload='x'/>")
    assert (shown["kind"], shown["text"]) == ("text", "<svg onload='x'/>")


def test_a_hex_dump_is_paged():
    first, second = pages("a.bin", bytes(4096) + b"<A\xff")
    assert first["kind"] == "binary"
    assert second["text"].split() == ["00001000", "3c", "41", "ff", "|<A.|"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_a_tar_is_listed(pack):
    shown = view("a", pack(tarred({"a\u202e": bytes(70_000), "b": b"1"}, links=[("c", "/etc")])))
    assert [tuple(entry.values()) for entry in shown["entries"]] == [
        ("a\\u202e", 70_000),
        ("b", 1),
        ("c -> /etc", 0),
    ]
    assert len(shown["notes"]) == 1


def test_a_large_plain_tar_is_listed_without_being_read():
    head = tar_entry("large", size=Huge.size - 2048).tobuf(tarfile.GNU_FORMAT)
    file = Huge(head=head, tail=tar_entry("last").tobuf() + bytes(1024))
    shown = previews.preview("a.tar", file, file.size)
    assert ([entry["path"] for entry in shown["entries"]], len(shown["notes"])) == (["large", "last"], 1)
    assert file.bytes_read < 2 * SAMPLE_BYTES


@pytest.mark.parametrize(
    ("name", "encoding"), [("Größe.csv", "cp437"), ("予定表.txt", "cp932"), ("報告", "utf-8")]
)
def test_a_zip_is_listed_whatever_the_code_page_of_its_names(name, encoding):
    assert view("a.zip", zip_with_raw_name(name.encode(encoding)))["entries"] == [{"path": name, "size": 1}]


def test_a_zip_is_listed_in_pages_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(listing, "MAX_ENTRIES", 600)
    found = pages("a.zip", zipped({str(n): b"" for n in range(700)}))
    assert [len(page["entries"]) for page in found] == [500, 100]
    assert "too large" in notes(found[0])


def test_a_listing_stops_expanding_a_bomb(monkeypatch):
    monkeypatch.setattr(listing, "MAX_EXPANDED_BYTES", 1_000_000)
    shown = view("a.tgz", gzip.compress(tarred({"zeros": bytes(2_000_000), "next": b""})))
    assert [entry["path"] for entry in shown["entries"]] == ["zeros"]
    assert "too large" in notes(shown)


def test_members_behind_a_tars_end_are_not_passed_over_in_silence():
    assert "may hold more" in notes(view("a.tar", tarred({"a": b""}) + tarred({"b": b""})))


@pytest.mark.parametrize("form", IMAGE_FORMATS)
def test_an_image_is_measured_and_encoded_afresh(form):
    data = image(form, comment=b"unseen", icc_profile=b"unseen") + b"unseen"
    shown = view("a", data)
    assert (shown["kind"], shown["width"], shown["height"]) == ("image", 30, 20)
    assert "6 bytes after" in notes(shown)
    png = render_image(io.BytesIO(data))
    copy = Image.open(io.BytesIO(png))
    assert (copy.format, copy.size, copy.info) == ("PNG", (30, 20), {})
    assert copy.getpixel((5, 5))[0] > 240
    assert b"unseen" not in png


def test_extra_frames_are_noted():
    assert "more than one frame" in notes(view("a.gif", animation("GIF")))


def test_a_large_image_is_scaled_down_and_keeps_its_greys():
    copy = Image.open(io.BytesIO(render_image(io.BytesIO(image(size=(8192, 16), mode="I;16", color=0x8000)))))
    assert (copy.size, copy.getpixel((0, 0))) == ((4096, 8), (128, 128, 128))


@pytest.mark.parametrize(
    "data",
    [b"", b"<svg/>", image("TIFF"), image()[:45], image(size=(8000, 8000), mode="1", color=0)],
    ids=["empty", "SVG", "TIFF", "cut short", "bomb"],
)
def test_what_cannot_be_rendered(data):
    assert render_image(io.BytesIO(data)) is None


def test_a_decoder_that_runs_out_of_time_renders_nothing(monkeypatch):
    monkeypatch.setattr(rendering, "MAX_SECONDS", 0)
    assert render_image(io.BytesIO(image())) is None
