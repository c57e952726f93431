"""The entries of a tar.

tarfile decodes each header, but does not walk the archive: it takes a damaged header for the end, and reads
a pax header or a long name whole, whatever size that claims.
"""

import os
import re
import stat
import tarfile
from collections.abc import Callable, Iterator
from typing import IO

from runtimes.base.sizes import MIB
from sessions.formats.archives.compression import decompressed, method_of, reporting_damage
from sessions.formats.archives.entries import (
    CHUNK_BYTES,
    MAKE_AGAIN,
    BadArchive,
    Entry,
    Limits,
    OverLimit,
    UnknownFormat,
    damaged,
    decode_name,
    is_utf8,
    quoted,
    size_text,
)

BLOCK = tarfile.BLOCKSIZE
MAX_HEADER_BYTES = MIB
MAX_PADDING_BYTES = 16 * MIB
# Seeking past the largest file that ext4 can hold, 16 TiB, is an error.
MAX_ENTRY_BYTES = 2**42

_PAX_TYPES = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
# Neither a global pax header, which is where git puts the commit, nor a volume label is about a file.
_IGNORED_TYPES = (tarfile.XGLTYPE, b"V")
_LONG_FIELDS = {tarfile.GNUTYPE_LONGNAME: b"long name", tarfile.GNUTYPE_LONGLINK: b"linkpath"}
_PAX_RECORD = re.compile(rb"(\d{1,8}) ")


class _Stream:
    """Reads chunks as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._buffer = chunks, memoryview(b"")

    def read(self, size: int) -> bytes:
        """Short only at the end."""
        parts = []
        while size and (buffer := self._buffer or memoryview(next(self._chunks, b""))):
            parts.append(buffer[:size])
            self._buffer, size = buffer[size:], size - len(parts[-1])
        return b"".join(parts)


def header_of(block: bytes) -> tarfile.TarInfo | None:
    try:
        # Latin-1 keeps the bytes of the name.
        header = tarfile.TarInfo.frombuf(block, "latin-1", "strict")
    except tarfile.HeaderError:
        return None
    return header if header.size >= 0 else None


def _pax_fields(data: bytes) -> dict[bytes, bytes]:
    fields, at = {}, 0
    while at < len(data) and data[at]:
        record = _PAX_RECORD.match(data, at)
        if not record or not data[record.end() : (at := at + int(record[1]))].endswith(b"\n"):
            raise EOFError
        key, _, value = data[record.end() : at - 1].partition(b"=")
        if key in (b"path", b"linkpath", b"size", b"GNU.sparse.name"):
            fields[key] = value
        if key.startswith(b"GNU.sparse."):
            fields[b"sparse"] = b"yes"
    return fields


class _TarReader:
    def __init__(self, source: IO[bytes] | _Stream, limits: Limits, name_encoding: str | None) -> None:
        self._source, self._limits, self._encoding = source, limits, name_encoding
        # What is left of the last entry's content and padding.
        self._unread = 0
        self._header_bytes = 0
        self._last: str | None = None

    def __iter__(self) -> Iterator[Entry]:
        with reporting_damage(None, self._limits):
            block = self._source.read(BLOCK)
        if block.strip(b"\0") and not header_of(block):
            raise UnknownFormat("is a compressed file with no tar inside. Upload it without unpacking.")
        while True:
            with reporting_damage(None, self._limits):
                try:
                    self._skip_unread()
                    entry = self._next(block or self._read_exactly(BLOCK))
                except EOFError:
                    where = f" after {quoted(self._last)}" if self._last else ""
                    raise BadArchive(f"is damaged or cut short{where}. {MAKE_AGAIN}") from None
            if entry is None:
                return
            block, self._last = b"", entry.name
            yield entry

    def _read_exactly(self, size: int) -> bytes:
        if len(data := self._source.read(size)) < size:
            raise EOFError
        return data

    def _read_content(self, size: int) -> bytes:
        self._unread -= size
        return self._read_exactly(size)

    def _skip_unread(self) -> None:
        if self._unread and not isinstance(self._source, _Stream):
            self._source.seek(self._unread, os.SEEK_CUR)
            self._unread = 0
        while self._unread:
            self._read_content(min(self._unread, CHUNK_BYTES))

    def _next(self, block: bytes) -> Entry | None:
        fields: dict[bytes, bytes] = {}
        while header := header_of(block):
            if header.type in _PAX_TYPES:
                fields |= _pax_fields(self._extension(header))
            elif header.type in _LONG_FIELDS:
                fields[_LONG_FIELDS[header.type]] = self._extension(header).partition(b"\0")[0]
            elif header.type in _IGNORED_TYPES:
                self._extension(header)
            else:
                return self._entry(header, fields)
            block = self._read_exactly(BLOCK)
        # Reading to the very end has the decompressor verify its checksum.
        for _ in range(MAX_PADDING_BYTES // CHUNK_BYTES):
            if fields or block.strip(b"\0"):
                break
            if not (block := self._source.read(CHUNK_BYTES)):
                return None
        raise EOFError

    def _extension(self, header: tarfile.TarInfo) -> bytes:
        # Empty ones count too, or a chain of them could go on for ever.
        self._header_bytes += max(header.size, BLOCK // 2)
        if header.size > MAX_HEADER_BYTES or self._header_bytes > self._limits.tar_header_bytes:
            raise OverLimit(
                f"has extended headers of over {size_text(MAX_HEADER_BYTES)} each, or "
                f"{size_text(self._limits.tar_header_bytes)} in all. Make it with `tar --no-xattrs`."
            )
        return self._read_exactly(header.size + -header.size % BLOCK)[: header.size]

    def _name(self, header: tarfile.TarInfo, fields: dict[bytes, bytes]) -> str:
        if raw := fields.get(b"GNU.sparse.name") or fields.get(b"path"):
            # A pax name should be UTF-8, but tar copies the bytes of one that it cannot convert.
            return decode_name(raw, None if is_utf8(raw) else self._encoding)
        return decode_name(fields.get(b"long name") or header.name.encode("latin-1"), self._encoding)

    def _entry(self, header: tarfile.TarInfo, fields: dict[bytes, bytes]) -> Entry:
        name = self._name(header, fields)
        if header.isdir():
            return Entry(name.rstrip("/") + "/", "folder")
        if header.issym() or header.islnk():
            target = decode_name(fields.get(b"linkpath") or header.linkname.encode("latin-1"))
            return Entry(name, "symbolic link" if header.issym() else "hard link", link_target=target)
        if not header.isreg():
            return Entry(name, "device or other special file")
        digits = fields.get(b"size") or b"%d" % header.size
        if not re.fullmatch(rb"\d{1,30}", digits) or (size := int(digits)) > MAX_ENTRY_BYTES:
            raise damaged(name)
        self._unread = size + -size % BLOCK
        if header.type == tarfile.GNUTYPE_SPARSE or b"sparse" in fields:
            return Entry(name, "sparse file", size)
        return Entry(name, "file", size, self._content(name, size), bool(header.mode & stat.S_IXUSR))

    def _content(self, name: str, size: int) -> Iterator[bytes]:
        with reporting_damage(name, self._limits):
            for done in range(0, size, CHUNK_BYTES):
                yield self._read_content(min(CHUNK_BYTES, size - done))
            self._read_content(-size % BLOCK)


def tar_entries(
    file: IO[bytes], limits: Limits, name_encoding: str | None = None, meter: Callable[[bytes], bytes] = bytes
) -> Iterator[Entry]:
    """A plain or compressed tar. `meter` sees each chunk that goes into or comes out of a decompressor."""
    file.seek(0)
    start = file.read(BLOCK)
    file.seek(0)
    if header_of(start):
        return iter(_TarReader(file, limits, name_encoding))
    if method := method_of(start):
        chunks = decompressed(lambda size: meter(file.read(size)), method, limits)
        return iter(_TarReader(_Stream(map(meter, chunks)), limits, name_encoding))
    raise UnknownFormat(
        "is neither a zip nor a tar (plain, gzip, bzip2, xz or zstd). "
        "Make one of those, or upload the file without unpacking."
    )
