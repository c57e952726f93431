"""Writing a state's files to the disk."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from runtimes.base.durable import sync_filesystem, sync_path
from runtimes.bucket import packs
from runtimes.bucket.manifests import Entry, Piece, Place
from runtimes.bucket.packs import Check
from runtimes.bucket.sources import ZERO_BLOCK, data_runs
from runtimes.protocol.bucket import StateRef

# With more, one flush of the whole filesystem is quicker than one of each file.
MAX_SYNCED_ALONE = 64


def disk_bytes(entries: Sequence[Entry]) -> int:
    """The most that they can take."""
    return sum(len(ZERO_BLOCK) + sum(piece.size for piece in entry.pieces) for entry in entries)


def write_files(
    ref: StateRef, places: Mapping[bytes, Place], targets: Sequence[tuple[Entry, Path]], check: Check
) -> None:
    """Blocks until each entry is durably at its path, where there must be nothing yet."""
    uses: defaultdict[bytes, list[tuple[Path, int]]] = defaultdict(list)
    pieces: dict[bytes, Piece] = {}
    for entry, path in targets:
        check()
        _create(entry, path)
        for piece in entry.pieces:
            uses[piece.digest].append((path, piece.offset))
            pieces[piece.digest] = piece

    def write(group: list[Piece]) -> None:
        for piece, data in packs.fetch(ref, group, places):
            runs = data_runs(data)
            for path, offset in uses[piece.digest]:
                check()
                _write_runs(path, offset, data, runs)

    def position(piece: Piece) -> tuple[str, int]:
        return places[piece.digest].pack, places[piece.digest].offset

    groups = packs.ranges(sorted(pieces.values(), key=position), places)
    for _ in packs.in_parallel((partial(write, group) for group in groups), packs.GETS_AT_ONCE):
        pass
    for entry, path in reversed(targets):
        if entry.kind != "link":
            path.chmod(entry.mode)
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
    _sync([path for entry, path in targets if entry.kind != "link"])


def _create(entry: Entry, path: Path) -> None:
    if entry.kind == "folder":
        path.mkdir(0o700)
    elif entry.kind == "link":
        os.symlink(entry.target, path)
    else:
        with open(path, "xb") as file:
            file.truncate(entry.size)


def _write_runs(path: Path, offset: int, data: bytes, runs: list[tuple[int, int]]) -> None:
    with open(path, "r+b") as file:
        for start, end in runs:
            file.seek(offset + start)
            file.write(memoryview(data)[start:end])


def _sync(paths: list[Path]) -> None:
    if len(paths) <= MAX_SYNCED_ALONE:
        jobs = [partial(sync_path, path) for path in paths]
    else:
        jobs = [
            partial(sync_filesystem, each) for each in {path.stat().st_dev: path for path in paths}.values()
        ]
    for _ in packs.in_parallel(jobs, packs.GETS_AT_ONCE):
        pass
