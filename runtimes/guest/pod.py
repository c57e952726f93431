"""The channel in a Kubernetes Pod.

The agent must be PID 1 and outlast any exec, and all that PID 1 prints goes to the Pod's log. So its standard
streams are a connection to a second container, which the workload cannot signal, and which carries them to
and from whichever exec attached last.
"""

import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import NoReturn

# Listened on only until the agent has connected, which is before any workload runs.
_AGENT = ("127.0.0.1", 61999)
ATTACH_FOLDER = "/attach"
_ATTACH = f"{ATTACH_FOLDER}/socket"
ATTACHED = b"attached"
_CHUNK_BYTES = 256 * 1024


def run_agent() -> NoReturn:
    while (connection := socket.socket()).connect_ex(_AGENT):
        connection.close()
        time.sleep(0.02)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with connection, open(os.devnull, "wb") as nothing:
        for target, source in enumerate((connection.fileno(), connection.fileno(), nothing.fileno())):
            os.dup2(source, target)
    # Here, since the other container would only hold it in memory.
    from runtimes.guest.agent import main

    main()


class _Flow:
    """It reads only when it has passed on what it read before."""

    def __init__(self, source: int, target: int) -> None:
        self.source, self.target, self._held = source, target, b""

    def waits_for(self) -> tuple[int, int]:
        return (self.target, select.POLLOUT) if self._held else (self.source, select.POLLIN)

    def move(self) -> None:
        with suppress(BlockingIOError):
            if not self._held:
                self._held = os.read(self.source, _CHUNK_BYTES)
                if not self._held:
                    raise EOFError
            self._held = self._held[os.write(self.target, self._held) :]


def carry() -> None:
    """Ends with the agent. What is on its way when an exec goes is lost, and the channel sends it again."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(_ATTACH)
        door.listen()
        with socket.create_server(_AGENT) as listener:
            agent = listener.accept()[0]
        agent.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        agent.setblocking(False)
        while door.fileno() in _wait({door.fileno(): select.POLLIN, agent.fileno(): select.POLLRDHUP}):
            with door.accept()[0] as attached, suppress(OSError, EOFError):
                _carry_for(attached, agent.fileno(), door.fileno())


def _wait(events: dict[int, int]) -> dict[int, int]:
    poller = select.poll()
    for descriptor, mask in events.items():
        poller.register(descriptor, mask)
    return dict(poller.poll())


def _carry_for(attached: socket.socket, agent: int, door: int) -> None:
    stdio = socket.recv_fds(attached, 1, 2)[1]
    try:
        if len(stdio) != 2:
            return
        for descriptor in stdio:
            os.set_blocking(descriptor, False)
        attached.send(b".")
        flows, enders = (_Flow(stdio[0], agent), _Flow(agent, stdio[1])), (door, attached.fileno())
        while True:
            events = dict.fromkeys(enders, select.POLLIN)
            for descriptor, mask in map(_Flow.waits_for, flows):
                events[descriptor] = events.get(descriptor, 0) | mask
            if not _wait(events).keys().isdisjoint(enders):
                return
            for flow in flows:
                flow.move()
    finally:
        for descriptor in stdio:
            os.close(descriptor)


def attach() -> None:
    """Run by exec: lend its standard streams, and last as long as they are used."""
    with socket.socket(socket.AF_UNIX) as door:
        door.connect(_ATTACH)
        socket.send_fds(door, [b"."], [0, 1])
        if door.recv(1):
            os.write(2, ATTACHED)
            door.recv(1)
