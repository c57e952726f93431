"""File calls. They act inside the sandbox with its user's rights, so a link can lead nowhere else."""

import errno
import heapq
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from runtimes.channel.flow import OUTPUT
from runtimes.channel.frames import CHUNK_BYTES, MAX_PAYLOAD_BYTES, pack
from runtimes.guest.accounts import USER, acting_as
from runtimes.guest.loop import loop
from runtimes.guest.streams import Message, Refused, Stream

# One flush of a whole large file would stall the session's terminals for seconds.
SYNC_EVERY_BYTES = 16 * 1024 * 1024
REMOVALS_PER_TURN = 100


def _require_regular(mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise Refused("not_a_file", "It is not a regular file.")


class ReadFile(Stream):
    _fd = -1

    def start(self) -> None:
        with acting_as(USER):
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
        with acting_as(USER):
            self._path = os.path.realpath(self.request["path"])
            mode = 0o644
            with suppress(FileNotFoundError):
                mode = os.stat(self._path).st_mode
                _require_regular(mode)
            folder = os.path.dirname(self._path)
            os.makedirs(folder, exist_ok=True)
            self._draft = os.path.join(folder, f".stockade-upload-{os.urandom(6).hex()}")
            self._fd = os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            os.fchmod(self._fd, mode & 0o777)
        self.tell(started=True)

    def on_input(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._fd, rest) :]
        self._unsynced += len(data)
        if self._unsynced >= SYNC_EVERY_BYTES:
            os.fsync(self._fd)
            self._unsynced = 0
        self.consumed(len(data))

    def on_input_end(self) -> None:
        os.fsync(self._fd)
        with acting_as(USER):
            os.rename(self._draft, self._path)
        folder = os.open(os.path.dirname(self._path), os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        self.finish()

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
            with acting_as(USER), suppress(OSError):
                os.unlink(self._draft)


def _describe(folder: str, name: bytes) -> Message:
    path = os.path.join(os.fsencode(folder), name)
    status = os.lstat(path)
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
    kind = kinds.get(stat.S_IFMT(status.st_mode), "other")
    return {
        "name": name.decode(errors="backslashreplace"),
        "type": kind,
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "modified": status.st_mtime,
        "target": os.readlink(path).decode(errors="backslashreplace") if kind == "symlink" else None,
    }


class ListDirectory(Stream):
    """One page of names in byte order. `after` and `next` are names in hex, since any byte may be in one."""

    def start(self) -> None:
        folder, limit = self.request["path"], self.request["limit"]
        after = bytes.fromhex(self.request["after"])
        entries, size, last = [], 0, None
        with acting_as(USER):
            with os.scandir(os.fsencode(folder)) as found:
                names = heapq.nsmallest(limit + 1, (entry.name for entry in found if entry.name > after))
            for last in names[:limit]:
                with suppress(FileNotFoundError):
                    entries.append(_describe(folder, last))
                    size += len(pack(entries[-1]))
                if size > MAX_PAYLOAD_BYTES * 3 // 4:
                    break
        self.finish(entries=entries, next=last.hex() if last and last != names[-1] else None)


class Remove(Stream):
    def start(self) -> None:
        self._steps = self._remove(self.request["path"])
        self._remove_some()

    def _remove(self, path: str) -> Iterator[bool]:
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
        else:
            for name in os.listdir(path) if self.request["recursive"] else []:
                yield from self._remove(os.path.join(path, name))
            os.rmdir(path)
        yield True

    def _remove_some(self) -> None:
        with acting_as(USER):
            removed = sum(islice(self._steps, REMOVALS_PER_TURN))
        if removed:
            loop.later(0, lambda: self.attempt(self._remove_some))
        else:
            self.finish()

    def close(self) -> None:
        self._steps = iter(())
