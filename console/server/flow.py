"""The two halves of back-pressure. Daphne alone queues without limit in both directions."""

import asyncio
from collections import deque
from typing import Any

Message = dict[str, Any]

MAX_UNREAD_BYTES = 256 * 1024
# Empty messages take memory too.
MESSAGE_OVERHEAD_BYTES = 256


class Inbox:
    """What the peer sent and the application has not read. While it is full, the socket is left unread."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._messages: deque[Message] = deque()
        self._unread_bytes = 0
        self._arrived = asyncio.Event()
        self.paused = False

    def put_nowait(self, message: Message) -> None:
        self._messages.append(message)
        self._unread_bytes += _size(message)
        self._arrived.set()
        if self._unread_bytes > MAX_UNREAD_BYTES and not _is_last(message):
            self.paused = True
            self._transport.pauseProducing()

    async def get(self) -> Message:
        while not self._messages:
            self._arrived.clear()
            await self._arrived.wait()
        if _is_last(self._messages[0]):
            # It stays, or a second reader would wait for ever on a closed connection.
            await asyncio.sleep(0)
            return self._messages[0]
        message = self._messages.popleft()
        self._unread_bytes -= _size(message)
        if self.paused and self._unread_bytes <= MAX_UNREAD_BYTES // 2:
            self.paused = False
            self._transport.resumeProducing()
        return message


def _size(message: Message) -> int:
    payload = message.get("body") or message.get("bytes") or message.get("text") or b""
    return MESSAGE_OVERHEAD_BYTES + len(payload)


def _is_last(message: Message) -> bool:
    return message["type"].endswith(".disconnect")


class WriteFlow:
    """A push producer: Twisted pauses it while a socket's write buffer is full, and senders wait."""

    def __init__(self, transport: Any) -> None:
        self._writable = asyncio.Event()
        self._writable.set()
        transport.unregisterProducer()
        transport.registerProducer(self, True)

    @property
    def blocked(self) -> bool:
        return not self._writable.is_set()

    async def drain(self) -> None:
        # Of several waiting senders, the first may fill the buffer again.
        while self.blocked:
            await self._writable.wait()

    def pauseProducing(self) -> None:
        self._writable.clear()

    def resumeProducing(self) -> None:
        self._writable.set()

    def stopProducing(self) -> None:
        self._writable.set()
