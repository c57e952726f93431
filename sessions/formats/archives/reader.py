"""An archive as a stream of regular files. Sizes are counted as bytes come out, never taken from headers."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from sessions.formats.archives import compression, paths, tars, zips
from sessions.formats.archives.entries import CHUNK_BYTES, BadArchive, Entry, Limits, amount

_LINK_FIXES = {
    "symbolic link": "Leave it out, or store what it points to: `tar -h`, or `zip` without `-y`.",
    "hard link": "Store a copy instead, with `tar --hard-dereference`, or make a zip.",
}


@dataclass(frozen=True)
class File:
    """`chunks` can be read only until the next file is asked for."""

    path: str
    executable: bool
    chunks: Iterator[bytes]


class _Budget:
    def __init__(self, limits: Limits, archive_size: int) -> None:
        self._limits, self._total = limits, 0
        self._most_expanded = max(limits.any_ratio_up_to_bytes, limits.ratio * archive_size)

    def counted(self, entry: Entry) -> Iterator[bytes]:
        limits, size = self._limits, 0
        for chunk in entry.chunks:
            size += len(chunk)
            self._total += len(chunk)
            if size > limits.file_bytes:
                raise BadArchive(f"is larger than {amount(limits.file_bytes)}. Split it.", entry.name)
            if self._total > limits.total_bytes:
                raise BadArchive(
                    f"takes the files past {amount(limits.total_bytes)} in all. Split the archive.",
                    entry.name,
                )
            if self._total > self._most_expanded:
                raise BadArchive(
                    f"expands the archive to over {limits.ratio} times its size, as a decompression bomb "
                    "does. If it is real data, make the archive without compression.",
                    entry.name,
                )
            yield chunk


def _entries(file: IO[bytes], size: int, limits: Limits, name_encoding: str | None) -> Iterator[Entry]:
    file.seek(0)
    start = file.read(tars.BLOCK)
    file.seek(0)
    # First, since a tar starts with a name, and that can look like any signature.
    if tars.header_of(start):
        return tars.tar_entries(iter(lambda: file.read(CHUNK_BYTES), b""), limits, name_encoding)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08", b"PK00")):
        return zips.zip_entries(file, size, limits, name_encoding)
    if method := compression.method_of(start):
        return tars.tar_entries(compression.decompressed(file.read, method, limits), limits, name_encoding)
    raise BadArchive(
        "is neither a zip nor a tar (plain, gzip, bzip2, xz or zstd). "
        "Make one of those, or upload the file without unpacking."
    )


def read_files(file: IO[bytes], limits: Limits, name_encoding: str | None = None) -> Iterator[File]:
    """Raises BadArchive at any point, even after the last file, so use nothing until this has ended.

    `file` is seekable, and `name_encoding` comes from `code_pages.code_page`.
    """
    size = file.seek(0, os.SEEK_END)
    tree, budget = paths.Tree(limits), _Budget(limits, size)
    for count, entry in enumerate(_entries(file, size, limits, name_encoding), 1):
        if count > limits.entries:
            raise BadArchive(
                f"is past the limit of {limits.entries:,} entries. Split the archive.", entry.name
            )
        path, chunks = paths.safe_path(entry.name, limits), budget.counted(entry)
        if entry.kind not in ("file", "folder"):
            raise BadArchive(f"is a {entry.kind}. {_LINK_FIXES.get(entry.kind, 'Leave it out.')}", entry.name)
        if not paths.is_macos_litter(path):
            if entry.kind == "folder":
                tree.add_folder(path, entry.name)
            else:
                tree.add_file(path, entry.name)
                yield File(path, entry.executable, chunks)
        # What is dropped or left unread still costs time, and can still be damaged.
        for _ in chunks:
            pass
    if not tree.files:
        raise BadArchive("holds no files. Add some, and upload it again.")
