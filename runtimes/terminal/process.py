"""The node's handle on one emulator's process, which may crash, hang or lie."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack

from runtimes.base import python_child
from runtimes.base.sizes import MIB
from runtimes.terminal.messages import HEADER, Question, Step

TIMEOUT_SECONDS = 10
MAX_ANSWER_BYTES = 8 * MIB


class _ForkServer:
    """See runtimes.terminal.fork_server. It exits when the node does."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "runtimes.terminal.fork_server"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                # The node's own environment may hold secrets.
                env=python_child.environment(),
                start_new_session=True,
            )


_server: _ForkServer | None = None
# More at once could overflow the server's socket.
_starts = asyncio.Semaphore(32)


def _running_server() -> _ForkServer:
    global _server
    if _server and _server.process.poll() is not None:
        _server.socket.close()
        _server = None
    _server = _server or _ForkServer()
    return _server


class EmulatorProcess:
    """Every failure is an OSError or an EOFError. After one, or a cancellation, call `kill`."""

    def __init__(self) -> None:
        self._cleanup = ExitStack()

    async def start(self) -> None:
        async with _starts:
            server = _running_server()
            ours, theirs = socket.socketpair()
            with theirs:
                self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
                self._cleanup.callback(self._writer.transport.abort)
                watched, kill_pipe = os.pipe()
                self._cleanup.callback(os.close, kill_pipe)
                try:
                    socket.send_fds(server.socket, [b"\0"], [theirs.fileno(), watched])
                finally:
                    os.close(watched)
            try:
                refusal, _ = await self._receive()
            except TimeoutError:
                server.process.kill()
                raise
            if refusal:
                raise OSError(f"it cannot be confined: {refusal.decode()}")

    async def ask(self, steps: list[Step], question: Question) -> tuple[bytes, float]:
        """Returns the untrusted answer, and the seconds of CPU that the steps are said to have taken."""
        self._writer.write(pickle.dumps((steps, question)))
        return await self._receive()

    def kill(self) -> None:
        self._cleanup.close()

    async def _receive(self) -> tuple[bytes, float]:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            length, microseconds = HEADER.unpack(await self._reader.readexactly(HEADER.size))
            if length > MAX_ANSWER_BYTES:
                raise OSError(f"it announced an answer of {length} bytes")
            return await self._reader.readexactly(length), min(microseconds / 1e6, TIMEOUT_SECONDS)
