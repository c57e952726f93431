"""Work for several nodes side by side, so that one that is slow or dead holds up no other."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from django.db import connection

from sessions.core.errors import Unavailable

Result = TypeVar("Result")

log = logging.getLogger(__name__)


def on_each(
    names: Iterable[str], work: Callable[[str], Result], threads: int | None = None
) -> dict[str, Result]:
    """Wait for all, and leave out those that are unavailable. Call it outside any transaction."""
    names, results = list(names), dict[str, Result]()

    def attempt(name: str) -> None:
        try:
            results[name] = work(name)
        except Unavailable as refusal:
            log.debug("The node %s is unavailable: %s", name, refusal.detail)

    def attempt_in_thread(name: str) -> None:
        try:
            attempt(name)
        finally:
            connection.close()

    if len(names) == 1:
        attempt(names[0])
    elif names:
        with ThreadPoolExecutor(threads or len(names), "nodes") as pool:
            list(pool.map(attempt_in_thread, names))
    return {name: results[name] for name in names if name in results}
