"""Looking at, making, moving and removing the entries of directories."""

import errno
import os
import stat
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import islice

from runtimes.channel.frames import MAX_PAYLOAD_BYTES, pack
from runtimes.guest import listings, moves, replaced
from runtimes.guest.accounts import acting_for
from runtimes.guest.loop import loop
from runtimes.guest.streams import Message, Refused, Stream

REMOVALS_PER_BATCH = 100
# Terminals wait while a batch runs.
MOVE_BATCH_SECONDS = 0.02
# Of an entry's names and values together.
MAX_ATTRIBUTE_BYTES = 4096
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


def _kind(status: os.stat_result) -> str:
    return _KINDS.get(stat.S_IFMT(status.st_mode), "other")


def describe(path: bytes, request: Message) -> Message:
    """With `attributes`, a prefix, it has the extended attributes whose names start so."""
    status = os.stat(path) if request.get("follow") else os.lstat(path)
    entry: Message = {
        "name": os.path.basename(path).decode(errors="backslashreplace"),
        "type": _kind(status),
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "uid": status.st_uid,
        "gid": status.st_gid,
        "modified": status.st_mtime,
    }
    if "\\" in entry["name"]:
        entry["name_hex"] = os.path.basename(path).hex()
    with suppress(OSError):
        if entry["type"] == "symlink":
            entry["target"] = os.readlink(path).decode(errors="backslashreplace")
            resolved = os.stat(path)
            entry["target_type"], entry["resolved_mode"] = _kind(resolved), stat.S_IMODE(resolved.st_mode)
            entry["resolved_path"] = os.path.realpath(path).decode(errors="backslashreplace")
        if prefix := request.get("attributes"):
            entry["attributes"] = dict(_attributes(path, prefix))
    return entry


def _attributes(path: bytes, prefix: str) -> Iterator[tuple[str, str]]:
    room = MAX_ATTRIBUTE_BYTES
    for name in os.listxattr(path):
        if name.startswith(prefix) and len(name) + len(value := os.getxattr(path, name)) <= room:
            room -= len(name) + len(value)
            yield name, value.decode(errors="replace")


class Stat(Stream):
    def start(self) -> None:
        with acting_for(self.request):
            self.change(self.request["path"])
            entry = describe(os.fsencode(self.request["path"]), self.request)
        self.finish(entry=entry)

    def change(self, path: str) -> None:
        """What a subclass does first."""


class MakeDirectory(Stat):
    def change(self, path: str) -> None:
        if os.path.isdir(path):
            raise Refused("directory_exists", "The directory is there already.")
        os.makedirs(path)


class Move(Stream):
    def start(self) -> None:
        self._steps = self._move(self.request["source"], self.request["path"], replaced.held_paths())
        self._move_some()

    def _move(self, source: str, target: str, held: Container[str]) -> Iterator[None]:
        os.lstat(source)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            replaced.rename_over(source, target, held)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            yield from moves.between_filesystems(source, target, held, lambda: self.result is not None)

    def _move_some(self) -> None:
        deadline = time.monotonic() + MOVE_BATCH_SECONDS
        with acting_for(self.request):
            for _ in self._steps:
                if time.monotonic() > deadline:
                    loop.later(0, lambda: self.attempt(self._move_some))
                    return
            entry = describe(os.fsencode(self.request["path"]), self.request)
        self.finish(entry=entry)

    def close(self) -> None:
        """The steps go on, to erase the draft or the source. No result is sent, as its id may be reused."""
        self.result = self.result or {}


class ListDirectory(Stream):
    """One page of names in byte order. `after` and `next` are names in hex, since any byte may be in one."""

    def start(self) -> None:
        folder, after = os.fsencode(self.request["path"]), bytes.fromhex(self.request["after"])
        entries: list[Message] = []
        size, cursor = 0, None
        with acting_for(self.request):
            for name in listings.names_after(folder, after):
                if len(entries) >= self.request["limit"] or size > MAX_PAYLOAD_BYTES * 3 // 4:
                    cursor = after.hex()
                    break
                after = name
                with suppress(FileNotFoundError):
                    entries.append(describe(os.path.join(folder, name), self.request))
                    size += len(pack(entries[-1]))
        self.finish(entries=entries, next=cursor)


class Remove(Stream):
    def start(self) -> None:
        self._held = replaced.held_paths()
        self._steps = self._remove(self.request["path"])
        self._remove_some()

    def _remove(self, path: str) -> Iterator[bool]:
        is_directory = stat.S_ISDIR(os.lstat(path).st_mode)
        for name in os.listdir(path) if is_directory and self.request["recursive"] else []:
            yield from self._remove(os.path.join(path, name))
        replaced.remove(path, self._held, is_directory=is_directory)
        yield True

    def _remove_some(self) -> None:
        with acting_for(self.request):
            removed = sum(islice(self._steps, REMOVALS_PER_BATCH))
        if removed:
            loop.later(0, lambda: self.attempt(self._remove_some))
        else:
            self.finish()

    def close(self) -> None:
        self._steps = iter(())
