"""Checkpoints in a backup, from a pool that is filled by hand."""

import asyncio
import hashlib
import os
import random
import uuid

import pytest

from runtimes.backup import writer
from runtimes.base import syscalls
from runtimes.base.extents import written_extents
from runtimes.base.layout import Layout
from runtimes.base.sizes import MIB
from runtimes.images.digest_store import write_manifest
from runtimes.images.garbage import IMPORT_RECORDS, imported_by
from runtimes.protocol.checkpoints import Taken
from runtimes.storage.checkpoints import StoredCheckpoint, link_missing
from runtimes.storage.pool import Pool
from runtimes.storage.volumes import VolumeFile
from tests.backup import test_files
from tests.backup.test_files import SESSION, UNUSED, put, refused
from tests.drivers.fakes import SPEC

made = test_files.made
BLOCK, PROJECT_BYTES = 4096, 16 * MIB
IMPORTED = "c" * 64


def survey(data):
    """Each volume's checksum, and the blocks that they take together."""
    with (pool := Pool(data / "node")).attached():
        checksums, blocks = {}, set()
        for path in pool.volumes.iterdir():
            with open(path, "rb") as file:
                checksums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
                for _, start, length in written_extents(file.fileno()):
                    blocks.update(range(start, start + length, BLOCK))
        return checksums, len(blocks)


def edit(volume, chance):
    with open(volume.pooled, "r+b", 0) as file:
        for _ in range(20):
            offset, length = BLOCK * chance.randrange(64), BLOCK * chance.randint(1, 4)
            if chance.random() < 0.2:
                syscalls.punch_hole(file.fileno(), offset, length)
            else:
                os.pwrite(file.fileno(), chance.randbytes(length), offset)
        os.fsync(file.fileno())


def checkpoint_of(made, pool, volume):
    stored = StoredCheckpoint(made.data / "node", uuid.uuid4().hex)
    stored.begin()
    asyncio.run(VolumeFile(pool, stored.folder).replace_with(volume, host_mounts=True))
    link_missing(made.session / "input", stored.input_folder)
    empty = {
        "generation": 1,
        "memory": False,
        "size_bytes": 0,
        "paused_ms": 0,
        "commands": [],
        "terminals": [],
    }
    stored.commit(Taken(session=uuid.UUID(SESSION), spec=SPEC, origin={"image": f"sha256:{UNUSED}"}, **empty))
    return stored


def test_ten_checkpoints_store_and_restore_each_shared_block_once(made):
    chance, pool = random.Random(0), Pool(made.data / "node")
    put(made.session / "input/large", chance.randbytes(MIB))
    put(made.data / "store/images" / IMPORTED / "rootfs/file")
    write_manifest(put(made.data / "node" / IMPORT_RECORDS / "1.json"), digest=f"sha256:{IMPORTED}")
    volume = VolumeFile(pool, put(made.data / "node/gvisor" / SESSION / "note").parent)
    try:
        pool.attach(headroom_bytes=256 * MIB)
        os.truncate(put(volume.pooled, chance.randbytes(PROJECT_BYTES)), 2 * PROJECT_BYTES)
        for _ in range(10):
            whole = checkpoint_of(made, pool, volume)
            edit(volume, chance)
        before = survey(made.data)
        (draft := checkpoint_of(made, pool, volume)).invalidate()
    finally:
        pool.detach()
    assert "Checkpoints: 10." in made.back_up()[1]
    assert made.backup.stat().st_size < PROJECT_BYTES + 4 * MIB

    assert made.restore()[0] == 0
    assert not os.path.ismount(made.target / "node/pool")
    assert survey(made.target) == before
    assert (made.target / "node/pool-v1.xfs").stat().st_blocks * 512 < 512 * MIB
    restored = made.target / "node/checkpoints"
    assert (restored / whole.id / "input/large").samefile(
        made.target / "node/sessions" / SESSION / "input/large"
    )
    assert not (restored / draft.id).exists()
    assert {UNUSED, IMPORTED} < set(os.listdir(made.target / "store/images"))
    assert imported_by(Layout(made.target, made.target / "store")) == [f"sha256:{IMPORTED}"]


@pytest.mark.parametrize("source", ["data/stockade.sqlite3", "pool/volumes/later", "pool/../../secret"])
def test_blocks_are_taken_only_from_an_earlier_volume(made, source):
    with open(made.backup, "wb") as file, open(put(made.folder / "volume", bytes(BLOCK)), "rb") as volume:
        crafted = writer.Writer(file, taken_at="then")
        for name in ("data", "pool", "pool/volumes"):
            crafted.add_folder(name, made.data)
        crafted.add_tree("data/stockade.sqlite3", made.data / "stockade.sqlite3")
        crafted.add_file("pool/volumes/first", made.folder, volume.fileno(), [], {source: [(0, BLOCK, 0)]})
        crafted.add_tree("pool/volumes/later", made.folder / "volume")
        crafted.finish()
    assert refused(made.restore("--check"), "shares blocks with no volume")
