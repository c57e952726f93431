"""Temporary tenants. Each is recorded before it is created, so the next run can clean up after a kill."""

import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from console.check.api import Api, Refused
from runtimes.base.durable import read_json, write_json

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
REMOVAL_TRIES = 5
# Its own, so that a tight default quota does not queue the check.
_QUOTA = {"max_running": 2, "max_sessions": 10, "cpus": 4, "memory_mb": 4096, "storage_mb": 8192}


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C until the end of the block."""
    caught: list[int] = []
    earlier = {number: signal.signal(number, lambda got, _: caught.append(got)) for number in INTERRUPTS}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])


class Tenants:
    def __init__(self, api: Api, record: Path) -> None:
        self._api, self._record = api, record
        self.slugs: list[str] = read_json(record) if record.exists() else []

    def create(self, runtime_classes: list[str]) -> str:
        slug = f"check-{secrets.token_hex(6)}"
        # Or web could make it after the clean-up had found none.
        with uninterrupted():
            self.slugs.append(slug)
            write_json(self._record, self.slugs)
            self._api("POST", "/tenants", slug=slug, runtime_classes=runtime_classes, quota=_QUOTA)
        return slug

    def remove_all(self) -> None:
        with uninterrupted():
            while self.slugs:
                self._remove(self.slugs[-1])
                self.slugs.pop()
                write_json(self._record, self.slugs)
            self._record.unlink(missing_ok=True)

    def _remove(self, slug: str) -> None:
        # A request that was interrupted may still be making a session.
        for tries_left in reversed(range(REMOVAL_TRIES)):
            try:
                for session in self._api.all(f"/sessions?tenant={slug}"):
                    self._api("DELETE", f"/sessions/{session['id']}")
                self._api("DELETE", f"/tenants/{slug}")
                return
            except Refused as refusal:
                if refusal.code == "not_found":
                    return
                if not tries_left:
                    raise
            time.sleep(1)
