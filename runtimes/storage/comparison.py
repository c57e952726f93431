"""Lists the files that differ between two volumes, in a process with bounded memory and time."""

import os
import resource
import stat
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import IO

import msgspec

from runtimes.base import file_names, programs, python_child
from runtimes.base.errors import RuntimeFailure
from runtimes.base.sizes import MIB
from runtimes.protocol.comparisons import MAX_CHANGES, SEARCH_SECONDS, ChangeKind, Comparison, Cut, FileChange
from runtimes.protocol.files import EntryType
from runtimes.storage import ext4
from runtimes.storage.merged_tree import MOUNT_POINTS, Entry, Tree

MEMORY_BYTES = 1024 * MIB
MAX_PATH_BYTES = 4096
# Once this much has been read, a file that was written to counts as changed, whatever it holds.
MAX_READ_BYTES = 256 * MIB
_TYPES: dict[int, EntryType] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


@dataclass(frozen=True)
class Side:
    volume: IO[bytes]
    image: Path | None


def _has_contents(entry: Entry) -> bool:
    return stat.S_IFMT(entry.status.st_mode) in (stat.S_IFREG, stat.S_IFLNK)


def _change(
    path: bytes, kind: ChangeKind, subject: Entry, old: Entry | None, new: Entry | None
) -> FileChange:
    text = file_names.from_bytes(path)
    return FileChange(
        file_names.readable(text),
        file_names.encoded(text),
        kind,
        _TYPES.get(stat.S_IFMT(subject.status.st_mode), "other"),
        size=new.status.st_size if new and _has_contents(new) else None,
        previous_size=old.status.st_size if old and _has_contents(old) else None,
    )


class _Search:
    """Breadth first, and inside added or removed folders last, so that a new node_modules hides no edit."""

    def __init__(self, then: Tree, now: Tree, seconds: float) -> None:
        self._then, self._now, self._deadline = then, now, time.monotonic() + seconds
        self._readable_bytes = MAX_READ_BYTES
        self.cut: Cut | None = None

    def __iter__(self) -> Iterator[FileChange]:
        old_tops, new_tops = self._then.tops(), self._now.tops()
        in_both = deque((path, old_tops.get(path), new_tops.get(path)) for path in old_tops | new_tops)
        in_one: deque[tuple[bytes, Entry | None, Entry | None]] = deque()
        while queue := in_both or in_one:
            folder, old_folder, new_folder = queue.popleft()
            olds, news = self._then.children(old_folder), self._now.children(new_folder)
            for name in sorted(olds.keys() | news.keys()):
                path, old, new = os.path.join(folder, name), olds.get(name), news.get(name)
                if time.monotonic() >= self._deadline:
                    self.cut = "too_slow"
                    return
                if len(path) > MAX_PATH_BYTES:
                    self.cut = "too_deep"
                elif path in MOUNT_POINTS:
                    pass
                elif old and new:
                    if self._differ(old, new):
                        yield _change(path, "changed", new, old, new)
                    is_only_in_image = not (old.inode or new.inode) and old.in_image == new.in_image
                    if (old.is_folder or new.is_folder) and not is_only_in_image:
                        (in_both if old.is_folder == new.is_folder else in_one).append((path, old, new))
                elif only := old or new:
                    yield _change(path, "added" if new else "removed", only, old, new)
                    if only.is_folder:
                        in_one.append((path, old, new))

    def _differ(self, old: Entry, new: Entry) -> bool:
        # The inode holds the ctime, which every write moves and no program can put back.
        if (old.inode and old.inode.raw, old.in_image) == (new.inode and new.inode.raw, new.in_image):
            return False
        was, now = old.status, new.status
        if (was.st_mode, was.st_uid, was.st_gid) != (now.st_mode, now.st_uid, now.st_gid):
            return True
        if not _has_contents(new):
            return False
        if was.st_size != now.st_size or now.st_size > self._readable_bytes:
            return True
        self._readable_bytes -= now.st_size
        return any(
            one != other for one, other in zip_longest(self._then.contents(old), self._now.contents(new))
        )


def compare_trees(then: Tree, now: Tree, seconds: float = SEARCH_SECONDS) -> Comparison:
    search = _Search(then, now, seconds)
    found: list[FileChange] = []
    for change in search:
        if len(found) == MAX_CHANGES:
            search.cut = "too_many"
            break
        found.append(change)
    return Comparison(sorted(found, key=lambda change: change.path.split("/")), search.cut)


async def compare(then: Side, now: Side) -> Comparison:
    """Neither volume may change meanwhile. Raises RuntimeFailure."""
    # Against one image only, each of its files would count as added or removed.
    images = [then.image, now.image] if then.image and now.image else ["", ""]
    with tempfile.TemporaryFile() as result:
        files = [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in (result, then.volume, now.volume)]
        try:
            await programs.run(
                [sys.executable, "-PBm", __name__, *files, *map(str, images)],
                seconds=2 * SEARCH_SECONDS,
                env=python_child.environment(),
            )
        except RuntimeFailure as failure:
            raise RuntimeFailure(str(failure).rpartition("\n")[2]) from None
        return msgspec.json.decode(result.read(), type=Comparison)


def _main(result: bytes, then: bytes, now: bytes, then_image: bytes, now_image: bytes) -> None:
    # The limit on CPU ends it even if the node has been killed.
    for name, limit in {resource.RLIMIT_AS: MEMORY_BYTES, resource.RLIMIT_CPU: 2 * SEARCH_SECONDS}.items():
        resource.setrlimit(name, (limit, limit))
    try:
        with open(result, "wb") as output, open(then, "rb") as old, open(now, "rb") as new:
            trees = Tree(old.fileno(), then_image or None), Tree(new.fileno(), now_image or None)
            output.write(msgspec.json.encode(compare_trees(*trees)))
    except ext4.Damaged as damage:
        sys.exit(f"A volume cannot be read: {damage}.")
    except MemoryError:
        sys.exit(f"It took more than {MEMORY_BYTES // MIB} MB of memory.")
    except OSError as error:
        sys.exit(error.strerror)


if __name__ == "__main__":
    _main(*map(os.fsencode, sys.argv[1:]))
