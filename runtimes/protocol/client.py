"""How web and the worker talk to the node."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Generic, Never, Self

from runtimes.protocol import tls, wire
from runtimes.protocol.errors import NodeError, node_unavailable
from runtimes.protocol.messages import Input, Opening, Reply, Request, StreamRequest
from runtimes.protocol.node import OnlyFor
from runtimes.protocol.reuse import IdleConnections, KeepOpen
from runtimes.protocol.wire import Decoded, Peer, Received, Sent

DEFAULT_SECONDS = 60.0
LEAST_CONNECT_SECONDS, CONNECT_SECONDS = 2.0, 10.0

_idle = IdleConnections()


@contextmanager
def _socket_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        # Only the caller stops waiting. An order goes on without it.
        raise NodeError("node_slow", "The node did not answer in time. Try again.") from None
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", None) or error.reason
        raise node_unavailable(f"TLS with the node failed: {cause}. Check both ends' certificates.") from None
    except OSError:
        raise node_unavailable() from None


class Call(Generic[Sent, Received]):
    """A call in progress. It never reads ahead, so a thread can begin it and the event loop can go on."""

    def __init__(self, connection: socket.socket | tls.Connection, expected: type[Received]) -> None:
        self._socket, self._expected = connection, expected

    def send(self, message: Sent) -> None:
        try:
            with _socket_errors():
                self._socket.sendall(wire.encode(message))
        except NodeError as error:
            if error.code == "node_unavailable":
                # The node may have said why before it hung up.
                self.receive()
            raise

    def receive(self) -> Received:
        return self._receive(self._expected)

    def _receive(self, expected: type[Decoded]) -> Decoded:
        kind, length = wire.HEADER.unpack(self._read(wire.HEADER.size))
        return wire.decode(kind, self._read(length), expected)

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            with _socket_errors():
                chunk = self._socket.recv(count - len(data))
            if not chunk:
                raise node_unavailable()
            data += chunk
        return bytes(data)

    async def to_async(self) -> Peer[Sent, Received]:
        """Hand the call to the running event loop. From then on, close the peer."""
        if isinstance(self._socket, tls.Connection):
            streams = await self._socket.to_streams()
            return Peer(wire.Connection(streams, streams), self._expected)
        connection = socket.socket(fileno=self._socket.detach())
        return Peer(wire.Connection(*await asyncio.open_unix_connection(sock=connection)), self._expected)

    def interrupt(self) -> None:
        """From another thread: hang up, so that `receive` fails at once."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()


# Its bytes, and then None.
Download = Call[Never, bytes | None]


class NodeClient:
    """Each method raises NodeError. `timeout` bounds each wait for the node, in seconds."""

    def __init__(self, address: Path | tls.Address, only: OnlyFor | None = None) -> None:
        self._address, self._preface = address, wire.encode(only) if only else b""
        self._key = (address, self._preface)

    def _connect(self, timeout: float) -> socket.socket | tls.Connection:
        if isinstance(self._address, tls.Address):
            try:
                return tls.Connection(
                    self._address, min(max(timeout, LEAST_CONNECT_SECONDS), CONNECT_SECONDS)
                )
            except TimeoutError:
                raise node_unavailable(
                    "The node cannot be reached. Try again, or ask the operator."
                ) from None
        connection = socket.socket(socket.AF_UNIX)
        try:
            with wire.short_address(self._address) as address:
                connection.connect(address)
        except OSError:
            connection.close()
            raise
        return connection

    def _send(
        self, request: Request[Reply], timeout: float, *, reuse: bool = False
    ) -> socket.socket | tls.Connection:
        reuse, encoded = reuse and isinstance(self._address, tls.Address), wire.encode(request)
        connection: socket.socket | tls.Connection | None = _idle.take(self._key) if reuse else None
        if connection is None:
            encoded = self._preface + (wire.encode(KeepOpen()) if reuse else b"") + encoded
            with _socket_errors():
                connection = self._connect(timeout)
        try:
            with _socket_errors():
                connection.settimeout(DEFAULT_SECONDS)
                connection.sendall(encoded)
                connection.settimeout(max(timeout, 0.001))
        except NodeError:
            with suppress(OSError):
                connection.close()
            raise
        return connection

    def start(self, request: Request[Reply], timeout: float = DEFAULT_SECONDS) -> Call[Never, Reply]:
        """Send a request, and leave its reply to be received."""
        return Call(self._send(request, timeout), request.reply_type())

    def call(self, request: Request[Reply], timeout: float = DEFAULT_SECONDS) -> Reply:
        connection = self._send(request, timeout, reuse=True)
        with ExitStack() as closing:
            reply = closing.enter_context(Call(connection, request.reply_type())).receive()
            if isinstance(connection, tls.Connection):
                closing.pop_all()
                _idle.put(self._key, connection)
        return reply

    def open(
        self, request: StreamRequest[Opening, Input, Reply], timeout: float = DEFAULT_SECONDS
    ) -> tuple[Opening, Call[Input, Reply]]:
        call: Call[Input, Reply] = Call(self._send(request, timeout), request.reply_type())
        try:
            return call._receive(request.opening_type()), call
        except BaseException:
            call.close()
            raise
