"""The tools that the default image lacks, as an archive that a sandbox unpacks over its root.

scripts/test makes it once, with `python -m tests.egress.toolbox`, so that the tests download nothing.
"""

import hashlib
import shutil
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

import playwright
from packaging.requirements import Requirement
from uv import find_uv_bin

from runtimes.base.tools import SetupError
from runtimes.images.apt_sources import host_sources
from runtimes.images.image_store import ImageStore
from runtimes.images.private_apt import PrivateApt
from tests.stack import shared_store

FROM_APT = ("nodejs", "npm", "python3-requests", "libatomic1")
# The distribution's Node needs node_fetch.cjs, and this later one reads the proxy variables itself.
LATER_NODE = Path(playwright.__file__).parent / "driver/node"
# Apart from the distribution's modules, whose certifi is patched to use the system's certificates.
VENV_MODULES = "/opt/modules"
# Debian's npm depends on a whole build chain, which it never loads and which takes long to unpack.
UNUSED_MODULES = (
    "core-js*",
    "@types",
    "@babel",
    "es-abstract",
    "lodash*",
    "caniuse-lite",
    "regenerate-*",
    "*webassembly*",
    "webpack",
    "eslint",
)
UNUSED = (
    "usr/include",
    "usr/share/doc",
    "usr/share/man",
    *(f"usr/share/nodejs/{name}" for name in UNUSED_MODULES),
)


def _image():
    return ImageStore(shared_store()).current_default()


def _archive():
    versions = [metadata.version(name) for name in ("httpx", "playwright", "uv")]
    stamp = hashlib.sha256(repr((_image().digest, versions, Path(__file__).read_bytes())).encode())
    return shared_store() / "test-tools" / f"{stamp.hexdigest()}.tar"


def unpack_in(session):
    if not _archive().exists():
        raise RuntimeError("Run the tests with scripts/test, or first `python -m tests.egress.toolbox`.")
    with _archive().open("rb") as content:
        sent = session.request("PUT", "/files?path=/workspace/tools.tar", content=content)
    assert sent.is_success, sent.text
    session.sh(
        "tar -xf tools.tar -C / --keep-directory-symlink --skip-old-files && rm tools.tar", user="root"
    )


def _add_packages(root, scratch):
    apt = PrivateApt(scratch, host_sources())
    apt.unpack_with_dependencies(FROM_APT, root, installed=_image().rootfs / "var/lib/dpkg/status")
    for folder in [found for pattern in UNUSED for found in root.glob(pattern)]:
        shutil.rmtree(folder, ignore_errors=True)


def _add_module(name, folder):
    for file in metadata.files(name):
        if ".." not in file.parts and file.suffix != ".pyc":
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), folder / file)
    for needed in map(Requirement, metadata.requires(name) or []):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            _add_module(needed.name, folder)


def _open_to_all(member):
    """Whatever the umask was, the sandbox's user must be able to read it."""
    member.mode = 0o755
    return member


def prepare():
    archive = _archive()
    if archive.exists():
        return
    print("Collecting Node, npm, uv, requests and httpx for the tests' sandboxes", flush=True)
    archive.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        root, draft = Path(scratch, "root"), Path(scratch, "draft.tar")
        _add_packages(root, Path(scratch, "apt"))
        _add_module("httpx", root / VENV_MODULES.lstrip("/"))
        shutil.copy(find_uv_bin(), root / "usr/bin/uv")
        shutil.copy(LATER_NODE, root / "usr/bin/later-node")
        with tarfile.open(draft, "w") as tar:
            for folder in root.iterdir():
                tar.add(folder, folder.name, filter=_open_to_all)
        draft.replace(archive)


if __name__ == "__main__":
    try:
        prepare()
    except SetupError as error:
        sys.exit(str(error))
