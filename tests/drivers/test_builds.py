"""Which gVisor a start chooses. Each build here is a script around the real one, and gets a real trial."""

import hashlib
import io
import os
import platform
import socket
import stat
import tarfile
from datetime import date, timedelta

import pytest

from console.cli.main import main
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError
from runtimes.drivers.gvisor import download, host, selection
from runtimes.images.apt_sources import Distribution, Source
from runtimes.images.builds import BuildStore, newest_usable
from runtimes.images.image_store import ImageStore
from tests import builds
from tests.cli.support import write_program
from tests.servers import Handler, Server
from tests.stack import shared_store

ARCHIVE = f"/release/latest/{platform.machine()}/gvisor.tar.bz2"
OLD, RECENT = "release-20240729.0", f"release-{date.today() - timedelta(3):%Y%m%d}.0"


class Mirror(Handler):
    def fall_back(self):
        self.server.paths.append(self.path)
        content = self.server.files[self.path]
        self.close_connection = True
        cut = self.server.cuts_off and self.path == ARCHIVE
        self.reply(200, content[: len(content) // 2] if cut else content, Content_Length=len(content))


class Host:
    def __init__(self, folder, mirror):
        self.folder, self.mirror, self.said = folder, mirror, []
        self.layout, self._real = Layout(folder / "data", folder / "store"), builds.current().binary
        default = ImageStore(shared_store()).named("default").rootfs.parent
        (self.layout.images / "images").mkdir(parents=True)
        for path in (default, default.with_name("default.name.json")):
            (self.layout.images / "images" / path.name).symlink_to(path)
        (self.layout.images / "agents").symlink_to(shared_store() / "agents")

    def script(self, version, *, runs=None, fails_at="nothing"):
        failing = f'case " $* " in *" {fails_at} "*) echo broken on purpose; exit 1;; esac'
        return f'[ "$1" = --version ] && exec echo runsc version {version}\n{failing}\nexec {runs or self._real} "$@"'

    def put_on_path(self, version, **options):
        return write_program(self.folder / "bin/runsc", self.script(version, **options))

    def keep(self, version):
        store = BuildStore(self.layout.images)
        with store.locked(print):
            return store.keep(write_program(self.folder / "kept/runsc", self.script(version)), print)

    def publish(self, version):
        """Its runsc works only with its helper beside it."""
        members = {
            "runsc": self.script(version, runs='"$(dirname "$(readlink -f "$0")")/gvisor-bin/helper"'),
            "gvisor-bin/helper": f'exec {self._real} "$@"',
            "gvisor-bin/../../escaped": "",
            "containerd-shim-runsc-v1": "",
        }
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:bz2") as archive:
            for name, script in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content := f"#!/bin/sh\n{script}\n".encode())
                archive.addfile(member, io.BytesIO(content))
        checksum = f"{hashlib.sha512(packed.getvalue()).hexdigest()}  gvisor.tar.bz2\n"
        self.mirror.files = {ARCHIVE: packed.getvalue(), f"{ARCHIVE}.sha512": checksum.encode()}

    def start(self):
        """What a new sandbox would get."""
        self.said.clear()
        self.mirror.paths.clear()
        self.runtime = host.prepare(self.layout, self.said.append)
        return self.runtime.builds()[0].version

    def has_said(self, words):
        return any(words in line for line in self.said)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def no_sources():
        raise SetupError("No mirror.")

    with Server(Mirror, tls=False, files={}, paths=[], cuts_off=False) as mirror:
        made = Host(tmp_path, mirror)
        monkeypatch.setattr(selection, "host_sources", no_sources)
        monkeypatch.delenv("STOCKADE_RUNSC", raising=False)
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("STOCKADE_GVISOR_URL", f"http://robot:secret@127.0.0.1:{mirror.port}/")
        monkeypatch.setenv("STOCKADE_DATA", str(made.layout.data))
        monkeypatch.setenv("STOCKADE_IMAGES", str(made.layout.images))
        yield made
    assert str(tmp_path) not in open("/proc/mounts").read()  # noqa: SIM115


@pytest.mark.parametrize(
    ("offered", "choice"),
    [
        (["0.0~20221219.0-2", "0.0~20240729.0-4~bpo12+1"], "0.0~20240729.0-4~bpo12+1"),
        (["release-20250106.0-12-g20991231abcd", "0.0~20240729.0"], "release-20250106.0-12-g20991231abcd"),
        (["release-20240728.0", "VERSION_MISSING"], None),
    ],
)
def test_version_choice(offered, choice):
    assert newest_usable(offered) == choice


@pytest.mark.parametrize(("codename", "suite"), [("bookworm", "bookworm-backports"), ("trixie", "trixie")])
def test_only_debian_12_needs_backports(codename, suite):
    sources = [Source("http://mirror.example.com", codename, ("main",))]
    assert selection.sources_with_runsc(sources, Distribution("debian", codename)) == [
        Source("http://mirror.example.com", suite, ("main",))
    ]


def test_the_latest_release_is_installed_once_a_download_is_whole(machine, monkeypatch):
    old = machine.keep(builds.current().version if builds.current().age_days > 30 else OLD)
    machine.publish(RECENT)
    whole = dict(machine.mirror.files)

    machine.mirror.cuts_off = True
    assert machine.start() == old.version
    assert machine.has_said("could not be fetched")
    assert not machine.has_said("secret")

    machine.mirror.cuts_off, machine.mirror.files[f"{ARCHIVE}.sha512"] = False, b"0" * 128
    assert machine.start() == old.version
    assert machine.has_said("does not match its published checksum")

    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setenv("STOCKADE_GVISOR_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        patch.setattr(download, "CONNECT_SECONDS", 0.1)
        assert machine.start() == old.version
    assert machine.has_said("did not answer")
    assert BuildStore(machine.layout.images).all() == [old]

    machine.mirror.files = whole
    assert machine.start() == RECENT
    assert not machine.has_said("Warning")
    entry = BuildStore(machine.layout.images).newest().binary.parent
    assert {str(path.relative_to(entry)) for path in entry.rglob("*") if path.suffix != ".json"} == {
        "runsc",
        "gvisor-bin",
        "gvisor-bin/helper",
    }
    assert stat.S_IMODE(entry.parent.stat().st_mode) == 0o700
    assert not list(machine.folder.rglob("escaped"))
    assert len(machine.runtime.builds()) == 2

    assert machine.start() == RECENT
    assert (machine.said, machine.mirror.paths) == ([], [])


def test_an_old_build_is_warned_of_and_one_command_upgrades_it(machine, monkeypatch, capsys):
    machine.keep(OLD)
    with monkeypatch.context() as patch:
        patch.setenv("STOCKADE_GVISOR_URL", "none")
        # The features of a 2024 build would be wrong for a later one behind the script.
        patch.setattr(selection.trial, "run", lambda *_: None)
        assert machine.start() == OLD
        assert main(["doctor"]) == 0
    for text in (machine.said[-1], machine.runtime.builds()[0].warning, capsys.readouterr().out):
        for words in ("months old", "deleted or replaced file", "stockade upgrade-gvisor"):
            assert words in text
    machine.layout.node.mkdir(parents=True)
    machine.publish(RECENT)
    assert main(["upgrade-gvisor"]) == 0
    assert machine.runtime.builds()[0].warning == ""
    assert machine.runtime.builds()[0].version == RECENT


def test_the_build_on_path_comes_first_unless_it_fails_its_trial(machine, capsys):
    machine.publish(RECENT)
    machine.put_on_path(version := builds.current().version)
    assert (machine.start(), machine.mirror.paths) == (version, [])
    assert main(["upgrade-gvisor"]) == 1
    assert "is on PATH" in capsys.readouterr().err

    binary = machine.put_on_path(version, fails_at="restore")
    assert machine.start() == RECENT
    assert machine.has_said(f"Passing over {binary}. It could not restore a sandbox: broken on purpose")


def test_a_named_build_has_no_substitute_and_doctor_makes_the_same_trial(machine, monkeypatch, capsys):
    machine.publish(RECENT)
    monkeypatch.setenv("STOCKADE_RUNSC", str(machine.put_on_path(RECENT, fails_at="start")))
    with pytest.raises(SetupError, match=r"(?s)could not start a sandbox.*Correct STOCKADE_RUNSC"):
        machine.start()
    assert main(["doctor"]) == 1
    assert "could not start a sandbox: broken on purpose" in capsys.readouterr().out
    assert (BuildStore(machine.layout.images).offered(), machine.mirror.paths) == ([], [])


def test_with_no_usable_build_the_error_has_each_cause_and_the_fix(machine, monkeypatch):
    monkeypatch.setenv("STOCKADE_GVISOR_URL", "none")
    machine.put_on_path("0.0~20221219.0")
    with pytest.raises(SetupError, match=r"(?s)20240729 or later is needed.*No mirror.*STOCKADE_GVISOR_URL"):
        machine.start()


def test_a_store_folder_that_is_a_link_is_refused(machine):
    (machine.layout.images / "builds").symlink_to(machine.folder)
    with pytest.raises(SetupError, match="cannot be trusted"):
        machine.start()
