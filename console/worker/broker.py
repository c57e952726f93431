"""Celery's filesystem broker, made safe for a writer and a reader that run at once."""

import logging
import os
import time
import uuid
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import filesystem, virtual
from kombu.utils.json import dumps, loads

logger = logging.getLogger(__name__)

NEVER = 0
DRAFT_TTL_NS = 60 * 10**9


class Channel(filesystem.Channel):
    """A message is a file named `<sent>_<expiry>_<id>.<queue>.msg`.

    Kombu's own channel writes under the final name, so a reader can take half a message and crash,
    and it passes each one through the shared temporary folder.
    """

    # Fan-out needs routing tables on disk, which are written just as unsafely.
    supports_fanout = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        Path(self.data_folder_in).mkdir(mode=0o700, exist_ok=True)

    def get_table(self, exchange: str) -> Any:
        return virtual.Channel.get_table(self, exchange)

    # Kombu's two base classes give the second parameter different names.
    def _put(self, queue: str, message: Any, **kwargs: Any) -> None:  # type: ignore[override]
        folder = Path(self.data_folder_out)
        now = time.time_ns()
        # While the worker is too busy to fetch, beat's messages would pile up.
        for name in os.listdir(folder):
            if _expired(name, now):
                (folder / name).unlink(missing_ok=True)
        ttl_ms = message["properties"].get("expiration")
        expiry = now + int(ttl_ms) * 10**6 if ttl_ms else NEVER
        identity = uuid.uuid4().hex
        draft = folder / f"{now}_{now + DRAFT_TTL_NS}_{identity}.draft"
        draft.write_text(dumps(message))
        draft.rename(folder / f"{now}_{expiry}_{identity}.{queue}.msg")

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        folder = self.data_folder_in
        for name in sorted(os.listdir(folder)):
            if name.partition(".")[2] != f"{queue}.msg":
                continue
            path = Path(folder, name)
            try:
                content = path.read_bytes()
                path.unlink()
                return loads(content)
            except FileNotFoundError:
                continue
            except ValueError:
                logger.warning("Dropped the damaged task message %s", name)
        raise Empty


def _expired(name: str, now: int) -> bool:
    parts = name.split("_")
    return len(parts) > 2 and parts[1].isdecimal() and NEVER < int(parts[1]) < now


class Transport(filesystem.Transport):
    Channel = Channel
