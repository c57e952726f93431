import json
import os
import signal
import subprocess

import pytest

from console.cli.main import main
from runtimes.images.image_store import ImageStore
from tests import builds, host_programs
from tests.stack import Stack, shared_store


@pytest.fixture
def skopeo(tmp_path, monkeypatch):
    """Puts it on PATH."""
    wrapper = host_programs.wrapped("skopeo", tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return lambda *arguments: subprocess.run([wrapper, "--insecure-policy", *arguments], check=True)


@pytest.fixture
def store(tmp_path, monkeypatch):
    (tmp_path / "store").mkdir(0o700)
    (tmp_path / "store/test-tools").symlink_to(shared_store() / "test-tools")
    monkeypatch.setenv("STOCKADE_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("STOCKADE_IMAGES", str(tmp_path / "store"))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    return ImageStore(tmp_path / "store")


@pytest.fixture
def image(store, skopeo, capfd):
    """`stockade image ... --json` on the test's own store. It gives the result, or with `fails` the error."""

    def run(*arguments, fails=False):
        capfd.readouterr()
        status = main(["image", *map(str, arguments), "--json"])
        printed = capfd.readouterr()
        assert status == fails, printed.err
        return printed.err if fails else json.loads(printed.out)

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def borrowed():
    """Asked for before `store`, which changes where the shared store seems to be."""
    return shared_store(), builds.current().binary.parent


@pytest.fixture
def unstarted_stack(borrowed, store):
    """On the test's own store, which links to the shared one's default image and runsc."""
    borrowed, build = borrowed
    default = ImageStore(borrowed).named("default").rootfs.parent
    for path in (default, default.with_name("default.name.json"), build):
        (place := store.root / path.relative_to(borrowed)).parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(path)
    return Stack()
