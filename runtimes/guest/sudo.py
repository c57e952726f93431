"""Runs a program as root for the `sudo` shim, on the caller's own descriptors. gVisor ignores setuid bits."""

import json
import os
import signal
import socket
from contextlib import suppress

from runtimes.guest import processes
from runtimes.guest.accounts import account_named
from runtimes.guest.boot import RUN_FOLDER, install_sudo_shim
from runtimes.guest.loop import loop
from runtimes.guest.streams import Message, Refused

MAX_REQUEST_BYTES = 4 * 1024 * 1024


def serve() -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{RUN_FOLDER}/sudo")
    os.chmod(f"{RUN_FOLDER}/sudo", 0o666)
    listener.listen(64)
    listener.setblocking(False)
    loop.readers[listener.fileno()] = lambda: Caller(listener.accept()[0])
    install_sudo_shim()


class Caller:
    """One shim. It sends a line with its request, then a line for each signal to pass on."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._buffer = b""
        self._fds: list[int] = []
        self._pid = 0
        loop.readers[connection.fileno()] = self._read

    def _read(self) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(self._connection, 65536, 3)
            for fd in fds:
                # Otherwise every later command would inherit it.
                os.set_inheritable(fd, False)
            self._fds += fds
            if not data or len(self._buffer) > MAX_REQUEST_BYTES:
                raise ConnectionError
            *lines, self._buffer = (self._buffer + data).split(b"\n")
            for line in lines:
                self._handle(json.loads(line))
        except BlockingIOError:
            return
        except (Refused, OSError, ValueError, LookupError, TypeError) as error:
            processes.send_signal([-self._pid] if self._pid else [], signal.SIGHUP)
            self._answer(error=str(error))

    def _handle(self, request: Message) -> None:
        if self._pid:
            processes.send_signal([-self._pid], request["signal"])
            return
        account = account_named(request["user"])
        stdin, stdout, stderr = self._fds
        self._pid = processes.spawn(
            request["argv"],
            account=account,
            cwd=request["cwd"] or account.home,
            env=request["env"] | account.environment() | request["assignments"],
            stdio=(stdin, stdout, stderr),
            mark=request["mark"],
            on_exit=lambda exit_code: self._answer(exit_code=exit_code),
        )
        self._drop_descriptors()

    def _drop_descriptors(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def _answer(self, **answer: object) -> None:
        self._drop_descriptors()
        if loop.readers.pop(self._connection.fileno(), None):
            with suppress(OSError):
                self._connection.send(json.dumps(answer).encode())
            self._connection.close()
