"""How web and the worker talk to the node."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from runtimes.protocol import tls, wire
from runtimes.protocol.wire import Fields, Message, NodeError, Peer

DEFAULT_SECONDS = 60.0
CONNECT_SECONDS = 10.0
_NOT_RUNNING = "The node is not running. Try again, or start `stockade node`."


class NodeUnavailable(NodeError):
    def __init__(self, detail: str = _NOT_RUNNING) -> None:
        super().__init__("node_unavailable", detail)


class NodeSlow(NodeError):
    """The caller stopped waiting. An order goes on without it."""

    def __init__(self) -> None:
        super().__init__("node_slow", "The node did not answer in time. Try again.")


@contextmanager
def _socket_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise NodeSlow from None
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", None) or error.reason
        raise NodeUnavailable(f"TLS with the node failed: {cause}. Check both ends' certificates.") from None
    except OSError:
        raise NodeUnavailable from None


class Call:
    """A call in progress. It never reads ahead, so a thread can begin it and the event loop can go on."""

    def __init__(self, connection: socket.socket | tls.Connection) -> None:
        self._socket = connection

    def send(self, message: Message) -> None:
        try:
            with _socket_errors():
                self._socket.sendall(wire.encode(message))
        except NodeUnavailable:
            # The node may have said why before it hung up.
            self.receive()
            raise

    def receive(self) -> Message:
        kind, length = wire.HEADER.unpack(self._read(wire.HEADER.size))
        return wire.decode(kind, self._read(length))

    def reply(self) -> Fields:
        message = self.receive()
        assert isinstance(message, dict)
        return message

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            with _socket_errors():
                chunk = self._socket.recv(count - len(data))
            if not chunk:
                raise NodeUnavailable
            data += chunk
        return bytes(data)

    async def to_async(self) -> Peer:
        """Hand the call to the running event loop. From then on, close the peer."""
        if isinstance(self._socket, tls.Connection):
            streams = await self._socket.to_streams()
            return Peer(streams, streams)
        connection = socket.socket(fileno=self._socket.detach())
        return Peer(*await asyncio.open_unix_connection(sock=connection))

    def close(self) -> None:
        self._socket.close()

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()


class NodeClient:
    def __init__(self, address: Path | tls.Address) -> None:
        self._address = address

    def _connect(self) -> socket.socket | tls.Connection:
        if isinstance(self._address, tls.Address):
            try:
                return tls.Connection(self._address, CONNECT_SECONDS)
            except TimeoutError:
                raise NodeUnavailable("The node cannot be reached. Try again, or ask the operator.") from None
        connection = socket.socket(socket.AF_UNIX)
        try:
            with wire.short_address(self._address) as address:
                connection.connect(address)
        except OSError:
            connection.close()
            raise
        return connection

    def open(self, name: str, /, *, patience: float = DEFAULT_SECONDS, **arguments: Any) -> Call:
        """Begin a call. `patience` bounds each wait for the node, in seconds."""
        with _socket_errors():
            connection = self._connect()
        try:
            with _socket_errors():
                connection.settimeout(DEFAULT_SECONDS)
                connection.sendall(wire.encode({"call": name, "arguments": arguments}))
                connection.settimeout(max(patience, 0.001))
        except NodeError:
            with suppress(OSError):
                connection.close()
            raise
        return Call(connection)

    def call(self, name: str, /, *, patience: float = DEFAULT_SECONDS, **arguments: Any) -> Fields:
        with self.open(name, patience=patience, **arguments) as call:
            return call.reply()
