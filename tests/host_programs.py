"""Servers that the tests run. They are unpacked into the store, since installing one would start a service.

scripts/test does that once, with `python -m tests.host_programs`, and passes --full on.
"""

import asyncio
import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from runtimes.base.tools import SetupError
from runtimes.images import conda
from runtimes.images.apt_sources import host_sources
from runtimes.images.private_apt import PrivateApt
from tests.stack import shared_store

PACKAGES = ("nginx", "docker.io", "skopeo", "docker-registry", "busybox-static", "postgresql", "redis-server")
# Copied into a sandbox, whose image has the libraries.
GUEST_PACKAGES = ("screen",)
FULL_PACKAGES = ("containernetworking-plugins", "nftables", "iproute2", "gh", "tini")
CONDA = ("minio-server=2025.01.20.14.49.07",)
FULL_CONDA = (
    *(f"kubernetes-{part}=1.34.3" for part in ("server", "node", "client")),
    *("etcd=3.4.16", "docker-compose=5.5.1", "kubernetes-helm=4.2.0", "coredns=1.8.4"),
)


def _root(packages):
    return shared_store() / "test-tools" / f"host-{hashlib.sha256(repr(packages).encode()).hexdigest()[:16]}"


def folders(*patterns):
    """Those that exist among the unpacked files, and then on the host."""
    roots = [*map(_root, (PACKAGES, GUEST_PACKAGES, FULL_PACKAGES)), Path("/")]
    return [str(path) for root in roots for pattern in patterns for path in sorted(root.glob(pattern))]


def search_path():
    unpacked = folders("usr/sbin", "usr/bin", "sbin", "bin", "usr/lib/postgresql/*/bin")
    own = [folder for folder in unpacked if Path(folder).is_relative_to(shared_store())]
    programs = [str(_root(packages) / "bin") for packages in (CONDA, FULL_CONDA)]
    return os.pathsep.join([*own, *programs, os.environ["PATH"], *unpacked])


def environment():
    """For a program that needs libraries which were unpacked with it."""
    return {"PATH": search_path(), "LD_LIBRARY_PATH": os.pathsep.join(folders("usr/lib/*-linux-gnu"))}


def find(name):
    program = shutil.which(name, path=search_path())
    assert program, f"These tests need {name}. Run them with scripts/test, which installs it."
    return program


def wrapped(name, folder):
    """A script in `folder` that runs it with its libraries, for code that only looks on PATH."""
    folder.mkdir(exist_ok=True)
    (script := folder / name).write_text(
        f'#!/bin/sh\nLD_LIBRARY_PATH={environment()["LD_LIBRARY_PATH"]} exec {find(name)} "$@"\n'
    )
    script.chmod(0o755)
    return script


def _unpack(packages):
    if (root := _root(packages)).exists():
        return
    print(f"Unpacking {', '.join(packages)} for the tests", flush=True)
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        apt = PrivateApt(Path(scratch, "apt"), host_sources())
        apt.unpack_with_dependencies(packages, Path(scratch, "root"), installed=Path("/var/lib/dpkg/status"))
        Path(scratch, "root").rename(root)


def _install_from_conda(packages):
    if (whole := _root(packages) / ".whole").exists():
        return
    print(f"Installing {', '.join(packages)} for the tests", flush=True)
    shutil.rmtree(whole.parent, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=whole.parent.parent) as cache:
        asyncio.run(conda.install(packages, whole.parent, Path(cache)))
    whole.touch()


if __name__ == "__main__":
    try:
        _unpack(PACKAGES)
        _unpack(GUEST_PACKAGES)
        _install_from_conda(CONDA)
        if "--full" in sys.argv:
            _unpack(FULL_PACKAGES)
            _install_from_conda(FULL_CONDA)
    except SetupError as error:
        sys.exit(str(error))
