"""Running an earlier release, so that a test has what that release really wrote.

A snapshot is tied to its processor, so none can be kept here. Each archive is a release's own source:
git archive COMMIT console sessions runtimes stockade | xz -9 > tests/upgrade/release-N.tar.xz
"""

import tarfile
from contextlib import contextmanager
from pathlib import Path

from tests import builds
from tests.client import Client
from tests.stack import ROOT


@contextmanager
def running_release(stack, number, folder):
    """`stack` runs that release on Debian's gVisor within the block, and this checkout afterwards."""
    with tarfile.open(Path(__file__).with_name(f"release-{number}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    for name in ("static", "templates", "bin"):
        (folder / name).mkdir()
    (folder / "bin/runsc").symlink_to(builds.debians().binary)
    path = stack.env["PATH"]
    stack.code, stack.env["PATH"] = folder, f"{folder}/bin:{path}"
    try:
        yield Client(stack.url, stack.cli("token"), "operator", "default")
    finally:
        stack.code, stack.env["PATH"] = ROOT, path
