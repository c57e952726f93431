"""Moving the store's entries to and from the bucket. Runtime builds are the operator's to install."""

import os
from contextlib import suppress
from pathlib import Path

from runtimes.images.digest_store import DIGEST, DigestStore

# No two kinds of entry have a digest in common, so the digest alone finds one.
KINDS = ("images", "agents")


def find(store: Path, digest: str) -> Path | None:
    """It is not collected for a while."""
    for kind in KINDS if DIGEST.fullmatch(digest) else ():
        with suppress(FileNotFoundError):
            os.utime(entry := DigestStore(store / kind).entry(digest))
            return entry
    return None
