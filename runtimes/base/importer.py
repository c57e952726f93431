"""Copies /output while its sandbox is frozen. The guest chose every name and inode, so no link is followed.

The copy is `pack`, the files' bytes end to end; `files.jsonl`, a line for each in the same order; and
`summary.json`.
"""

import json
import os
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, Protocol

from runtimes.base.durable import sync_path, write_json

# Where the agent keeps replaced files for as long as a process holds them.
REPLACED_FILES = b".stockade-held-"
# Where it writes an upload until that is whole.
UPLOAD_DRAFT = b".stockade-upload-"
MAX_DEPTH = 64
MAX_PATH_BYTES = 1024
MAX_SKIPPED_LISTED = 1000
MAX_HOLE_BYTES = 64 * 1024 * 1024
# The sandbox stays frozen while the tree is read, so listing is bounded too. Both are per budgeted file.
ENTRIES_PER_FILE, TOP_ENTRIES_PER_FILE = 2, 10

_NO_LINKS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
Parts = tuple[bytes, ...]


@dataclass(frozen=True)
class Budget:
    files: int
    bytes: int


@contextmanager
def _opened(name: bytes, folder: int | None, flags: int = 0) -> Iterator[int]:
    """One name at a time, which is what makes O_NOFOLLOW hold for a whole path."""
    descriptor = os.open(name, _NO_LINKS | flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _folder_at(top: int, parts: Parts) -> Iterator[int]:
    if not parts:
        yield top
        return
    with _opened(parts[0], top, os.O_DIRECTORY) as inner, _folder_at(inner, parts[1:]) as folder:
        yield folder


class Folder(Protocol):
    """A folder of the tree that is copied. No method follows a link."""

    def below(self, parts: Parts) -> AbstractContextManager["Folder"]: ...

    def names(self, limit: int) -> list[bytes]: ...

    def status(self, name: bytes) -> os.stat_result: ...

    def copy(self, name: bytes, seen: os.stat_result, pack: IO[bytes]) -> int:
        """Append a file's bytes to `pack`, and return how many there were."""


@dataclass(frozen=True)
class _HostFolder:
    descriptor: int

    @contextmanager
    def below(self, parts: Parts) -> Iterator[Folder]:
        with _folder_at(self.descriptor, parts) as descriptor:
            yield _HostFolder(descriptor)

    def names(self, limit: int) -> list[bytes]:
        with os.scandir(self.descriptor) as entries:
            return [os.fsencode(entry.name) for entry in islice(entries, limit)]

    def status(self, name: bytes) -> os.stat_result:
        return os.lstat(name, dir_fd=self.descriptor)

    def copy(self, name: bytes, seen: os.stat_result, pack: IO[bytes]) -> int:
        with _opened(name, self.descriptor) as file:
            if not os.path.samestat(os.fstat(file), seen):
                raise OSError("The volume changed behind the fence.")
            copied = 0
            while sent := os.sendfile(pack.fileno(), file, copied, seen.st_size - copied):
                copied += sent
        return copied


class _Import:
    def __init__(self, top: Folder, budget: Budget, pack: IO[bytes], listing: IO[str]) -> None:
        self._top, self._pack, self._listing = top, pack, listing
        self._files_left, self._bytes_left = budget.files, budget.bytes
        self._entries_left = budget.files * ENTRIES_PER_FILE
        self._folders: deque[Parts] = deque()
        self.skipped: list[dict[str, str]] = []
        self.skipped_count = 0

    def run(self, paths: list[str] | None) -> None:
        if paths is None:
            self._import_top()
        for path in paths or []:
            *parents, name = parts = tuple(path.encode().split(b"/"))
            try:
                with self._top.below(tuple(parents)) as folder:
                    self._import_entry(folder, name, parts)
            except OSError:
                self._skip(parts, "not_found")
        # Shallow files first, so that a deep pile of junk cannot use up the budget before a report.
        while self._folders:
            with self._skipping_unreadable(parts := self._folders.popleft()):
                self._import_folder(parts)

    @contextmanager
    def _skipping_unreadable(self, parts: Parts) -> Iterator[None]:
        """In a Pod the importer is not root, and the guest may have made a file unreadable."""
        try:
            yield
        except PermissionError:
            self._skip(parts, "unreadable")

    def _import_top(self) -> None:
        limit = self._files_left * TOP_ENTRIES_PER_FILE
        names = sorted(self._top.names(limit + 1))
        if len(names) > limit:
            self._skip((b".",), "too_many_files")
        if len(names) > self._files_left:
            # Not all can be taken, and a flood is mostly of small files.
            names.sort(key=lambda name: -self._top.status(name).st_size)
        for name in names:
            if not name.startswith(REPLACED_FILES):
                self._import_entry(self._top, name, (name,))

    def _import_folder(self, parts: Parts) -> None:
        with self._top.below(parts) as folder:
            room = min(self._files_left, self._entries_left)
            names = sorted(folder.names(room + 1))
            # Whole or not at all: half of a folder would mislead, and leave no room for the others.
            if len(names) > room:
                self._entries_left -= min(self._entries_left, len(names) // 10)
                self._skip(parts, "too_many_files")
                return
            self._entries_left -= len(names)
            for name in names:
                self._import_entry(folder, name, (*parts, name))

    def _import_entry(self, folder: Folder, name: bytes, parts: Parts) -> None:
        status = folder.status(name)
        if reason := self._reason_to_skip(status, parts):
            self._skip(parts, reason)
        elif stat.S_ISDIR(status.st_mode):
            self._folders.append(parts)
        else:
            with self._skipping_unreadable(parts):
                self._record(folder.copy(name, status, self._pack), status, parts)

    def _reason_to_skip(self, status: os.stat_result, parts: Parts) -> str | None:
        path = b"/".join(parts)
        if len(parts) > MAX_DEPTH or len(path) > MAX_PATH_BYTES:
            return "path_too_long"
        if path.decode(errors="replace").encode() != path:
            return "name_not_utf8"
        if parts[-1].startswith(UPLOAD_DRAFT):
            return "unfinished_upload"
        if stat.S_ISDIR(status.st_mode):
            return None
        reasons = {
            "symlink": stat.S_ISLNK(status.st_mode),
            "not_a_regular_file": not stat.S_ISREG(status.st_mode),
            "hard_link": status.st_nlink > 1,
            "sparse": status.st_size - status.st_blocks * 512 > MAX_HOLE_BYTES,
            "too_large": status.st_size > self._bytes_left,
            "too_many_files": not self._files_left,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _record(self, copied: int, seen: os.stat_result, parts: Parts) -> None:
        self._files_left -= 1
        self._bytes_left -= copied
        entry = {"path": b"/".join(parts).decode(), "size": copied, "executable": bool(seen.st_mode & 0o111)}
        self._listing.write(json.dumps(entry) + "\n")

    def _skip(self, parts: Parts, reason: str) -> None:
        self.skipped_count += 1
        # A flood of one reason must not hide the link or the FIFO that comes after it.
        if len(self.skipped) < MAX_SKIPPED_LISTED * (1 if reason == "too_many_files" else 2):
            self.skipped.append(
                {"path": b"/".join(parts).decode(errors="backslashreplace"), "reason": reason}
            )


def check_paths(paths: list[str] | None) -> None:
    if any({"", ".", ".."} & set(path.split("/")) for path in paths or []):
        raise ValueError("A path must stay below /output.")


def copy_tree(
    top: Folder, pack: IO[bytes], listing: IO[str], paths: list[str] | None, budget: Budget
) -> dict[str, Any]:
    """Return the summary."""
    run = _Import(top, budget, pack, listing)
    run.run(paths)
    return {"format": 1, "skipped": run.skipped, "skipped_count": run.skipped_count}


@contextmanager
def folder_at(path: Path) -> Iterator[Folder]:
    with _opened(bytes(path), None, os.O_DIRECTORY) as descriptor:
        yield _HostFolder(descriptor)


def copy_output(output: Path, target: Path, paths: list[str] | None, budget: Budget) -> None:
    """`paths` are files or folders under `output`, none within another. None takes everything."""
    check_paths(paths)
    with (
        folder_at(output) as top,
        open(target / "pack", "wb", buffering=0) as pack,
        open(target / "files.jsonl", "w") as listing,
    ):
        summary = copy_tree(top, pack, listing, paths, budget)
    write_json(target / "summary.json", summary, sync=False)


def commit(draft: Path, final: Path) -> None:
    """Make the copy durable. It cannot be made again once the sandbox has resumed."""
    for path in (*draft.iterdir(), draft):
        sync_path(path)
    draft.rename(final)
