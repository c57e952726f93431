"""One transaction, and so one sync of the disk, for the small writes that threads make together."""

import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from django.db import connection, transaction

Outcome = TypeVar("Outcome")

# So that a burst does not keep other writers out for long.
MAX_WRITES = 32


@dataclass
class _Write:
    work: Callable[[], Any]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    woken: threading.Event = field(default_factory=threading.Event)
    tried: bool = False
    committed: bool = False
    outcome: Any = None


_lock = threading.Lock()
# The thread of the first one runs the transaction.
_queue: list[_Write] = []


def atomically(work: Callable[[], Outcome]) -> Outcome:
    """Run it in a transaction, and return once that has committed.

    It may run on another thread, and again after a rollback. So it must change nothing but the database.
    Nor may it announce a hook, whose receivers would hold up the next writes.
    """
    # PostgreSQL shares its syncs by itself, and there one write that waits would hold up the rest.
    if connection.in_atomic_block or connection.vendor == "postgresql":
        return transaction.atomic(work)()
    write = _Write(work)
    with _lock:
        _queue.append(write)
        is_first = len(_queue) == 1
    if not is_first:
        write.woken.wait()
    if not write.tried:
        _commit_first_writes()
    return write.outcome if write.committed else transaction.atomic(work)()


def _commit_first_writes() -> None:
    with _lock:
        writes = _queue[:MAX_WRITES]
    try:
        # Each is then repeated alone, so that an error reaches only the caller that caused it.
        with suppress(*([Exception] if len(writes) > 1 else [])):
            with transaction.atomic():
                for write in writes:
                    write.outcome = write.context.run(write.work)
            for write in writes:
                write.committed = True
    finally:
        with _lock:
            del _queue[: len(writes)]
            for write in writes:
                write.tried = True
            for write in (*_queue[:1], *writes):
                write.woken.set()
