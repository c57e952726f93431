"""Threads for work that waits on a node or a bucket, so that it takes none of Celery's or of a request's."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from django import db

from sessions.core.errors import Refusal

log = logging.getLogger(__name__)
_threads: dict[Hashable, threading.Thread] = {}
_starting = threading.Lock()


def _run(work: Callable[[], object]) -> None:
    try:
        work()
    except (Refusal, db.OperationalError) as error:
        log.debug("Background work is left for later: %s", error)
    except Exception:
        log.exception("Background work failed")
    finally:
        db.connection.close()


def is_running(key: Hashable) -> bool:
    return key in _threads


def start(key: Hashable, work: Callable[[], object]) -> threading.Thread:
    """If this process has a thread with that key already, that one is returned."""

    def run() -> None:
        try:
            _run(work)
        finally:
            del _threads[key]

    with _starting:
        if not (thread := _threads.get(key)):
            _threads[key] = thread = threading.Thread(target=run, daemon=True)
            try:
                thread.start()
            except RuntimeError:
                del _threads[key]
                raise
    return thread


@contextmanager
def repeating(work: Callable[[], object], seconds: float) -> Iterator[None]:
    """Do `work` at that interval while the block runs, as to extend a claim."""
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(seconds):
            _run(work)

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
