"""The ipykernel of the `dev` image, for the tests' sandboxes. That image takes too long to build.

scripts/test packs it once, with `python -m tests.kernels`. With --full, it also packs pandas and matplotlib.
"""

import compileall
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from runtimes.images.image_store import ImageStore
from tests.stack import ROOT, shared_store

LOCK = ROOT / "runtimes/images/recipes/dev.txt"
CHARTS = {
    "contourpy",
    "cycler",
    "fonttools",
    "kiwisolver",
    "matplotlib",
    "numpy",
    "pandas",
    "pillow",
    "pyparsing",
}
CHARTS |= {"pytz", "tzdata"}
# The debugger and completion, which are most of a kernel's files.
UNUSED = {"debugpy", "jedi", "parso", "uv"}
# A red picture of 3 by 2 pixels, with SECRET after its end.
SHOW_PNG = """
import struct, zlib, IPython.display
chunk = lambda name, data: struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
parts = [(b"IHDR", struct.pack(">IIBBBBB", 3, 2, 8, 2, 0, 0, 0)), (b"IDAT", zlib.compress((b"\\0" + b"\\xff\\0\\0" * 3) * 2))]
png = b"\\x89PNG\\r\\n\\x1a\\n" + b"".join(chunk(*part) for part in [*parts, (b"IEND", b"")]) + b"SECRET"
display(IPython.display.Image(png))
"""


def _requirements(name):
    entries = re.findall(r"^(([\w.-]+)==(?:.*\\\n)*.*\n)", LOCK.read_text(), re.M)
    return "".join(
        entry
        for entry, package in entries
        if package not in UNUSED and (package in CHARTS) == (name == "charts")
    )


def _python_version():
    rootfs = ImageStore(shared_store()).current_default().rootfs
    return (rootfs / "usr/bin/python3").readlink().name.removeprefix("python")


def _archive(name):
    stamp = hashlib.sha256((_requirements(name) + _python_version()).encode()).hexdigest()
    return shared_store() / "test-tools" / f"{name}-{stamp[:16]}.tar"


def install_in(session, name="kernel"):
    if not _archive(name).exists():
        raise RuntimeError("Run the tests with scripts/test, or first `python -m tests.kernels --full`.")
    with _archive(name).open("rb") as content:
        sent = session.request("PUT", "/files?path=/workspace/modules.tar", content=content)
    assert sent.is_success, sent.text
    site = f"~/.local/lib/python{_python_version()}/site-packages"
    session.sh(f"mkdir -p {site} && tar -xf modules.tar -C {site} && rm modules.tar")


def session_with_kernel(client, *, charts=False, **fields):
    """Only soak tests may ask for `charts`."""
    session = client.session(**fields)
    for name in ["kernel", *["charts"] * charts]:
        install_in(session, name)
    return session


def prepare(name):
    if _archive(name).exists():
        return
    _archive(name).parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_archive(name).parent) as scratch:
        options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--require-hashes", "--no-compile"]
        options += ["--only-binary=:all:", "--python-version", _python_version(), "--root-user-action=ignore"]
        modules, lock = Path(scratch, "modules"), Path(scratch, "lock.txt")
        lock.write_text(_requirements(name))
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, "-r", lock, "--target", modules],
            check=True,
        )
        for unused in [*modules.glob("*/test"), *modules.glob("*/tests")]:
            shutil.rmtree(unused)
        compileall.compile_dir(modules, quiet=2, rx=re.compile("pygments/(lexers|styles)/"))
        Path(shutil.make_archive(f"{scratch}/draft", "tar", modules)).replace(_archive(name))


if __name__ == "__main__":
    for wanted in ["kernel", *["charts"] * ("--full" in sys.argv)]:
        prepare(wanted)
