"""Lists an archive within limits. Nothing is unpacked."""

import bz2
import gzip
import io
import lzma
import stat
import tarfile
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, cast

import zstandard

from sessions.formats.inspection import media
from sessions.formats.inspection.text import MIB

MAX_ENTRIES = 10_000
MAX_SECONDS = 1.0
MAX_EXPANDED_BYTES = 128 * MIB
# zipfile reads the whole directory at once, and tarfile a whole extended header, at any size they claim.
MAX_ZIP_DIRECTORY_BYTES = 2 * MIB
MAX_TAR_HEADER_BYTES = 8 * 1024
MAX_TAR_HEADERS_BYTES = 24 * MIB

_DECOMPRESSORS: dict[media.Format, Callable[[Any], Any]] = {
    media.GZIP: gzip.open,
    media.BZIP2: bz2.open,
    media.XZ: lzma.open,
    media.ZSTD: lambda file: zstandard.ZstdDecompressor(max_window_size=MAX_EXPANDED_BYTES).stream_reader(
        file, read_across_frames=True, closefd=False
    ),
}


@dataclass(frozen=True)
class Entry:
    path: str
    size: int
    link: str | None = None  # Empty where the target is not known.


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    shortfall: str = ""


class _OverLimit(Exception):
    pass


class _Metered:
    """A file that refuses a large read, and every read once its bytes or its time are spent."""

    def __init__(self, file: IO[bytes], size: int, deadline: float, *, each: int, total: int) -> None:
        self._file, self._size, self._deadline, self._each, self._left = file, size, deadline, each, total

    def read(self, count: int = -1) -> bytes:
        if count < 0:
            count = max(self._size - self.tell(), 0)
        self._left -= count
        if count > self._each or self._left < 0 or time.monotonic() > self._deadline:
            raise _OverLimit
        return self._file.read(count)

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)


class _Expanded(_Metered):
    """A decompressor's output. It seeks by reading, so that the limits hold inside a large member too."""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if offset > self._size:
            raise _OverLimit
        if offset < self.tell():
            raise tarfile.ReadError
        while self.tell() < offset and self.read(min(offset - self.tell(), self._each)):
            pass
        return self.tell()


def list_archive(form: media.Format, file: IO[bytes], size: int) -> Listing:
    if form not in (media.ZIP, media.TAR, *_DECOMPRESSORS):
        return Listing([], "Archives of this format are not listed.")
    entries: list[Entry] = []
    deadline = time.monotonic() + MAX_SECONDS
    file.seek(0)
    try:
        for entry in _zip(file, size, deadline) if form is media.ZIP else _tar(form, file, size, deadline):
            if len(entries) == MAX_ENTRIES:
                raise _OverLimit
            entries.append(entry)
    except _OverLimit:
        return Listing(entries, "It is too large to list in full.")
    except Exception:  # The parsers raise errors of a dozen unrelated types on damaged input.
        if form in _DECOMPRESSORS and not entries:
            return Listing([], "It holds no readable tar archive, so there is nothing to list.")
        return Listing(entries, "It is damaged, so it may hold more than is listed.")
    return Listing(entries)


def _zip(file: IO[bytes], size: int, deadline: float) -> Iterator[Entry]:
    source = _Metered(file, size, deadline, each=MAX_ZIP_DIRECTORY_BYTES, total=2 * MAX_ZIP_DIRECTORY_BYTES)
    with zipfile.ZipFile(cast(IO[bytes], source)) as archive:
        for member in archive.infolist():
            link = "" if stat.S_ISLNK(member.external_attr >> 16) else None
            yield Entry(_zip_name(member), member.file_size, link)


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so."""
    if member.flag_bits & 0x800:
        return member.orig_filename
    try:
        return member.orig_filename.encode("cp437").decode()
    except UnicodeError:
        return member.orig_filename


def _tar(form: media.Format, file: IO[bytes], size: int, deadline: float) -> Iterator[Entry]:
    if form in _DECOMPRESSORS:
        packed = _Metered(file, size, deadline, each=MIB, total=MAX_EXPANDED_BYTES)
        size = MAX_EXPANDED_BYTES
        file = cast(IO[bytes], _Expanded(_DECOMPRESSORS[form](packed), size, deadline, each=MIB, total=size))
    source = _Metered(file, size, deadline, each=MAX_TAR_HEADER_BYTES, total=MAX_TAR_HEADERS_BYTES)
    with tarfile.TarFile(fileobj=cast(IO[bytes], source), encoding="utf-8") as archive:
        for member in archive:
            # tarfile copies the global headers into every member that follows them.
            if len(archive.pax_headers) > 64:
                raise _OverLimit
            link = member.linkname if member.issym() or member.islnk() else None
            yield Entry(member.name + "/" * member.isdir(), min(max(member.size, 0), 2**63), link)
        # tarfile stops without a word at a bad header, or at zeros with more members behind them.
        for _ in range(16):
            if source.read(MAX_TAR_HEADER_BYTES).strip(b"\0"):
                raise tarfile.ReadError
