"""The version of E2B's SDK that the OpenAI Agents SDK pins. scripts/test puts it in the store."""

import hashlib
import subprocess
import sys

from tests.stack import ROOT, shared_store

LOCK = ROOT / "requirements/older-e2b.txt"


def folder():
    name = hashlib.sha256(LOCK.read_bytes() + sys.version.encode()).hexdigest()[:16]
    return shared_store() / "test-tools" / f"e2b-{name}"


if __name__ == "__main__" and not folder().exists():
    draft = folder().with_suffix(".new")
    options = ["--quiet", "--disable-pip-version-check", "--upgrade", "--no-deps", "--require-hashes"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, "-r", LOCK, "--target", draft], check=True
    )
    draft.rename(folder())
