"""The channel to a sandbox: two named pipes, which a restarted node can open again."""

import asyncio
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from runtimes.base import syscalls
from runtimes.base.errors import RuntimeFailure
from runtimes.channel.flow import WINDOW_BYTES


@contextmanager
def guest_ends(folder: Path) -> Iterator[tuple[int, int]]:
    """Make the pipes. The guest holds both ends of each, so what it writes waits while the node is away."""
    ends = []
    try:
        for name in ("to-guest", "from-guest"):
            os.mkfifo(folder / name, 0o600)
            ends.append(os.open(folder / name, os.O_RDWR))
            with suppress(PermissionError):
                fcntl.fcntl(ends[-1], syscalls.F_SETPIPE_SZ, WINDOW_BYTES // 2)
        yield ends[0], ends[1]
    finally:
        for end in ends:
            os.close(end)


@dataclass
class Fifos:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    _reading: asyncio.ReadTransport

    def close(self) -> None:
        self._reading.close()
        if not self.writer.is_closing():
            self.writer.transport.abort()


async def connect(folder: Path) -> Fifos:
    try:
        outgoing = os.open(folder / "to-guest", os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        raise RuntimeFailure("The sandbox is not running.") from error
    incoming = os.open(folder / "from-guest", os.O_RDONLY | os.O_NONBLOCK)
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    reading, _ = await loop.connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(incoming, "rb", 0)
    )
    writing, protocol = await loop.connect_write_pipe(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), os.fdopen(outgoing, "wb", 0)
    )
    return Fifos(reader, asyncio.StreamWriter(writing, protocol, None, loop), reading)
