"""Wheels and Node.js come from the host's mirrors, are checked by hash, and never run on the host."""

import bz2
import hashlib
import json
import os
import subprocess
import sys
import tarfile

import pytest

from tests.egress import packages
from tests.egress.repositories import file_server
from tests.images.making import entry, layer
from tests.stack import ROOT

FETCH = """
import sys
from pathlib import Path
from runtimes.images import additions, recipes
additions.fetch(recipes.read(Path(sys.argv[1], "recipe.toml")), Path(sys.argv[1]), print)
"""


@pytest.fixture
def mirror():
    with file_server("mirror", [None], tls=False) as server:
        yield server


def fetch(mirror, folder, recipe):
    """In a process of its own, whose home has the settings."""
    url = f"http://127.0.0.1:{mirror.port}"
    (folder / "recipe.toml").write_text(recipe)
    (folder / ".condarc").write_text(f"channel_alias: {url}/T0ken")
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    env |= {"PIP_CONFIG_FILE": "/dev/null", "PIP_INDEX_URL": f"{url}/simple"}
    return subprocess.run(
        [sys.executable, "-c", FETCH, folder], cwd=ROOT, env=env, capture_output=True, text=True
    )


def offer_node(mirror, script, *, tampered):
    index = {"name": "nodejs", "version": "24.1.0", "build": "0", "build_number": 0, "subdir": "noarch"}
    index |= {"depends": [], "noarch": "generic"}
    files = {"bin/node": b"node", "bin/.nodejs-post-link.sh": script.encode()}
    files |= {"info/index.json": json.dumps(index).encode(), "info/files": "\n".join(files).encode()}
    package = bz2.compress(layer(*(entry(name, content) for name, content in files.items())))
    record = index | {"sha256": hashlib.sha256(package + b"?" * tampered).hexdigest()}
    for subdir in ("linux-64", "linux-aarch64", "noarch"):
        listed = {"nodejs-24.1.0-0.tar.bz2": record} if subdir == "noarch" else {}
        mirror.files[f"/T0ken/conda-forge/{subdir}/repodata.json"] = json.dumps({"packages": listed}).encode()
    mirror.files["/T0ken/conda-forge/noarch/nodejs-24.1.0-0.tar.bz2"] = package


def test_node_comes_from_the_hosts_mirror_without_its_url_or_its_scripts(mirror, tmp_path):
    offer_node(mirror, f"touch {tmp_path}/ran", tampered=False)
    fetched = fetch(mirror, tmp_path, "node = 24")
    assert fetched.returncode == 0, fetched.stderr
    with tarfile.open(tmp_path / "additions.tar") as tar:
        assert tar.extractfile("./opt/node/bin/node").read() == b"node"
    assert b"T0ken" not in (tmp_path / "additions.tar").read_bytes()
    assert not (tmp_path / "ran").exists()


def test_node_with_another_hash_is_refused(mirror, tmp_path):
    offer_node(mirror, "", tampered=True)
    cause = fetch(mirror, tmp_path, "node = 24").stderr.partition("SetupError: ")[2]
    assert "Could not download nodejs 24" in cause
    assert "hash mismatch" in cause.lower()


@pytest.mark.soak
@pytest.mark.parametrize("tampered", [False, True])
def test_a_wheel_must_have_its_pinned_hash(mirror, tmp_path, tampered):
    mirror.files |= packages.python_index("tool")
    ((path, wheel),) = ((path, body) for path, body in mirror.files.items() if path.endswith(".whl"))
    digest = hashlib.sha256(wheel + b"?" * tampered).hexdigest()
    (tmp_path / "tools.txt").write_text(f"tool=={path.split('-')[1]} --hash=sha256:{digest}")
    said = fetch(mirror, tmp_path, 'requirements = "tools.txt"').stderr
    assert ("DO NOT MATCH THE HASHES" in said, (tmp_path / "additions.tar").exists()) == (
        tampered,
        not tampered,
    )
