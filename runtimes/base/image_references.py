"""The address of an image in a registry, as a tenant writes it."""

import re
from typing import NamedTuple

from runtimes.base import hosts
from runtimes.base.hosts import Destination

MAX_LENGTH = 600
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_PATH = re.compile(rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?", re.ASCII)
# As in every container tool, a name with no host is on Docker Hub, whose API has a host of its own.
_HUB = Destination("registry-1.docker.io", 443)
_HUB_NAMES = ("docker.io", "index.docker.io")


class Reference(NamedTuple):
    registry: Destination
    repository: str
    # A tag, or a digest.
    version: str


def parse(source: str) -> Reference:
    """Raises ValueError with the cause. It does not repeat the source, which may hold a password."""
    path, registry = source.removeprefix("docker://"), _HUB
    first, slash, rest = path.partition("/")
    if path == source or len(source) > MAX_LENGTH or (slash and "@" in first):
        raise _malformed()
    if slash and ("." in first or ":" in first or first == "localhost"):
        try:
            path, registry = rest, _HUB if first in _HUB_NAMES else hosts.destination(first, 443)
        except ValueError:
            raise _malformed() from None
    if not (found := _PATH.fullmatch(path)):
        raise _malformed()
    repository = f"library/{found[1]}" if registry == _HUB and "/" not in found[1] else found[1]
    return Reference(registry, repository, found[3] or found[2] or "latest")


def _malformed() -> ValueError:
    return ValueError(
        f"It must be docker://HOST/NAME:TAG or docker://HOST/NAME@sha256:..., in at most {MAX_LENGTH} "
        "characters, with NAME in lower case. For a login, use `credential`."
    )
