import shutil
import sqlite3
import time
from contextlib import closing

from runtimes.base.layout import Layout
from runtimes.images import garbage
from runtimes.images.digest_store import write_manifest
from runtimes.images.tenant_images import TenantImage
from runtimes.protocol.records import Record
from runtimes.storage.checkpoints import MANIFEST, StoredCheckpoint
from runtimes.storage.snapshots import Snapshot
from sessions.models import Session
from tests.images.making import entry, layer, oci_layout


def installation(store, data, *rows, current=()):
    layout = Layout(data, store.root)
    (layout.node / "sessions").mkdir(parents=True)
    table = Session._meta.db_table
    with closing(sqlite3.connect(layout.database)) as database, database:
        database.execute(f"CREATE TABLE {table} (state, image_digest, runtime_build)")
        database.executemany(f"INSERT INTO {table} VALUES (?, ?, '')", rows)
    garbage.register(layout, current)
    return layout


def test_only_what_no_installation_needs_is_collected(image, store, tmp_path):
    def collect():
        return {each["digest"] for each in garbage.collect(store.root, print, grace_seconds=0).removed}

    queued, running, snapshotted, saved, ended, named = (
        image("import", "a", oci_layout(tmp_path / name, layer(entry(name))))["digest"] for name in "uvwxyz"
    )
    agent = "sha256:" + "a" * 64
    (store.root / "agents" / ("a" * 64)).mkdir(parents=True)
    first = installation(store, tmp_path / "first", ("queued", queued), ("ended", ended), current=[agent])
    second = installation(store, tmp_path / "second")
    Record("running", origin={"image": running}).save(second.node / "sessions/1")
    Record("ended", origin={"image": ended}).save(second.node / "sessions/2")
    Record("suspended").save(second.node / "sessions/3")
    (snapshot := Snapshot(second.node / "sessions/3")).begin()
    snapshot.commit({"image": snapshotted})
    (checkpoint := StoredCheckpoint(second.node, "4")).begin()
    (checkpoint.folder / MANIFEST).write_text(f'{{"origin": {{"image": "{saved}"}}}}')

    assert image("collect") == {"removed": [], "waiting": [{"kind": "image", "digest": ended}]}
    assert collect() == {ended}
    assert {each["digest"] for each in image("ls")["items"]} == {queued, running, snapshotted, saved, named}

    shutil.rmtree(first.data)
    assert f"--forget {first.data}" in image("collect", fails=True)
    image("collect", "--forget", first.data)
    assert collect() == {queued, agent}

    assert "cannot be removed" in image("rm", "default", fails=True)
    before = (store.by_digest(named).rootfs.parent).stat().st_ctime_ns
    image("rm", "a")
    assert (store.by_digest(named).rootfs.parent).stat().st_ctime_ns > before
    assert collect() == {named}


def test_a_tenants_image_is_kept_until_its_import_is_erased(image, store, tmp_path):
    digest = image("import", "a", oci_layout(tmp_path / "a", layer(entry("a"))))["digest"]
    image("rm", "a")
    # As after a backup is restored beside its original.
    layouts = [installation(store, tmp_path / name) for name in ("first", "second")]
    for layout in layouts:
        (layout.node / garbage.IMPORT_RECORDS).mkdir()
        write_manifest(layout.node / garbage.IMPORT_RECORDS / "key.json", digest=digest)
    assert garbage.collect(store.root, print, grace_seconds=0).removed == []
    for layout in layouts:
        assert store.by_digest(digest)
        assert TenantImage(layout, "key").erase()
    assert store.by_digest(digest) is None


def test_without_its_database_the_collector_goes_by_the_workers_last_report(image, store, tmp_path):
    def collect():
        return {each["digest"] for each in garbage.collect(store.root, print, grace_seconds=0).removed}

    def imported(name):
        return image("import", "a", oci_layout(tmp_path / name, layer(entry(name))))["digest"]

    layout = installation(store, tmp_path / "data")
    layout.database.unlink()
    queued, unused, replaced_since = map(imported, "wxy")
    garbage.report_in_use(layout, [queued])
    # The clock of files is coarser than that of the report.
    time.sleep(0.05)
    imported("z")
    assert collect() == {unused}
    garbage.report_in_use(layout, [queued])
    assert collect() == {replaced_since}
