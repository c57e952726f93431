"""The protocol on the node's socket.

A connection carries one call. Each message is a type byte, a 32-bit length and a body: raw bytes, JSON, or
an error, which ends the call. The client's first message is its request.
"""

import asyncio
import json
import os
import ssl
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from runtimes.base import syscalls
from runtimes.protocol.errors import ErrorCode, NodeError
from runtimes.protocol.tls import Streams

Sent = TypeVar("Sent", contravariant=True)
Received = TypeVar("Received", covariant=True)
Decoded = TypeVar("Decoded")

HEADER = struct.Struct(">cI")
MAX_MESSAGE_BYTES = 64 * 1024 * 1024


def encode(message: object) -> bytes:
    if isinstance(message, bytes):
        kind, body = b"B", message
    elif isinstance(message, NodeError):
        kind, body = b"E", json.dumps([message.code, message.detail]).encode()
    else:
        # Not msgspec's own JSON, which raises on a lone surrogate in a user's text.
        kind, body = b"J", json.dumps(msgspec.to_builtins(message)).encode()
    return HEADER.pack(kind, len(body)) + body


def decode(kind: bytes, body: bytes, expected: type[Decoded]) -> Decoded:
    try:
        if kind == b"E":
            raise NodeError(*msgspec.convert(json.loads(body), tuple[ErrorCode, str]))
        return msgspec.convert(body if kind == b"B" else json.loads(body), expected)
    except (ValueError, RecursionError) as error:
        detail = f"A message to or from the node is malformed: {error!s:.200}. Is it from another release?"
        raise NodeError("bad_message", detail) from None


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, and a data folder can be deeper than that."""
    folder = os.open(path.parent, syscalls.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class Connection:
    """One end of a call, for asyncio. Raises ConnectionError once the other end has gone."""

    def __init__(
        self, reader: asyncio.StreamReader | Streams, writer: asyncio.StreamWriter | Streams
    ) -> None:
        self._reader, self._writer = reader, writer

    async def receive(self, expected: type[Decoded]) -> Decoded:
        try:
            kind, length = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if length > MAX_MESSAGE_BYTES:
                raise ConnectionError("The message is too long.")
            return decode(kind, await self._reader.readexactly(length), expected)
        except (asyncio.IncompleteReadError, TimeoutError, ssl.SSLError):
            raise ConnectionError("The other end hung up.") from None

    async def send(self, *messages: object) -> None:
        self._writer.write(b"".join(map(encode, messages)))
        await self._writer.drain()

    def close(self) -> None:
        self._writer.close()


class Peer(Generic[Sent, Received]):
    """A connection that carries only the messages of one kind of call."""

    def __init__(self, connection: Connection, expected: type[Received]) -> None:
        self._connection, self._expected, self.close = connection, expected, connection.close

    async def receive(self) -> Received:
        return await self._connection.receive(self._expected)

    async def send(self, *messages: Sent) -> None:
        await self._connection.send(*messages)
