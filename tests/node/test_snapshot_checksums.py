import hashlib
import json
import random

import pytest

from runtimes.storage.checksums import PIECE_BYTES
from runtimes.storage.snapshots import Damaged, Snapshot

ORIGIN = {"build": "sha256:0"}


def written(folder, content):
    (snapshot := Snapshot(folder)).begin()
    (snapshot.folder / "pages.img").write_bytes(content)
    return snapshot


def test_a_change_to_any_piece_of_a_file_is_found(tmp_path):
    first, second = (random.Random(seed).randbytes(4096) * (PIECE_BYTES // 4096) for seed in (1, 2))
    snapshot = written(tmp_path, first + second + b"tail")
    snapshot.commit(ORIGIN)
    snapshot.verify()
    for pieces in (
        (first[:-1], bytes([first[-1] ^ 1]), second, b"tail"),
        (second, first, b"tail"),
        (first, second, b"tall"),
        (first, second, b"tail\0"),
        (first, second),
    ):
        (snapshot.folder / "pages.img").write_bytes(b"".join(pieces))
        with pytest.raises(Damaged, match="does not match"):
            snapshot.verify()


def test_a_copy_of_a_snapshot_in_format_1_is_verified(tmp_path):
    source, checksums = written(tmp_path, b"memory"), {"pages.img": hashlib.sha256(b"memory").hexdigest()}
    (tmp_path / "snapshot.json").write_text(json.dumps({"format": 1, "origin": ORIGIN, "sha256": checksums}))
    (tmp_path / "copy").mkdir()
    (copy := Snapshot(tmp_path / "copy")).link_from(source)
    source.discard()
    copy.verify()
    assert copy.origin() == ORIGIN
    (copy.folder / "pages.img").write_bytes(b"memorx")
    with pytest.raises(Damaged, match="does not match"):
        copy.verify()
