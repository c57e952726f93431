import os
import platform
import re
import shutil
import sqlite3
import uuid
from contextlib import closing

import pytest

from console.cli.main import main
from runtimes.base.errors import Unsupported
from runtimes.base.layout import Layout
from runtimes.host import SetupError, checks, prepare
from runtimes.images.digest_store import write_manifest
from runtimes.protocol.checkpoints import Taken
from runtimes.protocol.records import Record
from runtimes.storage.checkpoints import StoredCheckpoint
from runtimes.storage.snapshots import Snapshot
from sessions.models import RevokedDigest
from tests.drivers.fakes import SPEC
from tests.stack import ROOT


@pytest.fixture(autouse=True)
def empty_installation(tmp_path, monkeypatch):
    monkeypatch.setenv("STOCKADE_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("STOCKADE_IMAGES", str(tmp_path / "store"))
    monkeypatch.delenv("STOCKADE_RUNSC", raising=False)


def no_cgroups():
    raise Unsupported("The memory controller is off. Turn it on.")


GAPS = {
    "Linux virtual machine": (platform, "system", lambda: "Darwin"),
    "Use x86-64 or ARM64": (platform, "machine", lambda: "riscv64"),
    "Boot Linux 5.6": (platform, "release", lambda: "5.4.0-216-generic"),
    "modprobe loop": (checks, "LOOP_CONTROL", checks.LOOP_CONTROL / "absent"),
    "Turn it on": (checks.cgroups, "detect", no_cgroups),
}


def test_a_fit_host_passes_and_nothing_is_changed(tmp_path, capsys):
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert ("The first start builds it" in said, "can run sessions" in said) == (True, False)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("fix", GAPS)
def test_doctor_and_the_node_give_the_same_fix(fix, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(*GAPS[fix])
    assert main(["doctor"]) == 1
    assert fix in capsys.readouterr().out
    with pytest.raises(SetupError, match=fix):
        prepare(Layout.from_environment(), print)
    assert os.listdir(tmp_path) == []


def test_doctor_says_where_copies_are_plain(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("STOCKADE_RUNTIMES", "gvisor docker")
    monkeypatch.setenv("STOCKADE_DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    main(["doctor"])
    said = capsys.readouterr().out
    assert re.search("ok +gVisor copies +share blocks", said)
    assert re.search("warn +Docker copies .* plain copies", said)
    monkeypatch.setattr(*GAPS["modprobe loop"])
    main(["doctor"])
    assert re.search(
        "warn +gVisor copies .* cannot mount the pool.*\n.*plain copies", capsys.readouterr().out
    )


@pytest.mark.parametrize(("has_sudo", "status"), [(True, 0), (False, 1)])
def test_an_ordinary_user_needs_sudo(monkeypatch, has_sudo, status):
    find_tool = checks.find_tool
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(checks, "find_tool", lambda name: has_sudo if name == "sudo" else find_tool(name))
    assert main(["doctor"]) == status
    with pytest.raises(SetupError, match="needs root"):
        prepare(Layout.from_environment(), print)


def test_a_data_folder_that_is_a_file_fails(tmp_path, capsys):
    (tmp_path / "data").touch()
    assert main(["doctor"]) == 1
    assert "Set STOCKADE_DATA" in capsys.readouterr().out


SESSION = uuid.UUID("5" * 32)
ORIGIN = {"build": "sha256:" + "b" * 64, "image": "sha256:" + "1" * 64, "agent": "sha256:" + "a" * 64}


def entry(layout, kind):
    return layout.images / f"{kind}s" / ORIGIN[kind].removeprefix("sha256:")


def manifest(layout):
    return layout.node / "sessions" / SESSION.hex / "snapshot.json"


def in_database(layout, statement):
    with closing(sqlite3.connect(layout.database, isolation_level=None)) as database:
        database.execute(statement)


def speak(layout, version):
    (entry(layout, "agent") / "runtimes/channel/__init__.py").write_text(f"VERSION = {version}\n")


@pytest.fixture
def with_snapshot(monkeypatch):
    # The checks of the host ask apt, which is slow.
    monkeypatch.setattr("console.cli.maintenance.doctor.examine", lambda layout: [])
    layout = Layout.from_environment()
    for folder in (manifest(layout).parent, entry(layout, "build"), entry(layout, "image")):
        folder.mkdir(parents=True)
    Record().save(manifest(layout).parent)
    snapshot = Snapshot(manifest(layout).parent)
    snapshot.begin()
    snapshot.commit(ORIGIN)
    write_manifest(entry(layout, "build") / "manifest.json", version="20240729.0")
    write_manifest(entry(layout, "image") / "manifest.json", name="default", size_bytes=1)
    shutil.copytree(ROOT / "runtimes/channel", entry(layout, "agent") / "runtimes/channel")
    in_database(layout, f"CREATE TABLE {RevokedDigest._meta.db_table} (digest)")
    return layout


def revoke(layout, kind):
    in_database(layout, f"INSERT INTO {RevokedDigest._meta.db_table} VALUES ('{ORIGIN[kind]}')")


STRANDINGS = {
    f"build {ORIGIN['build']} is missing": lambda layout: shutil.rmtree(entry(layout, "build")),
    f"image {ORIGIN['image']} is missing": lambda layout: shutil.rmtree(entry(layout, "image")),
    f"copy {ORIGIN['agent']} is missing": lambda layout: shutil.rmtree(entry(layout, "agent")),
    f"build {ORIGIN['build']} is revoked": lambda layout: revoke(layout, "build"),
    "channel version 99": lambda layout: speak(layout, 99),
    "has format 3": lambda layout: manifest(layout).write_text('{"format": 3}'),
    "is damaged": lambda layout: manifest(layout).write_text("{"),
}


@pytest.mark.parametrize("cause", STRANDINGS)
def test_doctor_says_what_to_keep_and_names_a_stranded_snapshot(with_snapshot, cause, capsys):
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert "None is stranded" in said
    for kind in ORIGIN:
        assert f"Keep {entry(with_snapshot, kind)} for {SESSION}" in said
    STRANDINGS[cause](with_snapshot)
    assert main(["doctor"]) == 0
    assert re.search(f"warn .* {SESSION} is stranded: .*{cause}.*\n +Fix: ", capsys.readouterr().out)


def test_doctor_says_what_a_checkpoint_needs_once_its_session_is_gone(with_snapshot, capsys):
    shutil.rmtree(manifest(with_snapshot).parent)
    (stored := StoredCheckpoint(with_snapshot.node, SESSION.hex)).begin()
    fields = {"generation": 1, "size_bytes": 0, "paused_ms": 0, "commands": [], "terminals": []}
    stored.commit(Taken(session=SESSION, memory=True, spec=SPEC, origin=ORIGIN, **fields))
    shutil.rmtree(entry(with_snapshot, "build"))
    assert main(["doctor"]) == 0
    said = capsys.readouterr().out
    assert f"Keep {entry(with_snapshot, 'agent')} for checkpoint {SESSION}" in said
    assert f"checkpoint {SESSION} is stranded: its runtime build" in said
