"""The entries of a zip.

zipfile reads the headers but not the content: it gives a bzip2 entry no limit on memory, and silently cuts
an entry to the size that it claims.
"""

import copy
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from sessions.formats.archives.compression import Method, decompressed, reporting_damage
from sessions.formats.archives.entries import (
    CHUNK_BYTES,
    BadArchive,
    Entry,
    Limits,
    OverLimit,
    damaged,
    decode_name,
    is_utf8,
    size_text,
)
from sessions.formats.encoding import detect_name_encoding

SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08", b"PK00")

_DIRECTORY_RECORD = b"PK\x01\x02"
_METHODS: dict[int, Method | None] = {0: None, 8: "deflate", 12: "bzip2", 93: "zstd", 95: "xz"}
_ENCRYPTED_FLAGS, _UTF8_FLAG = 0x41, 0x800
_UNICODE_PATH_FIELD = 0x7075
_UNIX_SYSTEMS = (3, 19)
_DOS_FOLDER = 0x10


class _BoundedFile:
    """zipfile reads the whole directory at once, and makes an object of each record, before any check."""

    def __init__(self, file: IO[bytes], size: int, limits: Limits) -> None:
        self._file, self._size, self._limits = file, size, limits
        self.tell, self.seekable = file.tell, file.seekable
        self.reading_directory = True

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence == 0 and not 0 <= offset <= self._size:
            raise zipfile.BadZipFile
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        limit = self._limits.zip_directory_bytes
        if size > limit:
            raise OverLimit(f"has a list of entries of over {size_text(limit)}. Split it.")
        data = self._file.read(size if size >= 0 else limit)
        is_directory = self.reading_directory and data.startswith(_DIRECTORY_RECORD)
        if is_directory and data.count(_DIRECTORY_RECORD) > self._limits.entries:
            raise OverLimit(f"has over {self._limits.entries:,} entries. Leave some out, or split it.")
        return data


@contextmanager
def _reading_headers(entry: str | None) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error):
        raise damaged(entry) from None


def _unicode_path(extra: bytes, raw_name: bytes) -> bytes | None:
    """Info-ZIP's second name, unless a tool that does not know of it has since renamed the entry."""
    at = 0
    while at + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, at)
        field = extra[at + 4 : at + 4 + size]
        if kind == _UNICODE_PATH_FIELD and field[:5] == struct.pack("<BL", 1, zlib.crc32(raw_name)):
            return field[5:] or raw_name
        at += 4 + size
    return None


def _raw_name(info: zipfile.ZipInfo) -> bytes:
    # Not `filename`, which is cut at a NUL.
    return info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_FLAG else "cp437")


def _needs_guess(info: zipfile.ZipInfo) -> bool:
    """Whether Windows wrote the name in its own code page. macOS writes UTF-8 without the flag."""
    raw = _raw_name(info)
    return info.create_system not in _UNIX_SYSTEMS and not is_utf8(raw) and not _unicode_path(info.extra, raw)


def _damaged_content(name: str) -> Iterator[bytes]:
    """Raises only once it is read, so that a listing goes on to the next entry."""
    yield from ()
    raise damaged(name)


def _content(archive: zipfile.ZipFile, info: zipfile.ZipInfo, name: str, limits: Limits) -> Iterator[bytes]:
    if info.flag_bits & _ENCRYPTED_FLAGS:
        raise BadArchive("is encrypted. Make the archive without a password.", name)
    if info.compress_type not in _METHODS:
        raise BadArchive(
            "is compressed by a method that is not supported, such as Deflate64 or LZMA. "
            "Make the zip with Deflate, or make a tar.",
            name,
        )
    as_stored: Any = copy.copy(info)
    as_stored.compress_type, as_stored.file_size, as_stored.CRC = zipfile.ZIP_STORED, info.compress_size, None
    method, size, checksum = _METHODS[info.compress_type], 0, 0
    with _reading_headers(name), reporting_damage(name, limits), archive.open(as_stored) as raw:
        chunks = (
            decompressed(raw.read, method, limits) if method else iter(lambda: raw.read(CHUNK_BYTES), b"")
        )
        for chunk in chunks:
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
            if size > info.file_size:
                raise damaged(name)
            yield chunk
    if (size, checksum) != (info.file_size, info.CRC):
        raise damaged(name)


def _entry(info: zipfile.ZipInfo, encoding: str | None, guess: str | None) -> Entry:
    raw, mode = _raw_name(info), info.external_attr >> 16
    if info.flag_bits & _UTF8_FLAG:
        entry = Entry(info.orig_filename, "file")
    elif unicode_path := _unicode_path(info.extra, raw):
        entry = Entry(decode_name(unicode_path), "file", legacy_name=info.orig_filename)
    elif guess and _needs_guess(info):
        entry = Entry(decode_name(raw, guess), "file", guessed_encoding=guess)
    else:
        entry = Entry(decode_name(raw, encoding), "file")
    entry.size = info.file_size
    # Windows keeps attributes of its own in the same bits.
    entry.executable = info.create_system in _UNIX_SYSTEMS and bool(mode & stat.S_IXUSR)
    if stat.S_ISLNK(mode):
        entry.kind = "symbolic link"
    elif stat.S_IFMT(mode) not in (0, stat.S_IFREG, stat.S_IFDIR):
        entry.kind = "device or other special file"
    elif entry.name.endswith(("/", "\\")) or stat.S_ISDIR(mode) or info.external_attr & _DOS_FOLDER:
        entry.kind = "folder"
    return entry


def zip_entries(
    file: IO[bytes], size: int, limits: Limits, name_encoding: str | None = None
) -> Iterator[Entry]:
    bounded: Any = _BoundedFile(file, size, limits)
    with _reading_headers(None):
        archive = zipfile.ZipFile(bounded)
    bounded.reading_directory, claimed = False, 0
    with archive:
        names = (
            [] if name_encoding else [_raw_name(info) for info in archive.infolist() if _needs_guess(info)]
        )
        guess = detect_name_encoding(names) if names else None
        for info in archive.infolist():
            entry = _entry(info, name_encoding, guess)
            claimed += info.compress_size
            # Entries that overlap could have the same bytes read thousands of times, and a folder's
            # content would be lost in silence.
            if claimed > size or (entry.kind == "folder" and entry.size):
                entry.chunks = _damaged_content(entry.name)
            elif entry.kind in ("file", "symbolic link"):
                entry.chunks = _content(archive, info, entry.name, limits)
            yield entry
