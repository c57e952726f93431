"""Seeded property tests of the format, on a bucket in memory."""

import io
import os
import random
import stat
import uuid

import pytest
from msgspec import msgpack, structs

from runtimes.base.sizes import MIB, allocated_bytes
from runtimes.bucket import fetching, manifests, objects, packs, sources, storing, streams
from runtimes.bucket.manifests import Entry, Manifest, Piece
from runtimes.bucket.sealing import Cipher, fingerprint
from runtimes.protocol.bucket import Bucket, StateRef
from runtimes.protocol.errors import NodeError

CELL = 16 * 1024
KEY = bytes(range(32))


@pytest.fixture
def bucket(monkeypatch):
    """Its objects by state and name. Cells and packs are small, so that small files have many."""
    stored = {}

    def get(bucket, state, name, length, offset=0):
        if (state, name) not in stored:
            raise NodeError("state_missing", "")
        return stored[state, name][offset : offset + length]

    monkeypatch.setattr(objects, "get", get)
    monkeypatch.setattr(objects, "put", lambda _, state, name, data: stored.update({(state, name): data}))
    monkeypatch.setattr(fetching, "_sync", lambda paths: None)
    monkeypatch.setattr(sources, "MIN_CELL_BYTES", CELL)
    monkeypatch.setattr(packs, "PACK_BYTES", 8 * CELL)
    monkeypatch.setattr(packs, "RANGE_BYTES", 3 * CELL)
    return stored


def go_on():
    pass


def new_ref():
    return StateRef(Bucket("example"), uuid.uuid4(), KEY)


def store(folder, base=None):
    ref = new_ref()
    return ref, *storing.store(ref, sources.walk(folder), base and base.id, go_on)


def fetch(ref, parent):
    (target := parent / uuid.uuid4().hex).mkdir()
    manifest = manifests.read(ref)
    targets = [(entry, target / os.fsdecode(entry.path)) for entry in manifest.entries]
    fetching.write_files(ref, manifest.places, targets, go_on)
    return target / "tree"


def failure(call, *arguments):
    with pytest.raises(NodeError) as failed:
        call(*arguments)
    return failed.value.code


def content(folder):
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        data = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[path.relative_to(folder)] = status.st_mode, status.st_mtime_ns, data
    return found


def scribble(path, chance, span=20 * CELL):
    with open(path, "r+b") as file:
        file.seek(chance.choice([chance.randrange(span), chance.randrange(20) * CELL]))
        size = chance.choice([1, 4096, CELL, chance.randrange(3 * CELL)])
        file.write(chance.choice([chance.randbytes(size), bytes(size), b"same" * (size // 4)]))


def change(tree, chance):
    paths = [tree, *sorted(tree.rglob("*"))]
    files = [path for path in paths if stat.S_ISREG(path.lstat().st_mode)]
    folder = chance.choice([path for path in paths if stat.S_ISDIR(path.lstat().st_mode)])
    new = folder / os.fsdecode(chance.choice([b"a", b"\xff\n", b".. "]) + chance.randbytes(4).hex().encode())
    action = chance.choice(["folder", "link", "file", "file", *["write"] * 8, "resize", "remove"])
    if action == "folder":
        new.mkdir(chance.choice([0o700, 0o755]))
    elif action == "link":
        new.symlink_to(chance.choice(["missing", "../gone"]))
    elif action == "file" or not files:
        new.touch(chance.choice([0o600, 0o755]))
    elif action == "write":
        scribble(chance.choice(files), chance)
    elif action == "resize":
        os.truncate(chance.choice(files), chance.randrange(30 * CELL))
    else:
        chance.choice(files).unlink()


@pytest.fixture
def tree(tmp_path):
    (folder := tmp_path / "tree").mkdir()
    return folder


@pytest.mark.parametrize("seed", range(4))
def test_each_state_comes_back_exactly_from_only_the_states_that_it_needs(bucket, tree, seed):
    chance, base = random.Random(seed), None
    for _ in range(8):
        for _ in range(chance.randrange(25)):
            change(tree, chance)
        base, size_bytes, needs = store(tree, base)
        assert size_bytes == sum(len(data) for (state, _), data in bucket.items() if state == base.id)
        for state, name in list(bucket):
            if state != base.id and (state not in needs or name == objects.MANIFEST):
                del bucket[state, name]
        assert content(fetch(base, tree.parent)) == content(tree)


def test_zeros_are_neither_stored_nor_written_and_nothing_is_in_the_clear(bucket, tree):
    with open(tree / "private-name", "wb") as file:
        file.write(b"private text" + bytes(MIB))
        file.seek(2**36)
        file.write(b"end")
    ref, size_bytes, _ = store(tree)
    assert size_bytes < 1000
    assert not any(b"private" in data for data in bucket.values())
    copy = fetch(ref, tree.parent) / "private-name"
    assert copy.stat().st_size == 2**36 + 3
    assert allocated_bytes(copy) <= 4 * 4096


def test_only_changes_are_sent_and_what_is_kept_for_them_is_bounded(bucket, tree):
    chance, sent = random.Random(0), []
    (file := tree / "file").write_bytes(chance.randbytes(size := 64 * CELL))
    base, *_ = store(tree)
    for _ in range(60):
        with open(file, "r+b") as opened:
            opened.seek(chance.randrange(size - 1))
            opened.write(chance.randbytes(2))
        base, size_bytes, needs = store(tree, base)
        sent.append(size_bytes)
        kept = [data for (state, name), data in bucket.items() if state in needs and name != objects.MANIFEST]
        assert len(needs) <= storing.MAX_NEEDS
        assert sum(map(len, kept)) < 2.02 * size
    assert sent[0] < 2 * CELL
    assert sum(sent) < 60 * size / 10
    assert content(fetch(base, tree.parent)) == content(tree)


def test_a_base_that_cannot_be_read_means_a_full_upload(bucket, tree):
    (tree / "file").write_text("text")
    base, *_ = store(tree)
    bucket[base.id, objects.MANIFEST] += b"x"
    for unreadable in (base, new_ref()):
        ref, _, needs = store(tree, unreadable)
        assert not needs
        assert content(fetch(ref, tree.parent)) == content(tree)


def test_any_change_to_an_object_is_found(bucket, tree):
    chance = random.Random(0)
    (tree / "file").write_bytes(chance.randbytes(24 * CELL))
    store(tree)
    ref, *_ = store(tree)
    whole, own = dict(bucket), [key for key in bucket if key[0] == ref.id]
    for _ in range(120):
        data = whole[key := chance.choice(own)]
        at = chance.choice([chance.randrange(len(data)), chance.randrange(64), len(data) - 1])
        flipped = data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
        other = whole[chance.choice([each for each in whole if each != key])]
        bucket[key] = chance.choice(
            [flipped, data[:at], other, data[len(data) // 2 :] + data[: len(data) // 2]]
        )
        assert failure(fetch, ref, tree.parent) in ("state_damaged", "wrong_key")
        bucket[key] = data
    assert failure(fetch, structs.replace(ref, key=bytes(32)), tree.parent) == "wrong_key"
    assert content(fetch(ref, tree.parent)) == content(tree)


@pytest.mark.parametrize(
    "entries",
    [
        *([Entry(path, "file")] for path in (b"", b"..", b"../x", b"/x", b"a/x", b"a\0")),
        [Entry(b"a", "folder"), Entry(b"a/..", "folder")],
        [Entry(b"a", "link", target=b".."), Entry(b"a/x", "file")],
        [Entry(b"a", "folder"), Entry(b"a", "link", target=b"..")],
        [Entry(b"a", "file", mode=0o4755)],
        [Entry(b"a", "file", size=1, pieces=[Piece(0, 1, b"unknown")])],
    ],
)
def test_a_manifest_that_is_sealed_well_but_names_the_wrong_things_is_refused(bucket, entries):
    manifests.write(ref := new_ref(), Manifest(entries))
    assert failure(manifests.read, ref) == "state_damaged"


def test_a_malformed_manifest_is_read_or_refused_and_never_raises_anything_else(bucket, tree):
    chance, refused = random.Random(0), 0
    for _ in range(30):
        change(tree, chance)
    ref, *_ = store(tree)
    plain, cipher = msgpack.encode(manifests.read(ref)), Cipher(KEY, ref.id)
    for _ in range(500):
        at = chance.randrange(len(plain))
        mutated = plain[:at] + chance.randbytes(chance.randrange(3)) + plain[at + 1 :]
        sealed = cipher.seal(mutated, manifests.MAGIC)
        bucket[ref.id, objects.MANIFEST] = manifests.MAGIC + fingerprint(KEY) + sealed
        try:
            manifests.read(ref)
        except NodeError as error:
            refused += error.code == "state_damaged"
    assert refused > 250


@pytest.mark.parametrize("size", [0, 1, 3 * MIB + 5])
def test_a_stream_comes_back_exactly(bucket, size):
    data, ref, copy = random.Random(0).randbytes(size) + bytes(size), new_ref(), io.BytesIO()
    streams.store_stream(ref, io.BytesIO(data), go_on)
    streams.fetch_stream(ref, copy, go_on)
    assert copy.getvalue() == data
