"""Servers that the tests run. They are unpacked into the store, since installing one would start a service.

scripts/test does that once, with `python -m tests.host_programs`.
"""

import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from runtimes.storage.apt_sources import host_sources
from runtimes.storage.private_apt import PrivateApt
from runtimes.storage.tools import SetupError
from tests.stack import shared_store

PACKAGES = ("nginx", "docker.io", "skopeo", "docker-registry", "busybox-static")


def _root():
    return shared_store() / "test-tools" / f"host-{hashlib.sha256(repr(PACKAGES).encode()).hexdigest()[:16]}"


def search_path():
    return os.pathsep.join(
        [*(str(_root() / folder) for folder in ("usr/sbin", "usr/bin", "bin")), os.environ["PATH"]]
    )


def find(name):
    program = shutil.which(name, path=search_path())
    assert program, f"These tests need {name}. Run them with scripts/test, or first `python -m {__name__}`."
    return program


def prepare():
    if _root().exists():
        return
    print(f"Unpacking {', '.join(PACKAGES)} for the tests", flush=True)
    _root().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_root().parent) as scratch:
        apt = PrivateApt(Path(scratch, "apt"), host_sources())
        apt.unpack_with_needs(PACKAGES, Path(scratch, "root"), beside=Path("/var/lib/dpkg/status"))
        Path(scratch, "root").rename(_root())


if __name__ == "__main__":
    try:
        prepare()
    except SetupError as error:
        sys.exit(str(error))
