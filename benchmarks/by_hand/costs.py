"""What each process of an installation costs."""

import time
from contextlib import contextmanager
from pathlib import Path

ROOMY = {"max_running": 1000, "max_sessions": 100_000, "cpus": 1000, "memory_mb": 10**7, "storage_mb": 10**9}
SETTLE_SECONDS, WATCH_SECONDS = 10, 30


def own_cpu_seconds(pids):
    """With threads that have ended, which the figures of single tasks lose."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids)
    return sum(int(each[11]) + int(each[12]) for each in fields) / 100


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
