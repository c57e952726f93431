"""The entries of a tar.

tarfile decodes each header, but does not walk the archive: it takes a damaged header for the end, and reads
a pax header or a long name whole, whatever size that claims.
"""

import re
import stat
import tarfile
from collections.abc import Iterator

from sessions.formats.archives.compression import reporting_damage
from sessions.formats.archives.entries import (
    CHUNK_BYTES,
    MAKE_AGAIN,
    MIB,
    BadArchive,
    Entry,
    Limits,
    amount,
    damaged,
    quoted,
)
from sessions.formats.encoding import decode_name

BLOCK = tarfile.BLOCKSIZE
MAX_HEADER_BYTES = MIB
MAX_ALL_HEADER_BYTES = 64 * MIB
MAX_PADDING_BYTES = 16 * MIB

_PAX_TYPES = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
# Neither a global pax header, which is where git puts the commit, nor a volume label is about a file.
_IGNORED_TYPES = (tarfile.XGLTYPE, tarfile.GNUTYPE_LONGLINK, b"V")
_PAX_RECORD = re.compile(rb"(\d{1,8}) ")


class _Stream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._held = chunks, memoryview(b"")

    def read(self, size: int) -> bytes:
        """Short only at the end."""
        parts = []
        while size and (held := self._held or memoryview(next(self._chunks, b""))):
            parts.append(held[:size])
            self._held, size = held[size:], size - len(parts[-1])
        return b"".join(parts)

    def exactly(self, size: int) -> bytes:
        if len(data := self.read(size)) < size:
            raise EOFError
        return data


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
        if key in (b"path", b"size", b"GNU.sparse.name"):
            fields[key] = value
        if key.startswith(b"GNU.sparse."):
            fields[b"sparse"] = b"yes"
    return fields


class _Walk:
    def __init__(self, chunks: Iterator[bytes], limits: Limits, name_encoding: str | None) -> None:
        self._stream, self._limits, self._encoding = _Stream(chunks), limits, name_encoding
        self._header_bytes = 0
        self._last: str | None = None

    def __iter__(self) -> Iterator[Entry]:
        with reporting_damage(None, self._limits):
            block = self._stream.read(BLOCK)
        if block.strip(b"\0") and not header_of(block):
            raise BadArchive("is a compressed file with no tar inside. Upload it without unpacking.")
        while True:
            with reporting_damage(None, self._limits):
                try:
                    entry = self._next(block or self._stream.exactly(BLOCK))
                except EOFError:
                    where = f" after {quoted(self._last)}" if self._last else ""
                    raise BadArchive(f"is damaged or cut short{where}. {MAKE_AGAIN}") from None
            if entry is None:
                return
            block, self._last = b"", entry.name
            yield entry

    def _next(self, block: bytes) -> Entry | None:
        fields: dict[bytes, bytes] = {}
        while header := header_of(block):
            if header.type in _PAX_TYPES:
                fields |= _pax_fields(self._extension(header))
            elif header.type == tarfile.GNUTYPE_LONGNAME:
                fields[b"long name"] = self._extension(header).partition(b"\0")[0]
            elif header.type in _IGNORED_TYPES:
                self._extension(header)
            else:
                return self._entry(header, fields)
            block = self._stream.exactly(BLOCK)
        # Reading to the very end has the decompressor verify its checksum.
        for _ in range(MAX_PADDING_BYTES // CHUNK_BYTES):
            if fields or block.strip(b"\0"):
                break
            if not (block := self._stream.read(CHUNK_BYTES)):
                return None
        raise EOFError

    def _extension(self, header: tarfile.TarInfo) -> bytes:
        # Empty ones count too, or a chain of them could go on for ever.
        self._header_bytes += max(header.size, BLOCK // 2)
        if header.size > MAX_HEADER_BYTES or self._header_bytes > MAX_ALL_HEADER_BYTES:
            raise BadArchive(
                f"has extended headers of over {amount(MAX_HEADER_BYTES)} each, or "
                f"{amount(MAX_ALL_HEADER_BYTES)} in all. Make it with `tar --no-xattrs`."
            )
        return self._stream.exactly(header.size + -header.size % BLOCK)[: header.size]

    def _name(self, header: tarfile.TarInfo, fields: dict[bytes, bytes]) -> str:
        if raw := fields.get(b"GNU.sparse.name") or fields.get(b"path"):
            # A pax name should be UTF-8, but tar copies the bytes of one that it cannot convert.
            is_utf8 = raw.decode(errors="ignore").encode() == raw
            return decode_name(raw, None if is_utf8 else self._encoding)
        return decode_name(fields.get(b"long name") or header.name.encode("latin-1"), self._encoding)

    def _entry(self, header: tarfile.TarInfo, fields: dict[bytes, bytes]) -> Entry:
        name, nothing = self._name(header, fields), iter(())
        if header.type == tarfile.GNUTYPE_SPARSE or b"sparse" in fields:
            raise BadArchive(
                "is stored as a sparse file. Make the archive without `--sparse`, "
                "or on macOS with `--no-read-sparse`.",
                name,
            )
        if header.isdir():
            return Entry(name, "folder", False, nothing)
        if header.issym() or header.islnk():
            return Entry(name, "symbolic link" if header.issym() else "hard link", False, nothing)
        if not header.isreg():
            return Entry(name, "device or other special file", False, nothing)
        if not re.fullmatch(rb"\d{1,30}", size := fields.get(b"size") or b"%d" % header.size):
            raise damaged(name)
        return Entry(name, "file", bool(header.mode & stat.S_IXUSR), self._content(name, int(size)))

    def _content(self, name: str, size: int) -> Iterator[bytes]:
        with reporting_damage(name, self._limits):
            for done in range(0, size, CHUNK_BYTES):
                yield self._stream.exactly(min(CHUNK_BYTES, size - done))
            self._stream.exactly(-size % BLOCK)


def tar_entries(chunks: Iterator[bytes], limits: Limits, name_encoding: str | None) -> Iterator[Entry]:
    """Each entry's content must be read to its end before the next is asked for."""
    return iter(_Walk(chunks, limits, name_encoding))
