"""Encrypted backups, of the hand-made installation of test_files."""

import errno
import io
import os
import random

import pyrage
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pyrage import x25519

from runtimes.backup import encryption, writer
from runtimes.images.image_store import measure_tree
from tests.backup.test_files import made, put, refused  # noqa: F401

CHUNK = 64 * 1024 + 16


@pytest.fixture
def site(made, monkeypatch):  # noqa: F811
    made.key = x25519.Identity.generate()
    made.identity = put(made.folder / "identity", f"# A comment\n{made.key}\n".encode())
    monkeypatch.setenv(encryption.SETTING, str(made.key.to_public()))
    with open(put(made.session / "disk", random.Random(1).randbytes(3 * 2**20)), "r+b") as file:
        file.seek(2**24)
        file.write(b"private words")
    return made


def test_each_recipient_can_restore_it(site, monkeypatch):
    ssh_key = Ed25519PrivateKey.generate()
    public = ssh_key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    private = ssh_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    other = x25519.Identity.generate().to_public()
    monkeypatch.setenv(
        encryption.SETTING, f"{other} {site.key.to_public()}, {public.decode()} me@example.com"
    )
    (folder := site.folder / "backups").mkdir()
    assert "It is encrypted. Recipients: 3." in site.run(site.data, "backup", folder)[1]
    (backup,) = folder.iterdir()
    assert backup.name.endswith(".tar.age")
    assert b"private words" not in backup.read_bytes()
    assert b"private words" in pyrage.decrypt(backup.read_bytes(), [site.key])

    for identity in (site.identity, put(site.folder / "id_ed25519", private)):
        target = site.folder / f"from-{identity.name}"
        assert site.run(target, "restore", folder, "--identity", identity)[0] == 0
        assert measure_tree(target / "node/sessions") == measure_tree(site.data / "node/sessions")
        assert (target / "credentials.key").read_bytes() == (site.data / "credentials.key").read_bytes()
        assert not list(target.glob("*.new"))


def test_no_plain_copy_touches_the_destination_or_outlasts_the_backup(site, monkeypatch):
    (folder := site.folder / "backups").mkdir()
    put(site.data / "backup-killed.new/0.sqlite3")
    seen, finish = [], writer.Writer.finish

    def look_and_finish(self):
        seen.extend(
            path.read_bytes()[: len(encryption.MAGIC)] for path in folder.rglob("*") if path.is_file()
        )
        finish(self)

    monkeypatch.setattr(writer.Writer, "finish", look_and_finish)
    assert site.run(site.data, "backup", folder)[0] == 0
    assert seen == [encryption.MAGIC]
    assert not list(site.data.glob("*.new"))


def test_a_missing_or_wrong_identity_restores_nothing(site):
    site.back_up()
    assert refused(site.restore(), "is encrypted. Name the file of its secret key with --identity")
    for content, words in [
        (str(x25519.Identity.generate()), "was not encrypted to this identity"),
        (str(site.key.to_public()), "must hold age secret keys"),
        ("-----BEGIN OPENSSH PRIVATE KEY-----", "must hold age secret keys"),
        ("", "must hold age secret keys"),
    ]:
        assert refused(site.restore("--identity", put(site.folder / "wrong", content.encode())), words)
    assert not site.target.exists()
    assert site.restore("--identity", site.identity, "--check")[0] == 0


def test_a_cut_or_altered_backup_restores_nothing(site):
    site.back_up()
    whole, chance = site.backup.read_bytes(), random.Random(2)
    # After the header's last line comes a nonce of 16 bytes.
    payload = whole.index(b"\n", whole.index(b"\n--- ") + 1) + 17
    cuts = [30, payload, payload + CHUNK, len(whole) - 1, *chance.sample(range(len(whole)), 3)]
    flips = [30, payload - 20, payload - 1, len(whole) - 1, *chance.sample(range(len(whole)), 3)]
    for broken in (
        *(whole[:at] for at in cuts),
        *(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in flips),
        whole[:payload] + whole[payload + CHUNK :],
        whole + b"more",
    ):
        site.backup.write_bytes(broken)
        assert refused(site.restore("--identity", site.identity), "damaged")
        assert not site.target.exists()


def test_a_bad_recipient_makes_no_backup_and_is_not_repeated(site, monkeypatch):
    for setting in (str(site.key), f"{site.key.to_public()},age1short", "ssh-ed25519 AAAA", " , ", ""):
        monkeypatch.setenv(encryption.SETTING, setting)
        assert refused(outcome := site.back_up(), encryption.SETTING)
        assert str(site.key) not in outcome[1]
        assert not site.backup.exists()


def test_an_unencrypted_backup_restores_whatever_is_set(site, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.delenv(encryption.SETTING)
        assert "It is not encrypted" in site.back_up()[1]
    assert site.restore("--identity", site.identity)[0] == 0


@pytest.mark.parametrize("size", [10, 8 * 2**20])
def test_a_full_disk_is_reported_even_at_the_last_write(size):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    recipients = [x25519.Identity.generate().to_public()]
    with pytest.raises(OSError, match="No space left"), encryption.encrypting(Full(), recipients) as plain:
        plain.write(bytes(size))
