"""Starting and stopping one root process from an unprivileged `stockade up`, through the root helper."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

from console.cli import root_helper
from console.common.children import CODE_FOLDER
from runtimes.base.layout import Layout
from runtimes.base.tools import SetupError, find_tool

HELPER_GONE = "The root process that restarts the node has gone. Run `stockade up` again."


class RootProcess:
    def __init__(self, link: socket.socket, pid: int) -> None:
        self._link = link
        self._status: int | None = None
        self.pid = pid

    def poll(self) -> int | None:
        if self._status is None and select.select([self._link], [], [], 0)[0]:
            report = root_helper.receive(self._link)
            self._status = report["status"] if report else 1
        return self._status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ConnectionError):
                root_helper.send(self._link, signal=number)


class RootLauncher:
    """Asks sudo once, and can then launch `command` any number of times, one at a time."""

    def __init__(self, command: Sequence[str]) -> None:
        sudo = find_tool("sudo")
        if sudo is None:
            raise SetupError("The node needs root, and there is no sudo. Install sudo, or run this as root.")
        # Not in the data folder, whose path may be longer than a socket's address can be.
        with (
            tempfile.TemporaryDirectory(prefix="stockade-", dir="/tmp") as private,
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        ):
            address = os.path.join(private, "helper.sock")
            listener.bind(address)
            listener.listen(1)
            argv = [str(sudo), "--", sys.executable, "-B", "-m", root_helper.__name__, address, *command]
            refused = subprocess.run(argv, cwd=CODE_FOLDER).returncode != 0
            if refused or not select.select([listener], [], [], 0)[0]:
                raise SetupError("sudo did not start the node. Use an account that may use sudo, or root.")
            self._link, _ = listener.accept()
        socket.send_fds(self._link, [b"."], [1, 2])

    def launch(self) -> RootProcess:
        with suppress(ConnectionError):
            # Settings may hold secrets, and any user could read them on sudo's command line.
            root_helper.send(
                self._link, settings=root_helper.settings_in(os.environ), path=os.environ.get("PATH", "")
            )
            if report := root_helper.receive(self._link):
                return RootProcess(self._link, report["pid"])
        raise SetupError(HELPER_GONE)


def run_as_root(command: Sequence[str], layout: Layout) -> int:
    """For a command that changes the store. Returns its exit status."""
    print(f"The store in {layout.images} belongs to root, so this needs sudo.", file=sys.stderr)
    launcher = RootLauncher(command)
    os.environ.update(STOCKADE_DATA=str(layout.data), STOCKADE_IMAGES=str(layout.images))
    process = launcher.launch()
    try:
        while (status := process.poll()) is None:
            time.sleep(0.05)
    finally:
        process.send_signal(signal.SIGTERM)
    return status
