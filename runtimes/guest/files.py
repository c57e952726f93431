"""Reading and writing files, inside the sandbox and with a user's rights, so a link leads nowhere else."""

import errno
import os
import stat
from contextlib import suppress

from runtimes.channel.flow import OUTPUT
from runtimes.channel.frames import CHUNK_BYTES, MAX_PAYLOAD_BYTES
from runtimes.guest import drafts, replaced
from runtimes.guest.accounts import acting_for
from runtimes.guest.streams import Refused, Stream


def _require_regular(mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise Refused("not_a_file", "It is not a regular file.")


class ReadFile(Stream):
    _fd = -1

    def start(self) -> None:
        with acting_for(self.request):
            _require_regular(os.stat(self.request["path"]).st_mode)
            # Without O_NONBLOCK, a FIFO swapped in just now would stop the agent for good.
            self._fd = os.open(self.request["path"], os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        size = os.fstat(self._fd).st_size
        self._position = self.request.get("offset", 0)
        # Stop at the size that it has now, or a growing log would never end. Files in /proc claim none.
        self._end = self._position + self.request.get("length", size or MAX_PAYLOAD_BYTES)
        self.tell(size=size)
        self.on_credit[OUTPUT] = self._send_more
        self._send_more()

    def _send_more(self) -> None:
        while self.result is None and (room := self.outflow(OUTPUT).room):
            wanted = min(room, CHUNK_BYTES, self._end - self._position)
            if data := os.pread(self._fd, wanted, self._position):
                self._position += len(data)
                self.send(OUTPUT, data)
            else:
                self.finish()

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


class WriteFile(Stream):
    """Writes beside the target and renames at the end, so a broken upload leaves the old file."""

    _fd = -1
    _unsynced = 0

    def start(self) -> None:
        with acting_for(self.request):
            self._path = os.path.realpath(self.request["path"])
            mode, self._replaces = 0o644, False
            with suppress(FileNotFoundError):
                mode, self._replaces = os.stat(self._path).st_mode, True
                _require_regular(mode)
            folder = os.path.dirname(self._path)
            os.makedirs(folder, exist_ok=True)
            self._draft, self._fd = drafts.create(folder, replaces=self._replaces)
            attributes = self.request.get("attributes", {})
            drafts.set_attributes(self._fd, {name: value.encode() for name, value in attributes.items()})
            if (executable := self.request.get("executable")) is not None:
                mode = mode | (mode & 0o444) >> 2 if executable else mode & ~0o111
            os.fchmod(self._fd, mode & 0o777)
        self.tell(started=True)

    def on_input(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._fd, rest) :]
        self._unsynced += len(data)
        if self._unsynced >= drafts.SYNC_EVERY_BYTES:
            os.fsync(self._fd)
            self._unsynced = 0
        self.consumed(len(data))

    def on_input_end(self) -> None:
        os.fsync(self._fd)
        held = replaced.held_paths() if self._replaces else ()
        with acting_for(self.request):
            replaced.rename_over(self._draft, self._path, held)
        drafts.sync_directory(os.path.dirname(self._path))
        self.close()
        self.finish()

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
            with acting_for(self.request):
                drafts.erase(self._draft)
