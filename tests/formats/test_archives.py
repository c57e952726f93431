import bz2
import gzip
import io
import lzma
import os
import random
import re
import struct
import subprocess
import tarfile
import tracemalloc
import zipfile
import zlib

import pytest
import zstandard

from runtimes.base.sizes import MIB
from sessions.formats.archives.entries import BadArchive, Limits
from sessions.formats.archives.paths import top_folder
from sessions.formats.archives.reader import read_files
from tests.content.support import tar_entry, tar_of, unpack, zip_of, zip_with_raw_name

COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
}
PROJECT = {"a.txt": b"one\n" * 100_000, f"{'long' * 40}/Größe.csv": b"1;2\n", "empty": b""}
either = pytest.mark.parametrize("pack", [zip_of, tar_of])
compressed = pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)


def refused(data, reason, **options):
    with pytest.raises(BadArchive, match=re.escape(reason)):
        unpack(data, **options)


def refused_in_little_memory(data, reason, **limits):
    tracemalloc.start()
    try:
        with pytest.raises(BadArchive, match=re.escape(reason)):
            list(read_files(io.BytesIO(data), Limits(**limits)))
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", ["--format=gnu", "--format=pax -z", "--label=backup"])
def test_what_tar_makes(tmp_path, options):
    for path, content in PROJECT.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(content)
    assert (
        unpack(subprocess.check_output(["tar", "-cf", "-", *options.split(), "."], cwd=tmp_path)) == PROJECT
    )


@compressed
def test_compressed_tars_in_one_stream_or_several(compress):
    plain = tar_of(PROJECT)
    assert unpack(compress(plain)) == PROJECT
    assert unpack(compress(plain[:700]) + compress(plain[700:]) + bytes(512)) == PROJECT
    refused(compress(plain)[:-2], "cut short")
    refused(compress(b"a,b\n" * 500), "no tar inside")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_zip64_with_data_descriptors(method, monkeypatch):
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError

    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    with zipfile.ZipFile(pipe := Pipe(), "w", method) as archive:
        for name, content in PROJECT.items():
            with archive.open(name, "w", force_zip64=True) as entry:
                entry.write(content)
    assert b"PK\x07\x08" in pipe.getvalue()
    assert b"PK\x06\x06" in pipe.getvalue()
    assert unpack(pipe.getvalue()) == PROJECT


@either
def test_macos_and_windows_habits(pack):
    names = ["./p/cafe\u0301.txt", "p\\sub\\b.txt", "__MACOSX/p/._b", "p/.DS_Store", "._p", "p/.env"]
    found = unpack(pack(dict.fromkeys(names, b"x")))
    assert list(found) == ["p/caf\u00e9.txt", "p/sub/b.txt", "p/.env"]
    assert top_folder(found) == "p"
    assert top_folder(["p"]) is top_folder(["p/a", "q/a"]) is top_folder(["p/a", "b"]) is None


def test_names_with_no_utf8_flag():
    for name, encoding in [
        ("報告.txt", "utf-8"),
        ("Größe/Übersicht.csv", "cp850"),
        ("søn", "cp850"),
        ("café.txt", "cp437"),
    ]:
        assert list(unpack(zip_with_raw_name(name.encode(encoding)))) == [name]
    # The second byte of 表 is a backslash.
    for name, encoding in [
        ("予定表.txt", "cp932"),
        ("dataテスト", "cp932"),
        ("Итог", "cp866"),
        ("łódź", "cp852"),
    ]:
        data = zip_with_raw_name(name.encode(encoding))
        refused(data, f"It looks like {encoding}.")
        assert list(unpack(data, encoding)) == [name]
    old = tar_of({"café": b""}, format=tarfile.GNU_FORMAT, encoding="latin-1")
    refused(old, "name_encoding")
    assert list(unpack(old, "iso8859-1")) == ["café"]


def test_the_unicode_path_field_counts_only_while_it_matches():
    def with_field(name, made_for):
        field = struct.pack("<BL", 1, zlib.crc32(made_for)) + name.encode()
        return zip_with_raw_name(b"old.txt", extra=struct.pack("<HH", 0x7075, len(field)) + field)

    assert list(unpack(with_field("Итог.txt", b"old.txt"))) == ["Итог.txt"]
    assert list(unpack(with_field("Итог.txt", b"renamed"))) == ["old.txt"]
    refused(with_field("../out", b"old.txt"), '"../out"')


@either
@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["a/../../b"], 'has ".."'),
        (["..\\b"], 'has ".."'),
        (["/b"], "is an absolute"),
        (["\\\\server\\b"], "is an absolute"),
        (["C:\\b"], "is an absolute"),
        (["a", "./a"], "is in the archive twice"),
        (["\u00e9", "e\u0301"], "is in the archive twice"),
        (["a", "a/b/c"], "needs a folder"),
        (["a/b/c", "a"], "is both a file and a folder"),
        (["é" * 128], "has a name of more than 255"),
        (["a/" * 64 + "b"], "is more than 64 levels"),
        (["/".join(["a" * 200] * 6)], "has a path of more than"),
    ],
)
def test_bad_paths(pack, names, reason):
    refused(pack(dict.fromkeys(names, b"x")), f'{names[-1][-50:]}" {reason}')


def test_what_is_not_a_plain_file():
    for kind, reason in {b"1": "hard link", b"3": "device", b"6": "device"}.items():
        refused(tar_of({tar_entry("x", type=kind): b""}), f'"x" is a {reason}')
    refused(tar_of({tar_entry("x", pax_headers={"GNU.sparse.major": "1"}): b""}), "sparse")
    refused(zip_with_raw_name(b"a\0b.txt"), "NUL")
    refused(zip_of({"x": b"1"}, zipfile.ZIP_LZMA), "not supported")
    locked = bytearray(zip_of({"x": b"1"}))
    locked[locked.index(b"PK\x01\x02") + 8] |= 1
    refused(locked, '"x" is encrypted')
    refused(zip_of({"only/": b""}), "holds no files")
    refused(b"", "neither a zip nor a tar")


def test_damage_is_never_taken_for_the_end():
    tar, stored = tar_of({"a": b"1", "b": b"2" * 600}), zip_of({"a": b"content"}, zipfile.ZIP_STORED)
    refused(tar[:1024], 'cut short after "a"')
    refused(tar[:1600], '"b" is damaged')
    refused(tar[:1024] + b"!" + tar[1025:], 'cut short after "a"')
    refused(tar[:1024] + bytes(512) + tar[1536:], 'cut short after "a"')
    refused(stored.replace(b"content", b"CONTENT"), '"a" is damaged')
    refused(stored[:-30], "cut short")


@either
def test_each_limit(pack):
    data = pack({"a": b"12345", "b": b"123456"})
    assert len(unpack(data, files=2, file_bytes=6, total_bytes=11)) == 2
    refused(data, '"b" is past the limit of 1 files', files=1)
    refused(data, '"b" is larger than 5 bytes', file_bytes=5)
    refused(data, '"b" takes the files past 10 bytes', total_bytes=10)
    refused(pack({"a/b/c/d": b""}), "2 folders", files=2)
    refused(pack({f"._{n}": b"" for n in range(7)}), "6 entries", files=2)


@compressed
def test_a_bomb_is_stopped_early_even_in_a_dropped_file(compress):
    bomb = compress(tar_entry("._bomb", size=1024 * MIB).tobuf()) + compress(bytes(16 * MIB)) * 2
    refused_in_little_memory(bomb, '"._bomb" expands the archive')


def test_a_zip_that_understates_a_bomb():
    data = bytearray(zip_of({"bomb": bytes(48 * MIB)}, zipfile.ZIP_BZIP2))
    refused_in_little_memory(data, '"bomb" expands')
    struct.pack_into("<L", data, data.index(b"PK\x01\x02") + 24, 10)
    refused_in_little_memory(data, '"bomb" is damaged')


def test_honest_repetitive_files_pass():
    for content in (bytes(5 * MIB), b"2025-01-01 00:00:00 INFO health check passed\n" * 400_000):
        assert unpack(zip_of({"a": content})) == {"a": content}


def test_huge_headers_and_windows_cost_no_memory():
    for kind in (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME):
        header = tar_entry("x", type=kind, size=1024 * MIB).tobuf(tarfile.GNU_FORMAT)
        refused_in_little_memory(gzip.compress(header) + gzip.compress(bytes(MIB)) * 64, "extended headers")
    one = zip_of({"a": b""})
    start, end = one.index(b"PK\x01\x02"), one.index(b"PK\x05\x06")
    for count, reason in ((200_000, "150,000 entries"), (600_000, "list of entries")):
        directory = one[start:end] * count
        ending = struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 1, 1, len(directory), start, 0)
        refused_in_little_memory(one[:start] + directory + ending, reason)
    tar = tar_of({"a": os.urandom(100)})
    refused(lzma.compress(tar), "over 1 MiB of memory", decompressor_bytes=MIB)
    stream = zstandard.ZstdCompressor().compressobj()
    refused(stream.compress(tar) + stream.flush(), "over 1 MiB of memory", decompressor_bytes=MIB)


def with_valid_checksums(data):
    """Or nearly every change to a tar's header would stop at its checksum."""
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(data[at : at + 512])[0]
    return data


def test_a_mutated_archive_is_refused_or_gives_safe_paths():
    chance, files = random.Random(4), {"top/é.txt": b"abc" * 40, "top/" + "n" * 120: b"", "b/c": b"1"}
    tars = [tar_of(files, format=form)[:6144] for form in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)]
    zips = [zip_of(files, method) for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2)]
    seeds = [*tars, *tars, *zips, *(compress(tars[0]) for compress in COMPRESSORS.values())]
    pieces = [
        b"../",
        b"/",
        b"\\",
        b"\0",
        b"C:",
        b"\xff" * 4,
        b"\xff" * 8,
        b"\x80",
        b"-1",
        b"9999",
        b"x",
        b"L",
    ]
    passed = 0
    for _ in range(4000):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 4)):
            at, piece = chance.randrange(len(data)), chance.choice([*pieces, chance.randbytes(2)])
            data[at : at + (len(piece) if chance.random() < 0.9 else chance.randrange(50))] = piece
        try:
            found = unpack(with_valid_checksums(data))
        except BadArchive as error:
            assert str(error).encode()  # noqa: PT017
            continue
        passed += 1
        for part in (part for path in found for part in path.encode().split(b"/")):
            assert part not in (b"", b".", b"..")
            assert re.fullmatch(rb"[^\0\\]{1,255}", part)
    assert 200 < passed < 3800
