"""Applies an image's layers to a tree. They are untrusted, and their content goes into one temporary file."""

import gzip
import io
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import zstandard

from runtimes.base.tools import SetupError
from runtimes.images.tree import Node, Tree

DEFAULT_MAX_BYTES = 16 * 2**30
MAX_ENTRIES = 1_000_000
MAX_PATH_BYTES = 2048
MAX_HEADER_BYTES = 2**20
RESERVED_BYTES = 2**30
WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"
_UNREADABLE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError, EOFError, RecursionError)


class _LimitedReader(io.RawIOBase):
    """Limits reads, since tarfile loads a header of any length into memory."""

    def __init__(self, source: Any) -> None:
        self._source, self.bytes_left, self.total = source, MAX_HEADER_BYTES, 0

    def read(self, size: int = -1) -> bytes:
        data: bytes = self._source.read(size)
        self.bytes_left -= len(data)
        self.total += len(data)
        if self.bytes_left < 0:
            raise SetupError(f"A layer has a header of more than {MAX_HEADER_BYTES} bytes.")
        return data


class _Section(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file, self._at, self._end = file, start, end

    def read(self, size: int = -1) -> bytes:
        left = self._end - self._at
        data = os.pread(self._file.fileno(), left if size < 0 else min(size, left), self._at)
        self._at += len(data)
        return data


@contextmanager
def unpacked(
    layers: list[Path],
    scratch: Path,
    max_bytes: int = DEFAULT_MAX_BYTES,
    on_size: Callable[[int], None] | None = None,
) -> Iterator[Tree]:
    """`on_size` is told each new total before the content is written."""
    with tempfile.TemporaryFile(dir=scratch) as spool:
        # The content is on the disk twice until the image is in place.
        unpacker = _Unpacker(
            spool, max_bytes, on_size, free_bytes=(shutil.disk_usage(scratch).free - RESERVED_BYTES) // 2
        )
        for number, layer in enumerate(layers, 1):
            try:
                with layer.open("rb") as file:
                    unpacker.apply(_LimitedReader(_decompressed(file)))
            except (*_UNREADABLE, ValueError, OverflowError) as error:
                raise SetupError(f"Layer {number} is not a readable tar archive: {error!s:.200}") from error
        spool.flush()
        yield unpacker.tree


def _decompressed(file: io.BufferedReader) -> Any:
    if file.peek(4).startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if file.peek(4).startswith(b"\x28\xb5\x2f\xfd"):
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return file


class _Unpacker:
    def __init__(
        self, spool: IO[bytes], max_bytes: int, on_size: Callable[[int], None] | None, free_bytes: int
    ) -> None:
        self.tree, self._on_size = Tree(), on_size
        self._spool, self._max_bytes, self._free_bytes = spool, max_bytes, free_bytes
        self._entries = self._bytes = 0
        # What the present layer has put in each folder. A whiteout hides only what lies below.
        self._added: set[tuple[Node, str]] = set()

    def apply(self, source: _LimitedReader) -> None:
        self._added, counted = set(), 0
        with tarfile.open(fileobj=source, mode="r|") as tar:
            while member := tar.next():
                self._count(source.total - counted + member.size)
                source.bytes_left = member.size + MAX_HEADER_BYTES
                self._add(member, tar)
                source.bytes_left, counted = MAX_HEADER_BYTES, source.total
                # Otherwise tarfile would keep every header.
                vars(tar).update(members=[], pax_headers={})
        self._count(0)

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._on_size:
            self._on_size(self._bytes)
        if self._entries + self.tree.folders_made > MAX_ENTRIES:
            raise SetupError(f"The image has more than {MAX_ENTRIES} files and folders.")
        if self._bytes > self._max_bytes:
            raise SetupError(f"The image unpacks to more than {self._max_bytes // 2**20} MiB. See --max-mb.")
        if self._bytes > self._free_bytes:
            raise SetupError("The store's disk is too full: an image needs twice its size, and 1 GiB more.")

    def _add(self, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        self._entries += 1
        if member.size < 0 or not (0 <= member.uid < 2**32 - 1 and 0 <= member.gid < 2**32 - 1):
            raise SetupError(f"The image's {member.name[:200]!r} has an impossible size or owner.")
        if not (parts := _parts_of(member.name)):
            return
        parent, name = "/".join(parts[:-1]), parts[-1]
        if name.startswith(WHITEOUT):
            if folder := self.tree.find(parent):
                for hidden in list(folder.children) if name == OPAQUE else [name.removeprefix(WHITEOUT)]:
                    self._hide(folder, hidden)
            return
        node, folder = self._node_for(member, tar), self.tree.folder(parent)
        earlier = folder.children.pop(name, None)
        if node and earlier and node.kind == earlier.kind == "folder":
            for field in ("mode", "uid", "gid", "mtime"):
                setattr(earlier, field, getattr(node, field))
            node = earlier
        if node:
            folder.children[name] = node
            self._added.add((folder, name))

    def _hide(self, folder: Node, name: str) -> None:
        if node := folder.children.get(name):
            for child in list(node.children):
                self._hide(node, child)
            if not node.children and (folder, name) not in self._added:
                del folder.children[name]

    def _node_for(self, member: tarfile.TarInfo, tar: tarfile.TarFile) -> Node | None:
        """None for a device or a FIFO. No setuid or setgid bit is kept."""
        mtime = min(max(int(member.mtime), 0), 2**32)
        make = partial(Node, mode=member.mode & 0o1777, uid=member.uid, gid=member.gid, mtime=mtime)
        if member.isdir():
            return make("folder")
        if member.issym():
            if not member.linkname:
                raise SetupError(f"The image's link {member.name[:200]!r} has no target.")
            return make("link", mode=0o777, target=checked_path(member.linkname))
        if member.islnk():
            *parents, name = _parts_of(member.linkname) or [""]
            folder = self.tree.find("/".join(parents))
            if not folder or name not in folder.children or folder.children[name].kind == "folder":
                raise SetupError(f"The hard link {member.name[:200]!r} names no file of the image.")
            return folder.children[name]
        if not member.isreg() or (content := tar.extractfile(member)) is None:
            return None
        start = self._spool.tell()
        shutil.copyfileobj(content, self._spool, 2**16)
        section: Any = partial(_Section, self._spool, start, start + member.size)
        return make("file", size=member.size, open=section)


def checked_path(path: str) -> str:
    if "\0" in path or len(os.fsencode(path)) > MAX_PATH_BYTES:
        raise SetupError(f"The image's path {path[:200]!r} has a NUL, or more than {MAX_PATH_BYTES} bytes.")
    return path


def _parts_of(path: str) -> list[str]:
    """An absolute path starts at the image's root."""
    parts = [part for part in checked_path(path).split("/") if part not in ("", ".")]
    if ".." in parts:
        raise SetupError(f"The image's path {path[:200]!r} has `..` in it.")
    return parts
