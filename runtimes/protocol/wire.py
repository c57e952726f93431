"""The protocol on the node's socket.

A connection carries one call. Each message is a type byte, a 32-bit length and a body. The client opens with
{"call", "arguments"}; JSON and byte messages may then go both ways, and an error ends the call.
"""

import asyncio
import json
import os
import ssl
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtimes.base import syscalls
from runtimes.protocol.tls import Streams

Fields = dict[str, Any]
Message = Fields | bytes

HEADER = struct.Struct(">cI")
MAX_MESSAGE_BYTES = 64 * 1024 * 1024


class NodeError(Exception):
    """The node refused a call. `code` is stable, and the message names the cause."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail


def encode(message: Message | NodeError) -> bytes:
    if isinstance(message, bytes):
        kind, body = b"B", message
    elif isinstance(message, NodeError):
        kind, body = b"E", json.dumps({"code": message.code, "detail": message.detail}).encode()
    else:
        kind, body = b"J", json.dumps(message).encode()
    return HEADER.pack(kind, len(body)) + body


def decode(kind: bytes, body: bytes) -> Message:
    if kind == b"B":
        return body
    fields: Fields = json.loads(body)
    if kind == b"E":
        raise NodeError(**fields)
    return fields


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, and a data folder can be deeper than that."""
    folder = os.open(path.parent, syscalls.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class Peer:
    """One end of a call, for asyncio. Raises ConnectionError once the other end has gone."""

    def __init__(
        self, reader: asyncio.StreamReader | Streams, writer: asyncio.StreamWriter | Streams
    ) -> None:
        self._reader, self._writer = reader, writer

    async def receive(self) -> Message:
        try:
            kind, length = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if length > MAX_MESSAGE_BYTES:
                raise ConnectionError("The message is too long.")
            return decode(kind, await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, TimeoutError, ssl.SSLError):
            raise ConnectionError("The other end hung up.") from None

    async def send(self, *messages: Message | NodeError) -> None:
        self._writer.write(b"".join(map(encode, messages)))
        await self._writer.drain()

    def close(self) -> None:
        self._writer.close()
