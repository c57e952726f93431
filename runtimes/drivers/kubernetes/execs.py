"""Programs run in a Pod by exec. Each message starts with the number of its stream."""

import asyncio
import json
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from runtimes.base.errors import RuntimeFailure
from runtimes.base.waiting import in_background
from runtimes.drivers.kubernetes.api import CALL_SECONDS
from runtimes.guest.pod import ATTACHED

STDIN, STDOUT, STDERR, STATUS = b"\0", b"\1", b"\2", b"\3"
CHUNK_BYTES = 256 * 1024
IDLE_SECONDS = 300
MAX_STDERR_BYTES = 64 * 1024


@dataclass(frozen=True)
class Finished:
    status: int
    stderr: bytes

    def require_success(self, purpose: str) -> bytes:
        if self.status:
            cause = self.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise RuntimeFailure(f"The Pod could not {purpose}: {cause or f'status {self.status}'}.")
        return self.stderr


async def _next(connection: ClientConnection) -> tuple[bytes, bytes]:
    message = await connection.recv(decode=False)
    return message[:1], message[1:]


def _exit_status(body: bytes) -> int:
    status = json.loads(body)
    for cause in status.get("details", {}).get("causes", []):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    if status["status"] != "Success":
        raise RuntimeFailure(f"Kubernetes could not run a program in the Pod: {status.get('message')!s:.300}")
    return 0


async def finish(
    connection: ClientConnection,
    given: Iterable[bytes] = (),
    on_output: Callable[[bytes], object] = lambda _: None,
    max_stderr: int = MAX_STDERR_BYTES,
) -> Finished:
    """The program reads all that it is given before it says much."""
    stderr = bytearray()
    try:
        async with connection:
            with suppress(ConnectionClosed):
                for chunk in given:
                    await asyncio.wait_for(connection.send(STDIN + chunk), IDLE_SECONDS)
            while len(stderr) <= max_stderr:
                stream, data = await asyncio.wait_for(_next(connection), IDLE_SECONDS)
                if stream == STDOUT:
                    on_output(data)
                elif stream == STDERR:
                    stderr += data
                elif data:
                    return Finished(_exit_status(data), bytes(stderr))
    except (ConnectionClosed, TimeoutError) as error:
        raise RuntimeFailure("The connection to the Pod was lost.") from error
    raise RuntimeFailure("A program in the Pod said far more than it may.")


@dataclass
class Attachment:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    _relaying: asyncio.Task[None]

    def close(self) -> None:
        self._relaying.cancel()
        self.writer.transport.abort()


async def attach(connection: ClientConnection) -> Attachment:
    """Takes an exec of `pod.attach`. A pair of sockets gives the node its usual streams and back pressure."""
    try:
        async with asyncio.timeout(CALL_SECONDS):
            # Output that comes before this is from an earlier epoch.
            while (message := await _next(connection)) != (STDERR, ATTACHED):
                if message[0] == STATUS and message[1]:
                    raise RuntimeFailure(
                        f"The sandbox's channel ended with status {_exit_status(message[1])}."
                    )
    except BaseException as error:
        connection.transport.abort()
        if isinstance(error, ConnectionClosed | TimeoutError):
            raise RuntimeFailure("The sandbox's channel did not answer.") from error
        raise
    near, far = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
    return Attachment(*near, in_background(_relay(connection, *far)))


async def _relay(
    connection: ClientConnection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    async def inwards() -> None:
        while data := await reader.read(CHUNK_BYTES):
            with suppress(ConnectionClosed):
                await connection.send(STDIN + data)

    async def outwards() -> None:
        with suppress(ConnectionClosed):
            while (message := await _next(connection))[0] != STATUS or not message[1]:
                if message[0] == STDOUT:
                    writer.write(message[1])
                    await writer.drain()
        # Not a close, which with unread input would reach the node as a reset.
        writer.write_eof()

    try:
        await asyncio.gather(inwards(), outwards(), return_exceptions=True)
    finally:
        connection.transport.abort()
        writer.transport.abort()
