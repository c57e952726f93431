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
from sessions.formats.archives.entries import CHUNK_BYTES, MIB, BadArchive, Entry, Limits, amount, damaged
from sessions.formats.encoding import decode_name

MAX_DIRECTORY_BYTES = 24 * MIB

_DIRECTORY_RECORD = b"PK\x01\x02"
_METHODS: dict[int, Method | None] = {0: None, 8: "deflate", 12: "bzip2", 93: "zstd", 95: "xz"}
_ENCRYPTED_FLAGS, _UTF8_FLAG = 0x41, 0x800
_UNICODE_PATH_FIELD = 0x7075
_UNIX_SYSTEMS = (3, 19)
_DOS_FOLDER = 0x10


class _Guarded:
    """zipfile reads the whole directory at once, and makes an object of each record, before any check."""

    def __init__(self, file: IO[bytes], size: int, limits: Limits) -> None:
        self._file, self._size, self._limits = file, size, limits
        self.tell, self.seekable = file.tell, file.seekable
        self.listing = True

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence == 0 and not 0 <= offset <= self._size:
            raise zipfile.BadZipFile
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        if size > MAX_DIRECTORY_BYTES:
            raise BadArchive(f"has a list of entries of over {amount(MAX_DIRECTORY_BYTES)}. Split it.")
        data = self._file.read(size if size >= 0 else MAX_DIRECTORY_BYTES)
        is_directory = self.listing and data.startswith(_DIRECTORY_RECORD)
        if is_directory and data.count(_DIRECTORY_RECORD) > self._limits.entries:
            raise BadArchive(f"has over {self._limits.entries:,} entries. Leave some out, or split it.")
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


def _name(info: zipfile.ZipInfo, encoding: str | None) -> str:
    # Not `filename`, which is cut at a NUL.
    if info.flag_bits & _UTF8_FLAG:
        return info.orig_filename
    raw = info.orig_filename.encode("cp437")
    if unicode_path := _unicode_path(info.extra, raw):
        return decode_name(unicode_path, None)
    return decode_name(raw, encoding, from_windows=info.create_system not in _UNIX_SYSTEMS)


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


def _entry(archive: zipfile.ZipFile, info: zipfile.ZipInfo, name: str, limits: Limits) -> Entry:
    mode, nothing = info.external_attr >> 16, iter(())
    if stat.S_ISLNK(mode):
        return Entry(name, "symbolic link", False, nothing)
    if stat.S_IFMT(mode) not in (0, stat.S_IFREG, stat.S_IFDIR):
        return Entry(name, "device or other special file", False, nothing)
    if name.endswith(("/", "\\")) or stat.S_ISDIR(mode) or info.external_attr & _DOS_FOLDER:
        # Taking it for a folder would silently lose the content.
        if info.file_size:
            raise damaged(name)
        return Entry(name, "folder", False, nothing)
    # Windows keeps attributes of its own in the same bits.
    executable = info.create_system in _UNIX_SYSTEMS and bool(mode & stat.S_IXUSR)
    return Entry(name, "file", executable, _content(archive, info, name, limits))


def zip_entries(file: IO[bytes], size: int, limits: Limits, name_encoding: str | None) -> Iterator[Entry]:
    guarded: Any = _Guarded(file, size, limits)
    with _reading_headers(None):
        archive = zipfile.ZipFile(guarded)
    guarded.listing, claimed = False, 0
    with archive:
        for info in archive.infolist():
            name = _name(info, name_encoding)
            # Entries that overlap could have the same bytes read thousands of times.
            if (claimed := claimed + info.compress_size) > size:
                raise damaged(name)
            yield _entry(archive, info, name, limits)
