"""A process that freezes the sandboxes when the node's lease ends and the node itself is dead or hung.

Sandboxes outlive the node's process, and would otherwise run on while their sessions start elsewhere.
"""

import asyncio
import fcntl
import logging
import os
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from runtimes import drivers
from runtimes.base.errors import RuntimeFailure
from runtimes.base.layout import Layout
from runtimes.drivers.contract import Runtime
from runtimes.node.deadlines import with_deadlines
from runtimes.node.leases import clock
from runtimes.protocol.client import NodeClient
from runtimes.protocol.errors import NodeError
from runtimes.protocol.node import GetProcessInfo
from runtimes.protocol.records import LIVE_PHASES, Record

# The end of the lease, by the node's clock. The watchdog keeps it locked while it freezes.
LEASE_FILE = "lease"
LOCK_FILE = "watchdog.lock"
# Together they are well within the console's margin.
CHECK_SECONDS, ANSWER_SECONDS = 0.5, 1

_END = struct.Struct("d")
log = logging.getLogger(__name__)


def _lease_end(layout: Layout) -> float | None:
    try:
        return _END.unpack((layout.node / LEASE_FILE).read_bytes())[0]
    except (FileNotFoundError, struct.error):
        return None


def lease_has_ended(layout: Layout) -> bool:
    """False for a node that has never had one."""
    return (end := _lease_end(layout)) is not None and end <= clock()


class Watchdog:
    """The node's side."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._until, self._extending = layout, 0.0, asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    async def extend(self, until: float) -> None:
        """Before any sandbox runs under that lease. It waits out a freeze, which could undo a thaw."""
        async with self._extending:
            if until > self._until:
                try:
                    await asyncio.to_thread(self._write_and_start, until)
                except OSError as error:
                    log.error("Sandboxes will not be frozen if the node fails: %s", error)
                self._until = until

    def _write_and_start(self, until: float) -> None:
        # In place, which works on a full disk too.
        with open(os.open(self._layout.node / LEASE_FILE, os.O_WRONLY | os.O_CREAT, 0o600), "wb", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(_END.pack(until))
        if self._process and self._process.poll() is None:
            return
        # An earlier run's may still be watching.
        with open(self._layout.node / LOCK_FILE, "w") as lock, suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._process = subprocess.Popen(
                [sys.executable, "-PBm", __name__, self._layout.node, self._layout.images],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

    def dismiss(self) -> None:
        """For a node that leaves no sandbox behind."""
        (self._layout.node / LEASE_FILE).unlink(missing_ok=True)


def _node_answers(layout: Layout) -> bool:
    try:
        NodeClient(layout.node_socket).call(GetProcessInfo(), ANSWER_SECONDS)
    except NodeError:
        return False
    return True


async def _freeze_all(layout: Layout, runtimes: dict[str, Runtime]) -> None:
    async def freeze(folder: Path) -> None:
        # A failure is logged by the driver's wrapper.
        with suppress(RuntimeFailure, ValueError):
            record = Record.load(folder)
            if record.phase in LIVE_PHASES and record.spec and (runtime := runtimes.get(record.spec.driver)):
                await runtime.freeze(folder.name)

    await asyncio.gather(*map(freeze, (layout.node / "sessions").iterdir()))


def watch(layout: Layout) -> None:
    """Until it has frozen them, or is dismissed. The node starts another with its next lease."""
    names = [name for name in drivers.enabled() if drivers.DRIVERS[name].can_freeze]
    runtimes = {name: with_deadlines(drivers.host_of(name).prepare(layout, log.info)) for name in names}
    while (end := _lease_end(layout)) is not None:
        # A node that answers freezes them itself, and knows which are being saved.
        if end <= clock() and not _node_answers(layout):
            with open(layout.node / LEASE_FILE) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if lease_has_ended(layout):
                    log.warning("The node's lease has ended and it does not answer. Freezing its sandboxes")
                    asyncio.run(_freeze_all(layout, runtimes))
                    return
        time.sleep(CHECK_SECONDS)


if __name__ == "__main__":
    watch(Layout(Path(sys.argv[1]).parent, Path(sys.argv[2])))
