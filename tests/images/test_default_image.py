import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runtimes.base.tools import SetupError
from runtimes.host import preparation
from runtimes.images import build_child, default_image, garbage, private_apt
from runtimes.images.apt_sources import Distribution, Source
from runtimes.images.image_store import ImageStore
from runtimes.images.recipes import Recipe
from tests.stack import free_port


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A store whose every build is tiny, and different from the last."""
    numbers = itertools.count()

    def build(rootfs, scratch, progress, recipe):
        rootfs.mkdir()
        (rootfs / "number").write_text(str(next(numbers)))

    monkeypatch.setattr(default_image, "build", build)
    return ImageStore(tmp_path)


@pytest.fixture(scope="module")
def real_rootfs():
    assert os.environ.get("STOCKADE_IMAGES"), "Run scripts/test, or set STOCKADE_IMAGES to a prepared store."
    return ImageStore(Path(os.environ["STOCKADE_IMAGES"])).ensure_default(print).rootfs


def test_installations_that_start_together_build_once(store):
    with ThreadPoolExecutor() as pool:
        (image,) = set(pool.map(store.ensure_default, [print] * 4))
    assert (image.rootfs / "number").read_text() == "0"
    assert store.all() == [image] == [store.named("default")]


def test_a_new_recipe_keeps_the_old_image_and_an_old_one_changes_nothing(store, monkeypatch):
    old = store.ensure_default(print)
    monkeypatch.setattr(default_image, "RECIPE", default_image.RECIPE + 1)
    new = store.ensure_default(print)
    monkeypatch.setattr(default_image, "RECIPE", default_image.RECIPE - 1)

    assert store.ensure_default(print) == new != old
    assert store.by_digest(old.digest) == old


def test_failed_and_abandoned_builds_leave_nothing(store, tmp_path, monkeypatch):
    def fail(rootfs, scratch, progress, recipe):
        rootfs.mkdir()
        raise SetupError("The mirror is down.")

    (tmp_path / "images/building/draft-abandoned/rootfs").mkdir(parents=True)
    monkeypatch.setattr(default_image, "build", fail)
    with pytest.raises(SetupError):
        store.ensure_default(print)
    assert sorted(path.name for path in (tmp_path / "images").rglob("*")) == ["building", "lock"]

    (abandoned := tmp_path / "images/building/draft-abandoned").mkdir()
    garbage.collect(tmp_path, print)
    assert not abandoned.exists()


def test_a_host_that_cannot_reach_its_mirror_starts_on_the_earlier_image(store, tmp_path, monkeypatch):
    old, said = store.ensure_default(print), []
    monkeypatch.setattr(default_image, "RECIPE", default_image.RECIPE + 1)
    source = Source(f"http://127.0.0.1:{free_port()}/debian", "stable", ("main",))
    monkeypatch.setattr(private_apt, "host_sources", lambda: [source])
    monkeypatch.setattr(private_apt, "connection_settings", lambda: 'Acquire::http::Proxy "DIRECT";\n')
    preparation.ensure_default_image(store, said.append)
    assert store.named("default") == old
    assert "Connection refused" in said[-1]
    assert "get the earlier default image" in said[-1]

    monkeypatch.setattr(private_apt, "host_sources", list)
    preparation.ensure_default_image(store, said.append)
    assert store.current_default() not in (None, old)


def test_a_build_on_first_use_reports_its_steps_and_keeps_an_image_that_has_the_name(store, capsys):
    build_child.build(store, "dev")
    assert json.loads(capsys.readouterr().out.splitlines()[0]) == {"stage": "step 8 of 8, saving the image"}
    first = store.named("dev")
    build_child.build(store, "dev")
    assert store.named("dev") == first != store.build("dev", Recipe(), print)


def test_tenants_are_told_a_builds_cause_without_paths_or_logins():
    error = (
        "Could not download:\n  noise\n  url: /T0ken/simple/\n  404 (https://me:p/w@example.com:8443/T0ken)"
    )
    assert build_child.cause_for_tenants(error) == "Could not download: url: ... 404 example.com:8443"


@pytest.mark.parametrize("text", ["", "other", "../images/default", "sha256:../..", "a\0b", "x" * 5000])
def test_unknown_names_and_digests_find_nothing(store, text):
    store.ensure_default(print)
    assert store.named(text) is None
    assert store.by_digest(text) is None


@pytest.mark.parametrize(("content", "error"), [(json.dumps({"format": 2}), "Upgrade"), ("{", "damaged")])
def test_an_unreadable_manifest_is_an_error(store, content, error):
    image = store.ensure_default(print)
    image.rootfs.with_name("manifest.json").write_text(content)
    with pytest.raises(SetupError, match=error):
        store.by_digest(image.digest)


@pytest.mark.parametrize(("codename", "later"), [("jammy", ["python3.11"]), ("noble", [])])
def test_an_image_gets_a_later_python_only_where_its_own_is_too_old_for_the_agent(codename, later):
    distribution = Distribution("ubuntu", codename)
    assert default_image.pythons(distribution) == ["python3", *later]
    assert default_image.packages(distribution, ["jq"]) == [*default_image.PACKAGES, "python3", *later, "jq"]


def test_the_default_image_has_its_tools_user_and_mount_points(real_rootfs):
    for program in (
        "bash",
        "python3",
        "pip",
        "git",
        "curl",
        "vim.basic",
        "tmux",
        "less",
        "ps",
        "jq",
        "rg",
        "unzip",
        "ssh",
    ):
        assert (real_rootfs / "usr/bin" / program).exists()
    assert not (real_rootfs / "usr/bin/sudo").exists()
    assert "user:x:1000:1000::/home/user:/bin/bash" in (real_rootfs / "etc/passwd").read_text()
    for folder in ("workspace", "output", "input", "home/user", ".stockade"):
        assert os.listdir(real_rootfs / folder) == []
    assert os.listdir(real_rootfs / "tmp") == [".keep"]
    assert list(real_rootfs.glob("usr/lib/python3.*/asyncio/__pycache__/*.pyc"))


def test_the_default_image_holds_nothing_of_the_host(real_rootfs):
    assert (real_rootfs / "etc/resolv.conf").read_text() == ""
    assert (real_rootfs / "etc/hostname").read_text() == "sandbox\n"
    assert not list(real_rootfs.glob("etc/ssh/ssh_host_*"))
    assert not [path for path in real_rootfs.glob("var/log/**/*") if path.is_file()]
    for path in real_rootfs.glob("etc/apt/**/*"):
        assert path.is_dir() or b"netrc" not in path.read_bytes()
