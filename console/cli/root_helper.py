"""The root half of `stockade up` for an ordinary user: `root_helper SOCKET COMMAND...`.

It runs the one command that sudo approved, whenever `up` asks, and ends with `up`. Without it, sudo would
want a password again at each restart, and would hand the terminal's Ctrl-C to the node.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from console.common.children import spawn

MAX_MESSAGE_BYTES = 128 * 1024
POLL_SECONDS = 0.2
STOP_SECONDS = 30
PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")


def send(link: socket.socket, **message: Any) -> None:
    link.send(json.dumps(message).encode())


def receive(link: socket.socket) -> dict[str, Any] | None:
    """The next message, or None once the other side has gone."""
    with suppress(ConnectionError):
        if data := link.recv(MAX_MESSAGE_BYTES):
            return json.loads(data)
    return None


def settings_in(environment: Mapping[str, str]) -> dict[str, str]:
    """The part of the user's environment that root's process gets."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith("STOCKADE_") or name.lower() in PROXY_VARIABLES
    }


def serve_requests(link: socket.socket, command: Sequence[str]) -> None:
    child: subprocess.Popen[bytes] | None = None
    try:
        while True:
            if child and child.poll() is not None:
                send(link, status=child.returncode)
                child = None
            if not select.select([link], [], [], POLL_SECONDS)[0]:
                continue
            request = receive(link)
            if request is None:
                return
            if "settings" in request and child is None:
                child = spawn(command, _environment(request["settings"], request["path"]))
                send(link, pid=child.pid)
            elif child and request.get("signal") in (signal.SIGTERM, signal.SIGKILL):
                child.send_signal(request["signal"])
    finally:
        if child:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(STOP_SECONDS)
            child.kill()


def _environment(settings: Mapping[str, str], user_path: str) -> dict[str, str]:
    # The user's folders come last: they can supply a runsc, but not replace the system's programs.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), user_path])
    # Bytecode written by root would stop the user from removing their own checkout.
    return os.environ | settings_in(settings) | {"PATH": path, "PYTHONDONTWRITEBYTECODE": "1"}


def main(address: str, *command: str) -> None:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect(address)
    # sudo hangs up its own terminal as soon as the parent exits.
    signal.signal(signal.SIGHUP, lambda *_: None)
    if os.fork():
        os._exit(0)
    os.setsid()
    _, outputs, _, _ = socket.recv_fds(link, 1, 2)
    if len(outputs) != 2:
        return
    for target, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    with suppress(ConnectionError):
        serve_requests(link, command)


if __name__ == "__main__":
    main(*sys.argv[1:])
