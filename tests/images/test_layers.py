import gzip
import os
import random
import stat
import tarfile

import pytest
import zstandard

from runtimes.base.tools import SetupError
from runtimes.images import layers, provisioning
from tests.images.making import entry, folder, hard_link, layer, link


@pytest.fixture
def unpack(tmp_path):
    def unpack(*contents, name="root", provision=False):
        paths = [tmp_path / f"layer{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        with layers.unpacked(paths, tmp_path, 8 * 2**20) as tree:
            if provision:
                provisioning.provision(tree, [], print)
            tree.write_folder(tmp_path / name)
        return tmp_path / name

    return unpack


@pytest.fixture
def outside(tmp_path):
    """A folder of the host, which must end as it began."""
    (path := tmp_path / "outside").mkdir()
    (path / "passwd").write_text("the host's")
    before = [(each, each.stat().st_ctime_ns) for each in (path, *path.iterdir())]
    yield path
    assert [(each, each.stat().st_ctime_ns) for each in (path, *path.iterdir())] == before


def files_in(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir()}


def test_whiteouts_hide_only_what_lies_below(unpack):
    lower = layer(*map(entry, ["gone", "a/old", "a/b/old", "kept/file", "again"]), link("was-link", "kept"))
    upper = layer(
        *map(entry, [".wh.gone", "a/b/new", "a/.wh..wh..opq", "again", ".wh.again", "none/.wh.x"]),
        folder("was-link"),
        entry("was-link/.wh..wh..opq"),
        folder("kept", uid=7),
    )
    root = unpack(gzip.compress(lower), zstandard.compress(upper))
    assert files_in(root) == {"a/b/new", "kept/file", "again"}
    assert (root / "kept").stat().st_uid == 7


def test_links_and_absolute_paths_stay_inside(unpack, outside):
    root = unpack(
        layer(link("etc", outside), link("up", f"{'../' * 20}{outside}"), link("file", outside / "passwd")),
        layer(entry("etc/.wh.passwd"), entry("etc/a"), entry("up/b"), entry(f"{outside}/c")),
        layer(hard_link("same", "file"), entry("file", b"ours"), link("workspace", outside)),
        provision=True,
    )
    inside = root / outside.relative_to("/")
    assert {"a", "b", "c"} < set(os.listdir(inside))
    assert "the host's" not in (inside / "passwd").read_text()
    assert (root / "same").is_symlink()
    assert (root / "file").read_text() == "ours"
    assert not (root / "workspace").is_symlink()


def test_owners_and_hard_links_are_kept_and_devices_and_setuid_bits_are_not(unpack):
    special = [
        entry(f"special{kind}", kind=kind) for kind in (tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)
    ]
    root = unpack(layer(entry("su", b"x", mode=0o6755, uid=5, gid=6), hard_link("twin", "su"), *special))
    assert files_in(root) == {"su", "twin"}
    status = (root / "twin").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, status.st_nlink) == (0o755, 5, 6, 2)


REFUSED = {
    "has `..`": lambda _: layer(entry("a/../../outside/passwd")),
    "names no file": lambda outside: layer(link("a", outside), hard_link("b", "a/passwd")),
    "hard link": lambda _: layer(folder("a"), hard_link("a/b", "a")),
    "loops": lambda _: layer(link("a", "a"), entry("a/b")),
    "deep": lambda _: layer(entry("a/" * 200 + "b")),
    "must be a folder": lambda _: layer(entry("a"), entry("a/b")),
    "impossible": lambda _: layer(entry("a", uid=2**40)),
    "more than 8 MiB": lambda _: gzip.compress(layer(entry("zeros", bytes(9 * 2**20))), 1),
    "header of more": lambda _: gzip.compress(layer(entry("a", pax_headers={"comment": "x" * 2**21})), 1),
    "more than 500 files": lambda _: layer(*(entry(f"{number}/a/b/c") for number in range(200))),
    "not a readable": lambda _: gzip.compress(layer(entry("a", os.urandom(50000))))[:30000],
}


@pytest.mark.parametrize("why", REFUSED)
def test_a_bad_layer_is_refused(unpack, outside, monkeypatch, why):
    monkeypatch.setattr(layers, "MAX_ENTRIES", 500)
    with pytest.raises(SetupError, match=why):
        unpack(REFUSED[why](outside))


def test_random_layers_unpack_inside_or_are_refused(unpack, outside):
    chance, unpacked = random.Random(1), 0

    def path():
        return "/".join(
            chance.choices(["a", "etc", "passwd", ".wh.a", ".wh..wh..opq"], k=chance.randint(1, 2))
        )

    def target():
        return chance.choice([path(), outside, outside / "passwd", "../outside", "..", "/"])

    makers = [entry, folder, *[lambda name: link(name, target())] * 3, lambda name: hard_link(name, target())]
    for number in range(150):
        content = bytearray(layer(*(chance.choice(makers)(path()) for _ in range(5))))
        if number % 5 == 0:
            content[chance.randrange(2560)] = chance.randrange(256)
        try:
            unpacked += unpack(content, name=str(number), provision=True).is_dir()
        except SetupError:
            continue
    assert unpacked > 20
