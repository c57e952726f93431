"""Two-way byte streams, with or without TLS."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

Outcome = TypeVar("Outcome")

READ_BYTES = 256 * 1024


class Pipe(Protocol):
    """Failures are OSError, of which ssl.SSLError is one."""

    async def read(self) -> bytes:
        """The next bytes, or none at the end. Safe to cancel."""

    async def write(self, data: bytes) -> None: ...

    async def write_eof(self) -> None: ...

    def close(self) -> None: ...


class SocketPipe:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        # So that `write` returns only once all is with the kernel, and `close` can cut nothing off.
        writer.transport.set_write_buffer_limits(0)

    async def read(self) -> bytes:
        return await self._reader.read(READ_BYTES)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    async def write_eof(self) -> None:
        self._writer.write_eof()

    def close(self) -> None:
        self._writer.transport.abort()


class PrefixedPipe:
    """A pipe with bytes put back that were read too early."""

    def __init__(self, pipe: Pipe, prefix: bytes) -> None:
        self._pipe, self._prefix = pipe, prefix

    async def read(self) -> bytes:
        prefix, self._prefix = self._prefix, b""
        return prefix or await self._pipe.read()

    async def write(self, data: bytes) -> None:
        await self._pipe.write(data)

    async def write_eof(self) -> None:
        await self._pipe.write_eof()

    def close(self) -> None:
        self._pipe.close()


class TlsPipe:
    """TLS over any pipe. asyncio's own needs a socket, and the sandbox's side of a connection has none."""

    def __init__(self, pipe: Pipe, context: ssl.SSLContext, *, server_name: str | None = None) -> None:
        """With a `server_name` this is the client, and without one the server."""
        self._pipe = pipe
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self._writing = asyncio.Lock()

    async def handshake(self) -> "TlsPipe":
        await self._retry(self._tls.do_handshake)
        await self._flush()
        return self

    @property
    def http2(self) -> bool:
        return self._tls.selected_alpn_protocol() == "h2"

    async def read(self) -> bytes:
        # Many servers just close. HTTP's own framing shows whether a body was whole.
        with suppress(ssl.SSLEOFError, ssl.SSLZeroReturnError):
            records = [await self._retry(lambda: self._tls.read(READ_BYTES))]
            # A read gives one record of 16 KiB, and passing them on one by one would be slow.
            with suppress(ssl.SSLWantReadError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
                while records[-1] and self._incoming.pending:
                    records.append(self._tls.read(READ_BYTES))
            return b"".join(records)
        return b""

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def write_eof(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()
        await self._pipe.write_eof()

    def close(self) -> None:
        self._pipe.close()

    async def _retry(self, step: Callable[[], Outcome]) -> Outcome:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                # Not behind a writer that waits for its peer, which may be waiting for us to read.
                if not self._writing.locked():
                    await self._flush()
                if data := await self._pipe.read():
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()

    async def _flush(self) -> None:
        async with self._writing:
            while data := self._outgoing.read():
                await self._pipe.write(data)


async def pump(source: Pipe, target: Pipe) -> None:
    while data := await source.read():
        await target.write(data)
    await target.write_eof()
