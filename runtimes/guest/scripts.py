"""A script that is too long for a frame or an argument. It comes ahead of its command, which sources it."""

import itertools
import os
from contextlib import suppress

from runtimes.guest.accounts import account_named
from runtimes.guest.boot import RUN_FOLDER
from runtimes.guest.loop import loop
from runtimes.guest.streams import Stream

# The folder has 32 MiB, and persistent shells need room there too.
MAX_UNREAD_BYTES = 16 * 1024 * 1024
ROOM_CHECK_SECONDS = 0.05
_PREFIX = "script-"

# Not the stream's id, which the next connection may use again.
_numbers = itertools.count(1)
_unclaimed: dict[int, str] = {}


def claim(script_id: int) -> str:
    """The script's path. The caller must `remove` it."""
    return _unclaimed.pop(script_id)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _unread_bytes() -> int:
    with os.scandir(RUN_FOLDER) as entries:
        return sum(entry.stat().st_size for entry in entries if entry.name.startswith(_PREFIX))


class Script(Stream):
    _fd = -1
    _number = 0

    def start(self) -> None:
        account, self._number = account_named(self.request["user"]), next(_numbers)
        path = f"{RUN_FOLDER}/{_PREFIX}{self._number}"
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        _unclaimed[self._number] = path
        os.fchown(self._fd, account.uid, account.uid)
        # It truncates itself as it starts. Only bash reads all of a file before it runs any.
        # It is on the script's first line, so that errors give the script's own line numbers.
        self._write(f"case ${{BASH_VERSION-}} in ?*) \\builtin : >|{path};; esac; ".encode())

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._fd, rest) :]

    def on_input(self, data: bytes) -> None:
        self._write(data)
        self.consumed(len(data))

    def on_input_end(self) -> None:
        self._write(b"\n")
        self._confirm()

    def _confirm(self) -> None:
        """The host sends the next only after this, so holding it back keeps the folder from filling."""
        if self._fd < 0:
            return
        if _unread_bytes() > MAX_UNREAD_BYTES:
            loop.later(ROOM_CHECK_SECONDS, lambda: self.attempt(self._confirm))
        else:
            self.tell(script_id=self._number)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
        if self._number in _unclaimed:
            remove(claim(self._number))
