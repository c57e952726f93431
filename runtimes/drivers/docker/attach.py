"""The channel to a container: its standard streams, through the engine.

What the agent writes while nobody is attached is lost, and the channel sends it again. The `docker` package's
attach is not used: it blocks, and may swallow the first bytes along with the reply's headers.
"""

import asyncio
from dataclasses import dataclass

from runtimes.base.errors import RuntimeFailure
from runtimes.drivers.docker.address import Address
from runtimes.drivers.docker.engine import CALL_SECONDS

MAX_REPLY_BYTES = 64 * 1024
_HEADER_BYTES, _STDOUT = 8, 1


class Demultiplexer(asyncio.StreamReaderProtocol):
    """Takes the HTTP reply, and then pieces that each have a header: a stream's number and a length."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        super().__init__(reader)
        self.status: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._buffer = b""
        self._remaining, self._is_stdout = 0, False

    def data_received(self, data: bytes) -> None:
        data, self._buffer, at = self._buffer + data, b"", 0
        if not self.status.done():
            reply, whole, data = data.partition(b"\r\n\r\n")
            if not whole and len(reply) < MAX_REPLY_BYTES:
                self._buffer = reply
                return
            self.status.set_result(reply.partition(b"\r\n")[0].decode(errors="replace")[:100])
        while at < len(data):
            if self._remaining:
                piece = data[at : at + self._remaining]
                at, self._remaining = at + len(piece), self._remaining - len(piece)
                if self._is_stdout:
                    super().data_received(piece)
            elif len(data) - at < _HEADER_BYTES:
                self._buffer = data[at:]
                return
            else:
                self._is_stdout, self._remaining = (
                    data[at] == _STDOUT,
                    int.from_bytes(data[at + 4 : at + 8], "big"),
                )
                at += _HEADER_BYTES

    def eof_received(self) -> bool:
        super().eof_received()
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.status.done():
            self.status.set_result("it hung up")
        # A reset is how a container with unread input ends, and no fault of the agent's.
        super().connection_lost(None)


@dataclass
class Attachment:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def close(self) -> None:
        if not self.writer.is_closing():
            self.writer.transport.abort()


async def connect(address: Address, version: str, container: str) -> Attachment:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    protocol, transport = Demultiplexer(reader), None
    request = (
        f"POST /v{version}/containers/{container}/attach?stream=1&stdin=1&stdout=1 HTTP/1.1\r\n"
        "Host: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\nContent-Length: 0\r\n\r\n"
    )
    try:
        async with asyncio.timeout(CALL_SECONDS):
            if address.socket_path:
                transport, _ = await loop.create_unix_connection(lambda: protocol, address.socket_path)
            else:
                context = await asyncio.to_thread(address.ssl_context)
                transport, _ = await loop.create_connection(
                    lambda: protocol, *address.host_and_port, ssl=context
                )
            transport.write(request.encode())
            status = await protocol.status
        if status.split()[1:2] != ["101"]:
            raise ConnectionError(status)
    except BaseException as error:
        if transport:
            transport.abort()
        if isinstance(error, OSError):
            raise RuntimeFailure(f"The Docker engine did not attach to the sandbox: {error!r}") from error
        raise
    return Attachment(reader, asyncio.StreamWriter(transport, protocol, reader, loop))
