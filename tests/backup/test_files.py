"""Backups of a stopped installation that is made by hand, so that no sandbox is needed."""

import os
import sqlite3
import stat
import tarfile
from contextlib import closing
from dataclasses import replace

import pytest
from cryptography.fernet import Fernet

from console.cli.main import main
from console.common import data_folder
from runtimes.backup import archive, reader, writer
from runtimes.base import databases
from runtimes.base.layout import Layout
from runtimes.images.image_store import measure_tree
from runtimes.protocol.records import Record
from sessions.content import erasing
from sessions.models import Blob
from tests.drivers.fakes import SPEC

SESSION, USER, OTHER_USER = "5" * 32, 4321, 4322
NEEDED, UNUSED = "a" * 64, "b" * 64


def put(path, content=b"content"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


class Installation:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.data, self.backup = folder, folder / "data", folder / "backup.tar"
        self.target, self._monkeypatch, self._capsys = folder / "new/data", monkeypatch, capsys
        key = Fernet.generate_key()
        put(self.data / "credentials.key", key)
        with closing(sqlite3.connect(self.data / "stockade.sqlite3")) as database:
            database.executescript(f"""
                PRAGMA journal_mode=WAL;
                CREATE TABLE sandboxes_revokeddigest (digest);
                CREATE TABLE sandboxes_credential (sealed);
                INSERT INTO sandboxes_credential VALUES ('v1:{Fernet(key).encrypt(b"x").decode()}');
            """)
        put(self.data / "blobs/v1/1/blob")
        for path in (self.data, *self.data.rglob("*")):
            os.chown(path, USER, USER)
        self.session = self.data / "node/sessions" / SESSION
        put(self.session / "input/é \udcff\n.sparse")
        self.record()
        for digest in (NEEDED, UNUSED):
            put(self.data / "store/images" / digest / "rootfs/su").chmod(0o4755)

    def record(self, **fields):
        Record(spec=replace(SPEC, image_digest=f"sha256:{NEEDED}"), **fields).save(self.session)

    def run(self, data, *arguments):
        self._monkeypatch.setenv("STOCKADE_DATA", str(data))
        return main(list(map(str, arguments))), "".join(self._capsys.readouterr())

    def back_up(self, *flags):
        return self.run(self.data, "backup", self.backup, *flags)

    def restore(self, *flags):
        return self.run(self.target, "restore", self.backup, *flags)


@pytest.fixture
def made(tmp_path, monkeypatch, capsys):
    for name in ("STOCKADE_IMAGES", "STOCKADE_KEY_FILE", "SUDO_UID", "SUDO_GID"):
        monkeypatch.delenv(name, raising=False)
    # It would wait for all that other tests have written.
    monkeypatch.setattr("runtimes.backup.restoring.sync_filesystem", lambda path: None)
    return Installation(tmp_path, monkeypatch, capsys)


def refused(outcome, words):
    return outcome[0] == 1 and words in outcome[1]


def test_files_owners_holes_and_links_come_back_for_any_driver(made, monkeypatch):
    volume = put(made.data / "node/future" / SESSION / "disk", b"start")
    with open(volume, "r+b") as file:
        file.seek(2**33)
        file.write(b"middle")
        file.truncate(2**34)
    put(volume.parent / "run/scratch")
    image = made.data / "store/images" / NEEDED
    os.link(image / "rootfs/su", image / "rootfs/same")
    (image / "rootfs/link").symlink_to("/nowhere")
    os.chown(put(image / "rootfs/theirs"), 1000, 1000)
    assert made.back_up()[0] == 0
    assert stat.S_IMODE(made.backup.stat().st_mode) == 0o600
    assert made.backup.stat().st_size < 2**20

    monkeypatch.setenv("SUDO_UID", str(OTHER_USER))
    status, said = made.restore()
    assert status == 0
    assert "revives what was revoked since" in said
    for name in ("..", ".", "stockade.sqlite3", "credentials.key", "blobs/v1/1/blob"):
        assert (made.target / name).stat().st_uid == OTHER_USER
    assert (made.target / "node").stat().st_uid == (made.target / "store/images").stat().st_uid == 0
    assert stat.S_IMODE(made.target.stat().st_mode) == 0o700
    assert measure_tree(made.target / "node/sessions") == measure_tree(made.data / "node/sessions")
    assert os.listdir(made.target / "store/images") == [NEEDED]
    assert measure_tree(made.target / "store/images" / NEEDED) == measure_tree(image)
    copy = made.target / volume.relative_to(made.data)
    assert os.listdir(copy.parent) == ["disk"]
    assert (copy.stat().st_size, copy.stat().st_mtime_ns) == (2**34, volume.stat().st_mtime_ns)
    assert copy.stat().st_blocks < 100
    with open(copy, "rb") as file:
        assert (file.read(6), os.pread(file.fileno(), 7, 2**33)) == (b"start\0", b"middle\0")


def test_a_shared_store_keeps_what_it_has_and_the_store_can_be_left_out(made, monkeypatch):
    made.back_up()
    theirs = put(made.folder / "shared/images" / NEEDED / "rootfs/su", b"theirs")
    monkeypatch.setenv("STOCKADE_IMAGES", str(made.folder / "shared"))
    assert made.restore()[0] == 0
    assert theirs.read_bytes() == b"theirs"
    made.backup.unlink()
    monkeypatch.setenv("STOCKADE_IMAGES", str(made.folder / "mistyped"))
    assert refused(made.back_up(), "Set STOCKADE_IMAGES")
    assert made.back_up("--without-store")[0] == 0
    with tarfile.open(made.backup) as tar:
        assert {name.split("/")[0] for name in tar.getnames()} == {
            "stockade-backup.json",
            "credentials.key",
            "data",
            "sha256",
        }


def test_a_key_that_is_kept_elsewhere_is_never_missed_or_replaced(made, monkeypatch):
    elsewhere = (made.data / "credentials.key").rename(made.folder / "key")
    assert refused(made.back_up(), "Set STOCKADE_KEY_FILE")
    assert made.run(made.data, "backup", made.folder / "keyless", "--without-key")[0] == 0
    monkeypatch.setenv("STOCKADE_KEY_FILE", str(elsewhere))
    assert made.back_up()[0] == 0
    monkeypatch.setenv("STOCKADE_KEY_FILE", str(put(made.folder / "other", b"another")))
    assert refused(made.restore(), "holds another key")
    monkeypatch.delenv("STOCKADE_KEY_FILE")
    assert made.restore()[0] == 0
    assert (made.target / "credentials.key").read_bytes() == elsewhere.read_bytes()


def test_backup_refuses_what_it_cannot_do_well(made, monkeypatch):
    assert refused(made.run(made.folder / "absent", "backup", made.backup), "no installation")
    assert refused(made.run(made.data, "backup", made.data / "b"), "inside what is being backed up")
    assert refused(made.run(made.data, "backup", made.folder / "no/b"), "There is no folder")
    lock = data_folder.take_lock(Layout.from_environment(), "backup")
    assert refused(made.back_up(), "Another backup")
    os.close(lock)
    assert made.back_up()[0] == 0
    assert refused(made.back_up(), "already exists")
    monkeypatch.setattr(os, "geteuid", lambda: USER)
    assert refused(made.back_up(), f"sudo env STOCKADE_DATA={made.data} ")
    assert refused(made.restore(), f"sudo env STOCKADE_DATA={made.target} ")
    assert made.restore("--check")[0] == 0
    assert not made.target.exists()


def test_a_backup_has_its_name_only_when_whole_and_pins_the_blobs(made, monkeypatch, db, settings):
    settings.LAYOUT = Layout(made.data, made.data / "store")
    Blob.objects.create(tenant_id=1, sha256=UNUSED, size=1, unused=True)

    def fill_disk(self):
        assert not made.backup.exists()
        erasing.erase_unused()
        assert Blob.objects.exists()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer.Writer, "finish", fill_disk)
    assert refused(made.back_up(), "No space left")
    assert os.listdir(made.folder) == ["data"]
    erasing.erase_unused()
    assert not Blob.objects.exists()


def test_roots_use_of_the_database_leaves_its_owner_able_to_use_it(made, monkeypatch):
    copy, owners = databases.copy, set()

    def look_and_copy(*arguments):
        owners.update((path.name, path.stat().st_uid) for path in made.data.glob("stockade.sqlite3-*"))
        copy(*arguments)

    monkeypatch.setattr(databases, "copy", look_and_copy)
    assert made.back_up()[0] == 0
    assert owners == {("stockade.sqlite3-wal", USER), ("stockade.sqlite3-shm", USER)}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: whole[: -archive.ENDING_BYTES], "damaged or incomplete"),
        (lambda whole: whole[:2000], "damaged or incomplete"),
        (lambda whole: whole.replace(b"content", b"Content"), "checksum"),
        (lambda whole: whole.replace(b'"format": 2', b'"format": 4', 1), "has format 4"),
        (lambda whole: b"", "not a Stockade backup"),
    ],
)
def test_a_damaged_or_newer_backup_is_refused_before_anything_is_written(made, damage, words):
    made.back_up()
    made.backup.write_bytes(damage(made.backup.read_bytes()))
    assert refused(made.restore(), words)
    assert not made.target.parent.exists()


@pytest.mark.parametrize(
    "members",
    [
        [("data/../../../escaped", tarfile.REGTYPE, "")],
        [("{folder}/escaped", tarfile.REGTYPE, "")],
        [("data/..", tarfile.DIRTYPE, "")],
        [("data/link", tarfile.SYMTYPE, "{folder}"), ("data/link/escaped", tarfile.REGTYPE, "")],
        [("data/link", tarfile.SYMTYPE, "{folder}/escaped"), ("data/link", tarfile.REGTYPE, "")],
        [("data/link", tarfile.LNKTYPE, "{folder}/backup.tar")],
        [("store", tarfile.SYMTYPE, "{folder}")],
        [("objects/v1/1/../../../escaped", tarfile.REGTYPE, "")],
        [(f"objects/states/v1/{'a' * 32}/manifest", tarfile.SYMTYPE, "{folder}")],
        [("data/pipe", tarfile.FIFOTYPE, "")],
        [],
    ],
)
def test_nothing_is_unpacked_outside_the_target(made, members):
    with open(made.backup, "wb") as file:
        crafted = writer.Writer(file, taken_at="then")
        crafted.add_folder("data", made.data)
        crafted.add_tree("data/stockade.sqlite3", made.data / "stockade.sqlite3")
        for name, kind, target in members:
            member = tarfile.TarInfo(name.format(folder=made.folder))
            member.type, member.linkname = kind, target.format(folder=made.folder)
            crafted._begin(member)
        crafted.finish()
    assert made.restore()[0] == bool(members)
    assert set(os.listdir(made.folder)) == {"backup.tar", "data"} | (set() if members else {"new"})


def test_a_restore_replaces_nothing_and_half_of_one_never_starts(made, monkeypatch):
    made.back_up()
    mine = put(made.target / "mine")
    assert refused(made.restore(), "not an empty folder")
    mine.unlink()

    def fill_disk(*arguments):
        assert refused(made.run(made.target, "token"), "has not finished")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(reader, "_write_file", fill_disk)
        assert refused(made.restore(), "No space left")
    assert os.listdir(made.target) == []
    os.chown(made.target, OTHER_USER, OTHER_USER)
    assert made.restore()[0] == 0
    assert (made.target / "stockade.sqlite3").stat().st_uid == OTHER_USER
