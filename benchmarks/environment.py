"""What each benchmark is given."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from benchmarks.figures import Missing, Series
from benchmarks.installation import Api, Installation
from benchmarks.peers import Docker

Rows = list[dict[str, Any]]


@dataclass
class Setting:
    installation: Installation
    docker_or_why_not: Docker | Missing
    # Of each count of rounds and sessions.
    scale: float
    # Closed after each benchmark.
    cleanup: ExitStack

    @property
    def api(self) -> Api:
        return self.installation.member

    @property
    def docker(self) -> Docker:
        if isinstance(self.docker_or_why_not, Missing):
            raise self.docker_or_why_not
        return self.docker_or_why_not

    def count(self, full: int) -> int:
        return max(2, round(full * self.scale))


def peer(make: Callable[[], Series]) -> Series | Missing:
    try:
        return make()
    except Missing as missing:
        return missing
