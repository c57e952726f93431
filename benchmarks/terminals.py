"""Terminal echo latency and output throughput over the websocket."""

import json
from collections.abc import Callable
from functools import partial

from websockets.sync.client import ClientConnection

from benchmarks import peers
from benchmarks.environment import Environment, Rows, peer
from benchmarks.sampling import PeerUnavailable, Series, Target, interleave, row

ECHOING = "stty raw -echo; echo ready; exec cat"
LINES = 3_000_000
_FLOODING = "stty -echo; echo ready; while read -r mark; do seq {}; echo $mark-done; done"
_DRAIN = """
import os, pty
pid, master = pty.fork()
if not pid:
    os.execlp("seq", "seq", "{}")
try:
    while os.read(master, 65536):
        pass
except OSError:
    pass
"""


class Viewer:
    def __init__(self, socket: ClientConnection) -> None:
        self._socket, self._marks, self._unacknowledged = socket, 0, 0
        self._read_until(b"ready")

    def send(self, keys: str) -> None:
        self._socket.send(keys.encode())

    def receive(self) -> bytes:
        frame = self._socket.recv(120)
        if not isinstance(frame, bytes):
            return b""
        # In batches, as the page does.
        self._unacknowledged += len(frame)
        if self._unacknowledged > 16 * 1024:
            self._socket.send(json.dumps({"type": "ack", "bytes": self._unacknowledged}))
            self._unacknowledged = 0
        return frame

    def _read_until(self, text: bytes) -> None:
        seen = b""
        while text not in seen:
            seen = seen[-len(text) :] + self.receive()

    def echo(self) -> None:
        self.send("x")
        self._read_until(b"x")

    def flood(self) -> None:
        self._marks += 1
        self.send(f"{self._marks}\n")
        self._read_until(b"%d-done" % self._marks)


class Terminado(Viewer):
    def send(self, keys: str) -> None:
        self._socket.send(json.dumps(["stdin", keys]))

    def receive(self) -> bytes:
        kind, content = json.loads(self._socket.recv(120))
        return str(content).encode() if kind == "stdout" else b""


def _own_and_peer(
    env: Environment, name: str, command: str, act: Callable[[Viewer], None]
) -> tuple[str, Series, Series | PeerUnavailable]:
    session = env.api.session()
    own = Viewer(env.cleanup.enter_context(env.api.viewer(session, command)))
    other = peer(lambda: Series("terminado", partial(act, Terminado(peers.terminado(env.cleanup, command)))))
    env.installation.wait_for_spares()
    return session, Series(name, partial(act, own)), other


def echo(env: Environment) -> Rows:
    _, own, other = _own_and_peer(env, "Keystroke echo", ECHOING, Viewer.echo)
    interleave(env.count(2000), own, other)
    return [row(own, other, Target("ratio", 2.5))]


def flood(env: Environment) -> Rows:
    lines = env.count(LINES)
    session, own, other = _own_and_peer(
        env, f"`seq {lines}` to a viewer", _FLOODING.format(lines), Viewer.flood
    )
    drain = partial(env.api.run, session, argv=["python3", "-IS", "-c", _DRAIN.format(lines)])
    floor = Series("The guest's own PTY", drain)
    interleave(env.count(4), own, other, floor)
    return [row(own, other, Target("ratio", 2)), row(own, floor, Target("ratio", 1.3))]
