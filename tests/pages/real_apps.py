"""JupyterLab and Streamlit, as an archive for a sandbox. scripts/test --full puts it in the store."""

import hashlib
import shutil
import subprocess
import sys
import tempfile

from tests.stack import shared_store

PACKAGES = ("jupyterlab==4.6.6", "streamlit==1.67.0")


def archive():
    name = hashlib.sha256(repr((PACKAGES, sys.version)).encode()).hexdigest()[:16]
    return shared_store() / "test-tools" / f"apps-{name}.tar"


if __name__ == "__main__" and "--full" in sys.argv and not archive().exists():
    print("Collecting JupyterLab and Streamlit for the tests' sandboxes", flush=True)
    with tempfile.TemporaryDirectory(dir=archive().parent) as scratch:
        options = ["--quiet", "--disable-pip-version-check", "--no-compile", "--only-binary=:all:"]
        install = [sys.executable, "-m", "pip", "install", *options, "--target", f"{scratch}/apps"]
        subprocess.run([*install, *PACKAGES], check=True)
        shutil.move(shutil.make_archive(f"{scratch}/draft", "tar", scratch, "apps"), archive())
