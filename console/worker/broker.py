"""Celery's filesystem broker, made safe for a writer and a reader that run at once."""

import logging
import os
import select
import time
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from queue import Empty
from typing import Any, BinaryIO

from kombu.transport import filesystem, virtual
from kombu.utils.json import dumps, loads

logger = logging.getLogger(__name__)

NEVER = 0
# A FIFO that gets a byte for each message, so that the worker need not poll.
WAKE_UP = "wake-up"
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
        # No worker is listening, or it has yet to read earlier bytes. Either way it will look in the folder.
        with suppress(OSError), open(os.open(folder / WAKE_UP, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as fifo:
            fifo.write(b".")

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

    @cached_property
    def _wake_ups(self) -> BinaryIO:
        assert self.client
        assert self.client.transport_options
        path = Path(self.client.transport_options["data_folder_in"], WAKE_UP)
        with suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        # For writing too, or it would read as ended whenever no sender has it open.
        # Without blocking, since another worker may take the bytes first.
        return open(os.open(path, os.O_RDWR | os.O_NONBLOCK), "rb", 0)

    def drain_events(self, connection: Any, timeout: float | None = None, **kwargs: Any) -> None:
        wake_ups = self._wake_ups
        try:
            super().drain_events(connection, timeout=0)
        except TimeoutError:
            if not select.select([wake_ups], [], [], timeout)[0]:
                raise
            # Celery calls again at once, after it has seen to its acknowledgements and signals.
            wake_ups.read(4096)
