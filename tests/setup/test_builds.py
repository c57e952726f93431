import os
import stat

import pytest

from runtimes.storage import builds
from runtimes.storage.apt_sources import Distribution, Source
from runtimes.storage.builds import BuildStore, newest_usable, sources_with_runsc
from runtimes.storage.tools import SetupError
from tests.setup.support import write_program


@pytest.fixture
def store(tmp_path, monkeypatch):
    def no_sources():
        raise SetupError("No mirror.")

    monkeypatch.setattr(builds, "host_sources", no_sources)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return BuildStore(tmp_path / "store")


@pytest.fixture
def install(tmp_path):
    script = f"echo >> {tmp_path / 'runs'}; echo runsc version"
    return lambda version: write_program(tmp_path / "bin/runsc", f"{script} {version}")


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
    assert sources_with_runsc(sources, Distribution("debian", codename)) == [
        Source("http://mirror.example.com", suite, ("main",))
    ]


def test_an_upgrade_keeps_the_earlier_build(store, install):
    install("release-20240729.0")
    first = store.ensure_current(print)
    install("release-20250106.10")
    second = store.ensure_current(print)

    assert (first.version, second.version) == ("release-20240729.0", "release-20250106.10")
    assert store.by_digest(first.digest) == first
    assert builds.version_of(first.binary) == first.version


def test_the_binary_is_open_to_all_inside_a_closed_folder(store, install):
    install("release-20240729.0").chmod(0o700)
    binary = store.ensure_current(print).binary
    assert stat.S_IMODE(binary.stat().st_mode) == 0o755
    assert stat.S_IMODE(binary.parents[1].stat().st_mode) == 0o700


def test_a_second_start_does_no_work(store, install, tmp_path):
    install("release-20240729.0")
    first = store.ensure_current(print)
    (tmp_path / "runs").unlink()
    assert store.ensure_current(pytest.fail) == first
    assert not (tmp_path / "runs").exists()


def test_an_old_runsc_on_path_yields_to_a_kept_one(store, install):
    install("release-20240729.0")
    kept = store.ensure_current(print)
    install("0.0~20221219.0")
    assert store.ensure_current(print) == kept


def test_with_no_usable_runsc_the_error_gives_the_fix(store, install):
    install("0.0~20221219.0")
    with pytest.raises(SetupError, match=r"No mirror\.\nInstall a gVisor release of 20240729 or later"):
        store.ensure_current(print)


def test_a_store_folder_that_is_a_link_is_refused(store, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/builds").symlink_to(tmp_path)
    with pytest.raises(SetupError, match="cannot be trusted"):
        store.ensure_current(print)
