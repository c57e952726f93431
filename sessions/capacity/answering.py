"""Periodic work for each node, which does not wait for those that were last seen not to answer."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from django.conf import settings

from sessions.core import background, sql
from sessions.nodes import parallel

Result = TypeVar("Result")

# Each has a connection to the database.
THREADS = 8


def _among(names: Iterable[str]) -> list[str]:
    """Without a bucket the one node is always tried, since there is no other to hold up."""
    if not settings.HAS_BUCKET:
        return list(set(names))
    up = sql.rows("SELECT name FROM sandboxes_node WHERE answers AND lost_at IS NULL")
    return sorted({name for (name,) in up}.intersection(names))


def timeout_seconds() -> float:
    """For a call that `ask_each` makes, since the other nodes' results wait for it."""
    return 10 if settings.HAS_BUCKET else 60


def ask_each(names: Iterable[str], work: Callable[[str], Result]) -> dict[str, Result]:
    return parallel.on_each(_among(names), work, THREADS)


class SlowWork:
    """For work that may take minutes on one node. In a pool nothing waits for it."""

    def __init__(self, subject: str) -> None:
        self._subject, self._turns = subject, threading.Semaphore(THREADS)

    def start(self, names: Iterable[str], work: Callable[[str], None]) -> None:
        def in_turn(name: str) -> None:
            with self._turns:
                work(name)

        for name in _among(names):
            if settings.HAS_BUCKET:
                background.start((self._subject, name), partial(in_turn, name))
            else:
                work(name)
