"""What each process of an installation costs."""

import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

from benchmarks.usage import descendants, stat_fields

ROOMY = {"max_running": 1000, "max_sessions": 100_000, "cpus": 1000, "memory_mb": 10**7, "storage_mb": 10**9}
SETTLE_SECONDS, WATCH_SECONDS = 10, 30


class Family(NamedTuple):
    """A server whose children come and go."""

    pid: int

    def cpu_seconds(self):
        # A child's time passes to its parent when it ends.
        total = _seconds(self.pid, slice(13, 15))
        for pid in descendants({self.pid}):
            with suppress(FileNotFoundError, ProcessLookupError):
                total += _seconds(pid)
        return total


def _seconds(pid, fields=slice(11, 13)):
    return sum(map(int, stat_fields(pid)[fields])) / 100


def own_cpu_seconds(pids):
    """With threads that have ended, which the figures of single tasks lose."""
    return pids.cpu_seconds() if isinstance(pids, Family) else sum(map(_seconds, pids))


@contextmanager
def cpu_of(parts):
    """Gives a dict that then holds the CPU seconds which each part has used."""
    used, before = {}, {name: own_cpu_seconds(pids) for name, pids in parts.items()}
    yield used
    used |= {name: own_cpu_seconds(pids) - before[name] for name, pids in parts.items()}


def show(title, figures, scale=1.0):
    print(
        f"{title}: " + ", ".join(f"{name} {value * scale:.2f}" for name, value in figures.items()), flush=True
    )


def idle_cpu(parts):
    time.sleep(SETTLE_SECONDS)
    with cpu_of(parts) as used:
        time.sleep(WATCH_SECONDS)
    return {name: seconds / WATCH_SECONDS for name, seconds in used.items()}
