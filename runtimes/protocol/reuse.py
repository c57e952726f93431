"""Keeping a TLS connection for the next call. A handshake costs each end several times what a call does."""

import threading
import time
from collections.abc import Hashable

from runtimes.protocol import tls
from runtimes.protocol.messages import Request

# Short, since a call on a connection whose other end has vanished waits out its whole timeout.
IDLE_SECONDS = 2
MAX_IDLE = 8


class KeepOpen(Request[object]):
    """Any number of requests follow, each after the last one's only reply, until one ends in an error."""


class IdleConnections:
    """By whom they lead to. Each has at most MAX_IDLE."""

    def __init__(self) -> None:
        self._lock, self._swept_at = threading.Lock(), 0.0
        self._idle: dict[Hashable, list[tuple[float, tls.Connection]]] = {}

    def take(self, key: Hashable) -> tls.Connection | None:
        with self._lock:
            while self._idle.get(key):
                since, connection = self._idle[key].pop()
                if time.monotonic() - since < IDLE_SECONDS and connection.is_silent():
                    return connection
                connection.close()
        return None

    def put(self, key: Hashable, connection: tls.Connection) -> None:
        with self._lock:
            now, kept = time.monotonic(), self._idle.setdefault(key, [])
            kept.append((now, connection))
            if len(kept) > MAX_IDLE:
                kept.pop(0)[1].close()
            if now - self._swept_at >= IDLE_SECONDS:
                self._swept_at = now
                self._close_unused(now)

    def _close_unused(self, now: float) -> None:
        for key, kept in list(self._idle.items()):
            while kept and now - kept[0][0] >= IDLE_SECONDS:
                kept.pop(0)[1].close()
            if not kept:
                del self._idle[key]
