"""The address of an image in a registry, as a tenant writes it."""

import re
from typing import NamedTuple

from runtimes.base import hosts
from runtimes.base.hosts import Destination

MAX_LENGTH = 600
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_PATH = re.compile(rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?", re.ASCII)


class Reference(NamedTuple):
    registry: Destination
    repository: str
    # A tag, or a digest.
    version: str


def parse(source: str) -> Reference:
    """Raises ValueError with the cause. It does not repeat the source, which may hold a password."""
    host, _, path = source.removeprefix("docker://").partition("/")
    is_host = "@" not in host and ("." in host or ":" in host or host == "localhost")
    found = len(source) <= MAX_LENGTH and _PATH.fullmatch(path)
    if not (source.startswith("docker://") and is_host and found):
        raise _malformed()
    try:
        return Reference(hosts.destination(host, 443), found[1], found[3] or found[2] or "latest")
    except ValueError:
        raise _malformed() from None


def _malformed() -> ValueError:
    return ValueError(
        f"It must be docker://HOST/NAME:TAG or docker://HOST/NAME@sha256:..., in at most {MAX_LENGTH} "
        "characters, with NAME in lower case. There is no default HOST. For a login, use `credential`."
    )
