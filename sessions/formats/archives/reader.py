"""An archive as a stream of files and links. Sizes are counted as bytes come out, not taken from headers."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from sessions.formats.archives import links, paths, tars, zips
from sessions.formats.archives.entries import BadArchive, Entry, Limits, size_text

_FIXES = {
    "hard link": "Store a copy instead, with `tar --hard-dereference`, or make a zip.",
    "sparse file": "Make the archive without `--sparse`, or on macOS with `--no-read-sparse`.",
}
_LINK_FIX = "Leave it out, or store what it points to: `tar -h`, or `zip` without `-y`."
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class File:
    """`chunks` can be read only until the next file is asked for."""

    path: str
    executable: bool
    chunks: Iterator[bytes]
    # For a symbolic link, where it points. That is also its content.
    target: str = ""
    # The path that the link leads to in the end, if the archive has a folder there.
    target_folder: str = ""


class _SizeLimiter:
    def __init__(self, limits: Limits, archive_size: int) -> None:
        self._limits, self._total = limits, 0
        self._max_expanded = max(limits.any_ratio_up_to_bytes, limits.ratio * archive_size)

    def limited(self, entry: Entry) -> Iterator[bytes]:
        limits, size = self._limits, 0
        for chunk in entry.chunks:
            size += len(chunk)
            self._total += len(chunk)
            if size > limits.file_bytes:
                raise BadArchive(f"is larger than {size_text(limits.file_bytes)}. Split it.", entry.name)
            if self._total > limits.total_bytes:
                raise BadArchive(
                    f"takes the files past {size_text(limits.total_bytes)} in all. Split the archive.",
                    entry.name,
                )
            if self._total > self._max_expanded:
                raise BadArchive(
                    f"expands the archive to over {limits.ratio} times its size, as a decompression bomb "
                    "does. If it is real data, make the archive without compression.",
                    entry.name,
                )
            yield chunk


def _entries(file: IO[bytes], size: int, limits: Limits, name_encoding: str | None) -> Iterator[Entry]:
    file.seek(0)
    start = file.read(tars.BLOCK)
    # A tar starts with a name, and that can look like any signature.
    if start.startswith(zips.SIGNATURES) and not tars.header_of(start):
        return zips.zip_entries(file, size, limits, name_encoding)
    return tars.tar_entries(file, limits, name_encoding)


def _check_name_encoding(entry: Entry, encoding: str | None) -> None:
    """A wrong guess would give a file a name that no script opens, so only a Western one is taken."""
    guess = entry.guessed_encoding
    if _UNDECODED.search(entry.name) or (
        guess and entry.name.encode(guess, "replace").decode("cp850") != entry.name
    ):
        hint = f" It looks like {guess}." if guess else ""
        raise BadArchive(
            f"has a name that is not {encoding or 'UTF-8'}. Set name_encoding to the code page of the "
            "computer that made the archive, such as cp850 (Western European), cp866 (Cyrillic) "
            f"or cp932 (Japanese).{hint}",
            entry.name,
        )


def read_files(file: IO[bytes], limits: Limits, name_encoding: str | None = None) -> Iterator[File]:
    """Raises BadArchive at any point, even after the last file, so use nothing until this has ended.

    Links come last. `file` is seekable, and `name_encoding` comes from `encoding.code_page`.
    """
    size = file.seek(0, os.SEEK_END)
    tree, limiter = paths.PathTree(limits), _SizeLimiter(limits, size)
    targets: dict[str, str] = {}
    for count, entry in enumerate(_entries(file, size, limits, name_encoding), 1):
        if count > limits.entries:
            raise BadArchive(
                f"is past the limit of {limits.entries:,} entries. Split the archive.", entry.name
            )
        _check_name_encoding(entry, name_encoding)
        path, chunks = paths.safe_path(entry.name, limits), limiter.limited(entry)
        if entry.kind not in ("file", "folder", "symbolic link"):
            raise BadArchive(f"is a {entry.kind}. {_FIXES.get(entry.kind, 'Leave it out.')}", entry.name)
        if not paths.is_macos_metadata(path):
            if entry.kind == "folder":
                tree.add_folder(path, entry.name)
            elif entry.kind == "symbolic link":
                tree.add_file(path, entry.name)
                targets[path] = links.target_of(entry, chunks, limits, name_encoding)
            else:
                tree.add_file(path, entry.name)
                yield File(path, entry.executable, chunks)
        # What is dropped or left unread still costs time, and can still be damaged.
        for _ in chunks:
            pass
    if not tree.files:
        raise BadArchive("holds no files. Add some, and upload it again.")
    for path, destination in links.require_inside(targets, _LINK_FIX).items():
        folder = destination if tree.has_folder(destination) else ""
        yield File(path, False, iter([targets[path].encode()]), targets[path], folder)
