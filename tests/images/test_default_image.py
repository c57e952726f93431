import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runtimes.base.tools import SetupError
from runtimes.images import default_image
from runtimes.images.apt_sources import Distribution
from runtimes.images.image_store import ImageStore


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A store whose every build is tiny, and different from the last."""
    numbers = itertools.count()

    def build(rootfs, scratch, progress):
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
    def fail(rootfs, scratch, progress):
        rootfs.mkdir()
        raise SetupError("The mirror is down.")

    (tmp_path / "images/draft-abandoned/rootfs").mkdir(parents=True)
    monkeypatch.setattr(default_image, "build", fail)
    with pytest.raises(SetupError):
        store.ensure_default(print)
    assert os.listdir(tmp_path / "images") == ["lock"]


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
    for program in ("bash", "python3", "pip", "git", "curl", "vim.basic", "tmux", "less", "ps"):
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
    assert not [path for path in real_rootfs.glob("var/log/**/*") if path.is_file()]
    for path in real_rootfs.glob("etc/apt/**/*"):
        assert path.is_dir() or b"netrc" not in path.read_bytes()
