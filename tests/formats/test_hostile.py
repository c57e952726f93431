"""Whatever a file holds, nothing raises, little is read, and every string that comes back is inert."""

import gzip
import json
import random
import struct
import sys
import tarfile
import unicodedata

import pytest
import zstandard

from runtimes.base.sizes import MIB
from sessions.formats.inspection.findings import KINDS, inspect
from sessions.formats.inspection.previews import diff, preview, render_image
from sessions.formats.inspection.text import escaped
from tests.formats.support import IMAGE_FORMATS, Huge, animation, compare, image, report, tarred, view, zipped

TABLE = 'sep=;\r\nTitle\r\n\r\na;b\r\n"x\ny";-1,5\r\né;=A1\r\n'
SEEDS = [
    ("a.csv", TABLE.encode()),
    ("a.csv", TABLE[7:].encode("utf-16")),
    ("a.tsv", TABLE[7:].encode("cp1252")),
    ("package.json", b'{"scripts": {"install": "x", "pre-\\ud800": 1}}'),
    ("pyproject.toml", b"[tool.hatch.build.targets.wheel.hooks.custom]\na = 2024-01-01\n"),
    (".git/config", b"[alias]\nst = !x\n"),
    ("a.zip", zipped({"a/é": b"1", "../b": b"2"})),
    ("a.tar", tarred({"é" * 80: b"1"}, links=[("a", "b")])[:3072]),
    ("a.tgz", gzip.compress(tarred({"a": b"1"}), mtime=0)),
    ("a.zst", zstandard.compress(tarred({"a": b"1"}))),
    ("a.gif", animation("GIF")),
    *(("a", image(form, size=(4, 4))) for form in IMAGE_FORMATS),
]
PIECES = [
    b"\0",
    b"\xff" * 4,
    b'"',
    b"\r",
    b"\n",
    b";",
    b"\x1b[2J",
    "\u202e".encode(),
    b"\x00\xd8",
    b"\xc2\x9b",
]
UNSEEN = ("Cc", "Cf", "Cs", "Zl", "Zp")


def mutated(data, chance):
    for _ in range(chance.randint(1, 4)):
        at = chance.randint(0, len(data))
        piece = chance.choice([*PIECES, b"", chance.randbytes(1), chance.randbytes(4)])
        data = data[:at] + piece + data[at + chance.choice([0, len(piece), len(piece), 9, len(data)]) :]
    return data


def assert_inert(value):
    if isinstance(value, str):
        assert not [c for c in set(value) - set("\n\t\u200c\u200d") if unicodedata.category(c) in UNSEEN]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            assert_inert(item)


@pytest.mark.parametrize("seed", range(len(SEEDS)))
def test_mutated_files(seed):
    path, original = SEEDS[seed]
    chance = random.Random(seed)
    for _ in range(150):
        data = mutated(original, chance)
        for finding in report(path, data).findings:
            assert finding.kind in KINDS
            assert len(finding.detail) <= 300
            assert_inert(finding.detail)
        page = chance.choice([1, 1, 1, 2, 10**30])
        for result in (view(path, data, page=page), view(path, data, as_text=True), compare(original, data)):
            assert_inert(json.loads(json.dumps(result)))


def test_every_control_and_format_character_is_escaped():
    unseen = [c for c in map(chr, range(sys.maxunicode + 1)) if unicodedata.category(c) in UNSEEN]
    assert escaped("a".join(unseen)).replace("\n", "").replace("\t", "").isascii()


def tar_header(kind):
    member = tarfile.TarInfo("a")
    member.type, member.size = kind, 7 * 1024**3
    return member.tobuf(tarfile.USTAR_FORMAT)


@pytest.mark.parametrize(
    "shape",
    [
        {"filler": b"a"},
        {"filler": b"\0"},
        {"head": image()},
        {"head": tar_header(tarfile.XHDTYPE)},
        {"head": tar_header(tarfile.GNUTYPE_LONGNAME)},
        {"head": b"PK\3\4", "tail": struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 9, 9, 2**32 - 2, 0, 0)},
    ],
    ids=["one line", "zeros", "image", "pax header", "long name", "zip directory"],
)
def test_little_of_a_huge_file_is_read(shape):
    file = Huge(**shape)
    assert "unscanned" in {
        found.kind for found in inspect("a.csv", file, file.size, executable=False).findings
    }
    preview("a.csv", file, file.size)
    assert not preview("a.csv", file, file.size, page=10**7, as_text=True)["has_more"]
    assert diff(file, file.size, file, file.size)["lines"] == []
    assert render_image(file) is None
    assert file.bytes_read < 48 * MIB
