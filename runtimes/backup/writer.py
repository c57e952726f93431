"""Writing a backup's archive."""

import hashlib
import json
import os
import stat
import tarfile
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from runtimes.backup import archive
from runtimes.backup.shared_blocks import Shared
from runtimes.base.extents import data_extents
from runtimes.base.tools import SetupError

_NODE = f"{archive.DATA}/node/"


class Writer:
    """`tarfile` makes the headers only: it cannot leave out a file's holes."""

    def __init__(self, file: BinaryIO, **header: Any) -> None:
        self._file, self._hash = file, hashlib.sha256()
        self._linked: dict[tuple[int, ...], str] = {}
        self._last_tree = ""
        version = archive.SERVICES_FORMAT if "services" in header else archive.FORMAT
        self.add_bytes(archive.HEADER_NAME, json.dumps({"format": version, **header}).encode())

    def finish(self) -> None:
        self._file.write(archive.ending(self._hash.hexdigest()))

    def add_bytes(self, name: str, content: bytes) -> None:
        self.add_stream(name, len(content), [content])

    def add_stream(self, name: str, size: int, chunks: Iterable[bytes]) -> None:
        member = tarfile.TarInfo(name)
        member.size, member.mode = size, 0o600
        self._begin(member)
        written = 0
        for chunk in chunks:
            self._write(chunk)
            written += len(chunk)
        if written != size:
            raise SetupError(f"{name} changed while it was being copied. Try again.")
        self._write(bytes(-size % tarfile.BLOCKSIZE))

    def add_folder(self, name: str, path: Path) -> None:
        """The folder alone, without what is in it."""
        self._begin(_member(name, path.stat(), tarfile.DIRTYPE))

    def add_tree(self, name: str, path: Path, *, without: Container[str] = ()) -> None:
        """Links are not followed. `without` names children of `path` to leave out."""
        # A restore may leave out an entry of the store, and gives the node's files another owner than the
        # rest. Within the node's folder, checkpoints and forks share files such as /input.
        if not (name.startswith(_NODE) and self._last_tree.startswith(_NODE)):
            self._linked.clear()
        self._last_tree = name
        with suppress(FileNotFoundError):
            self._add(name, path, path.lstat().st_dev, without)

    def _add(self, name: str, path: Path, device: int, without: Container[str] = ()) -> None:
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            if status.st_dev != device:
                raise SetupError(f"{path} is still mounted, so it cannot be copied safely.")
            children = sorted(os.listdir(path))
            self._begin(_member(name, status, tarfile.DIRTYPE))
            for child in children:
                if child not in without:
                    # A draft may be renamed meanwhile. What a restore needs is held still.
                    with suppress(FileNotFoundError):
                        self._add(f"{name}/{child}", path / child, device)
        elif stat.S_ISLNK(status.st_mode):
            self._begin(_member(name, status, tarfile.SYMTYPE, os.readlink(path)))
        elif first_name := self._linked.get(_identity(status)):
            self._begin(_member(name, status, tarfile.LNKTYPE, first_name))
        elif stat.S_ISREG(status.st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
                self.add_file(name, path, file.fileno(), list(data_extents(file.fileno())), {})

    def add_file(
        self, name: str, path: Path, descriptor: int, extents: list[tuple[int, int]], shared: Shared
    ) -> None:
        status = os.fstat(descriptor)
        member = _member(name, status, tarfile.REGTYPE)
        stored_bytes, preface = sum(length for _, length in extents), b""
        if stored_bytes < status.st_size:
            shape = {"size": status.st_size, "extents": extents} | ({"shared": shared} if shared else {})
            preface = json.dumps(shape).encode() + b"\n"
            member.name += archive.SPARSE_SUFFIX
            member.pax_headers = {**member.pax_headers, "comment": archive.SPARSE_COMMENT}
        member.size = len(preface) + stored_bytes
        self._begin(member)
        self._write(preface)
        for offset, length in extents:
            end = offset + length
            while offset < end:
                chunk = os.pread(descriptor, min(archive.CHUNK_BYTES, end - offset), offset)
                if not chunk:
                    raise SetupError(f"{path} shrank while it was being copied. Try again.")
                self._write(chunk)
                offset += len(chunk)
        self._write(bytes(-member.size % tarfile.BLOCKSIZE))
        if status.st_nlink > 1:
            self._linked[_identity(status)] = name

    def _begin(self, member: tarfile.TarInfo) -> None:
        self._write(member.tobuf(tarfile.PAX_FORMAT, "utf-8"))

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """Not by number alone, since a session that is deleted meanwhile leaves its numbers to other files."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _member(name: str, status: os.stat_result, kind: bytes, target: str = "") -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.linkname, member.mode = kind, target, stat.S_IMODE(status.st_mode)
    member.uid, member.gid = status.st_uid, status.st_gid
    member.mtime, nanoseconds = divmod(status.st_mtime_ns, 10**9)
    if nanoseconds:
        # The node orders a session's commands by these.
        member.pax_headers = {"mtime": f"{member.mtime}.{nanoseconds:09}"}
    return member
