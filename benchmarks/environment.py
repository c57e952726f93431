"""The environment passed to each benchmark."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from benchmarks.installation import Api, Installation
from benchmarks.peers import Docker
from benchmarks.sampling import PeerUnavailable, Series

Rows = list[dict[str, Any]]


@dataclass
class Environment:
    installation: Installation
    docker_or_error: Docker | PeerUnavailable
    # Multiplies each count of rounds and sessions.
    scale: float
    # Closed after each benchmark.
    cleanup: ExitStack

    @property
    def api(self) -> Api:
        return self.installation.member

    @property
    def docker(self) -> Docker:
        if isinstance(self.docker_or_error, PeerUnavailable):
            raise self.docker_or_error
        return self.docker_or_error

    def count(self, full: int) -> int:
        return max(2, round(full * self.scale))


def peer(make: Callable[[], Series]) -> Series | PeerUnavailable:
    try:
        return make()
    except PeerUnavailable as missing:
        return missing
