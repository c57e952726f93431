"""QMP, the protocol of QEMU's monitor. A guest may have taken QEMU over, so every answer is bounded."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, Any

from runtimes.base.errors import RuntimeFailure
from runtimes.protocol.wire import short_address

ANSWER_SECONDS = 60
# Long enough to save or load the largest session on a slow disk.
TRANSFER_SECONDS = 600
MAX_LINE_BYTES = 64 * 1024


class Monitor:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._buffer = connection, b""

    async def __call__(self, command: str, file: IO[bytes] | None = None, **arguments: Any) -> dict[str, Any]:
        request = json.dumps({"execute": command, "arguments": arguments}).encode()
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                socket.send_fds(self._connection, [request], [file.fileno()] if file else [])
                while True:
                    answer = json.loads(await self._line())
                    if "return" in answer:
                        return dict(answer["return"])
                    if "error" in answer:
                        raise RuntimeFailure(f"QEMU refused {command}: {answer['error']['desc']:.300}")
        except TimeoutError:
            raise RuntimeFailure(f"QEMU did not answer {command} in {ANSWER_SECONDS} s.") from None
        except OSError as error:
            raise RuntimeFailure("QEMU has ended.") from error
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise RuntimeFailure(f"QEMU's answer to {command} makes no sense.") from error

    async def _line(self) -> bytes:
        # A flood would otherwise keep the loop, and the timeout with it.
        await asyncio.sleep(0)
        while b"\n" not in self._buffer:
            if len(self._buffer) > MAX_LINE_BYTES:
                raise ValueError
            if not (data := await asyncio.get_running_loop().sock_recv(self._connection, MAX_LINE_BYTES)):
                raise ConnectionError
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line

    async def transfer(self, command: str, file: IO[bytes]) -> None:
        """Save the machine with `migrate`, or load it with `migrate-incoming`."""
        await self("migrate-set-parameters", None, **{"max-bandwidth": 2**40})
        await self("getfd", file, fdname="memory")
        await self(command, uri="fd:memory")
        outcome = await self.wait_for_migration()
        if outcome.get("status") != "completed":
            cause = str(outcome.get("error-desc", "QEMU gave no cause."))[:300]
            raise RuntimeFailure("The host's disk is full." if "No space left" in cause else cause)

    async def wait_for_migration(self) -> dict[str, Any]:
        try:
            async with asyncio.timeout(TRANSFER_SECONDS):
                while True:
                    outcome = await self("query-migrate")
                    if outcome.get("status") in ("completed", "failed", "cancelled"):
                        return outcome
                    await asyncio.sleep(0.01)
        except TimeoutError:
            raise RuntimeFailure(f"The memory was not moved in {TRANSFER_SECONDS} s.") from None


def listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    with short_address(path) as address:
        listener.bind(address)
    listener.listen()
    return listener


@asynccontextmanager
async def connected(path: Path) -> AsyncIterator[Monitor]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        try:
            with short_address(path) as address:
                connection.connect(address)
        except OSError as error:
            raise RuntimeFailure("The sandbox is not running.") from error
        monitor = Monitor(connection)
        await monitor("qmp_capabilities")
        yield monitor
