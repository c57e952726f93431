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
        self.source, self.target, self._buffer = source, target, b""

    def waits_for(self) -> tuple[int, int]:
        return (self.target, select.POLLOUT) if self._buffer else (self.source, select.POLLIN)

    def move(self) -> None:
        with suppress(BlockingIOError):
            if not self._buffer:
                self._buffer = os.read(self.source, _CHUNK_BYTES)
                if not self._buffer:
                    raise EOFError
            self._buffer = self._buffer[os.write(self.target, self._buffer) :]


def carry() -> None:
    """Ends with the agent. What is on its way when an exec goes is lost, and the channel sends it again."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with socket.socket(socket.AF_UNIX) as control:
        control.bind(_ATTACH)
        control.listen()
        with socket.create_server(_AGENT) as listener:
            agent = listener.accept()[0]
        agent.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        agent.setblocking(False)
        while control.fileno() in _wait({control.fileno(): select.POLLIN, agent.fileno(): select.POLLRDHUP}):
            with control.accept()[0] as attached, suppress(OSError, EOFError):
                _relay_for(attached, agent.fileno(), control.fileno())


def _wait(events: dict[int, int]) -> dict[int, int]:
    poller = select.poll()
    for descriptor, mask in events.items():
        poller.register(descriptor, mask)
    return dict(poller.poll())


def _relay_for(attached: socket.socket, agent: int, control: int) -> None:
    stdio = socket.recv_fds(attached, 1, 2)[1]
    try:
        if len(stdio) != 2:
            return
        for descriptor in stdio:
            os.set_blocking(descriptor, False)
        attached.send(b".")
        flows, interrupts = (_Flow(stdio[0], agent), _Flow(agent, stdio[1])), (control, attached.fileno())
        while True:
            events = dict.fromkeys(interrupts, select.POLLIN)
            for descriptor, mask in map(_Flow.waits_for, flows):
                events[descriptor] = events.get(descriptor, 0) | mask
            if not _wait(events).keys().isdisjoint(interrupts):
                return
            for flow in flows:
                flow.move()
    finally:
        for descriptor in stdio:
            os.close(descriptor)


def attach() -> None:
    """Run by exec. Passes its standard streams to `carry`, and exits when they are no longer used."""
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(_ATTACH)
        socket.send_fds(control, [b"."], [0, 1])
        if control.recv(1):
            os.write(2, ATTACHED)
            control.recv(1)
