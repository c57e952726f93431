"""Verifying and unpacking a backup's archive."""

import hashlib
import json
import os
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, BinaryIO, Literal

from runtimes.backup import archive, encryption
from runtimes.base.extents import clone_range
from runtimes.base.tools import SetupError

MAX_HEADER_BYTES = 64 * 1024

Owner = tuple[int, int]
# Where a name is unpacked and who gets it, if not its own owner. None leaves it out.
Placement = Callable[[str], tuple[Path, Owner | None] | None]


class Reader:
    """It exists only for an archive that is whole, of a known format, and stays within its folders.

    Each pass reads from the start and never seeks, so an encrypted archive needs no decrypted copy.
    """

    def __init__(self, file: BinaryIO, identities: Sequence[encryption.Identity] = ()) -> None:
        self._file, self._identities = file, identities
        self.encrypted = file.read(len(encryption.MAGIC)) == encryption.MAGIC
        if self.encrypted and not identities:
            raise SetupError(f"{file.name} is encrypted. Name the file of its secret key with --identity.")
        with self._from_start() as plain:
            start = plain.read(tarfile.BLOCKSIZE + MAX_HEADER_BYTES)
            self.header = self._read_header(start)
            self._check_sum(start, plain)
        self.sizes: dict[str, int] = {}
        with self._opened() as tar:
            for name, member in self._members(tar):
                if _is_sparse(member):
                    self._check_shared(name, _shape(_content(tar, member), member))
                if not _is_object(name):
                    self.sizes[name] = member.size
        if (archive.DUMP if "database" in self.header["services"] else archive.SQLITE) not in self.sizes:
            raise self._damaged("it has no database")
        if "storage" in self.header["services"] and archive.INVENTORY not in self.sizes:
            raise self._damaged("it has no list of objects")

    def _damaged(self, why: str) -> SetupError:
        return SetupError(f"The backup {self._file.name} is damaged or incomplete: {why}. Use another.")

    def _check_shared(self, name: str, shape: dict[str, Any]) -> None:
        for source in shape.get("shared", ()):
            if not (_in_pool(name) and _in_pool(source) and source in self.sizes):
                raise self._damaged(f"{name!r} shares blocks with no volume of the backup")

    def _from_start(self) -> AbstractContextManager[BinaryIO]:
        self._file.seek(0)
        if self.encrypted:
            return encryption.decrypting(self._file, self._identities)
        return nullcontext(self._file)

    def _read_header(self, start: bytes) -> dict[str, Any]:
        try:
            member = tarfile.TarInfo.frombuf(start[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
        except tarfile.HeaderError:
            member = None
        if member is None or member.name != archive.HEADER_NAME:
            raise SetupError(f"{self._file.name} is not a Stockade backup, or its start is damaged.")
        try:
            header = json.loads(start[tarfile.BLOCKSIZE :][: member.size])
            if header["format"] not in archive.READABLE_FORMATS:
                raise SetupError(
                    f"{self._file.name} has format {header['format']!r}, and this release reads up to format "
                    f"{archive.SERVICES_FORMAT}. Restore it with the release that took it, or a later one."
                )
            return {
                "taken_at": str(header["taken_at"]),
                "services": [name for name in ("database", "storage") if name in header.get("services", ())],
                "objects": bool(header.get("objects")),
            }
        except (ValueError, LookupError, TypeError):
            raise self._damaged("its header cannot be read") from None

    def _check_sum(self, start: bytes, rest: BinaryIO) -> None:
        digest, chunk, ending = hashlib.sha256(), start, b""
        while chunk:
            ending += chunk
            digest.update(ending[: -archive.ENDING_BYTES])
            ending, chunk = ending[-archive.ENDING_BYTES :], rest.read(archive.CHUNK_BYTES)
        if ending != archive.ending(digest.hexdigest()):
            raise self._damaged("it does not match its checksum")

    @contextmanager
    def _opened(self) -> Iterator[tarfile.TarFile]:
        mode: Literal["r|", "r:"] = "r|" if self.encrypted else "r:"
        try:
            with self._from_start() as plain, tarfile.open(fileobj=plain, mode=mode, encoding="utf-8") as tar:
                yield tar
        except (tarfile.TarError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            raise self._damaged(f"it cannot be read ({error})") from error

    def _members(self, tar: tarfile.TarFile) -> Iterator[tuple[str, tarfile.TarInfo]]:
        """Each lies in a folder that an earlier member made, so nothing is written through a link."""
        kinds: dict[str, bytes] = {}
        tops = dict.fromkeys((archive.DATA, archive.STORE, archive.POOL), tarfile.DIRTYPE)
        tops |= dict.fromkeys((archive.KEY, archive.DUMP, archive.INVENTORY), tarfile.REGTYPE)
        tar.next()
        while (member := tar.next()) and member.name != archive.CHECKSUM_NAME:
            # tarfile would remember every header, and there may be millions.
            tar.members.clear()  # type: ignore[attr-defined]
            # These never reach a disk, and are too many to remember.
            if _is_object(member.name) and member.type == tarfile.REGTYPE and not _is_sparse(member):
                yield member.name, member
                continue
            name = member.name.removesuffix(archive.SPARSE_SUFFIX) if _is_sparse(member) else member.name
            parent, slash, last = name.rpartition("/")
            placed = kinds.get(parent) == tarfile.DIRTYPE if slash else tops.get(name) == member.type
            if not placed or last in ("", ".", "..") or "\0" in name or name in kinds:
                raise self._damaged(f"{name!r} is not a path that a backup has")
            if member.type not in (tarfile.DIRTYPE, tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE):
                raise self._damaged(f"{name!r} is not a file, a folder or a link")
            if _in_pool(name) and not (member.isreg() or member.isdir()):
                raise self._damaged(f"{name!r} is not a volume")
            if member.islnk() and kinds.get(member.linkname) != tarfile.REGTYPE:
                raise self._damaged(f"{name!r} is a link to no file of the backup")
            kinds[name] = member.type
            yield name, member
        if member is None:
            raise self._damaged("it ends early")

    def read(self, wanted: str) -> bytes:
        with self._opened() as tar:
            member = next(member for name, member in self._members(tar) if name == wanted)
            return _content(tar, member).read()

    def objects(self) -> Iterator[tuple[str, IO[bytes]]]:
        """Each by its name below the bucket's prefix. It can be read until the next is asked for."""
        with self._opened() as tar:
            for name, member in self._members(tar):
                if _is_object(name):
                    yield name.removeprefix(f"{archive.OBJECTS}/"), _content(tar, member)

    def unpack(self, place: Placement) -> None:
        folders = []
        with self._opened() as tar:
            for name, member in self._members(tar):
                if (placement := place(name)) is None:
                    continue
                path, owner = placement
                if member.isdir():
                    path.mkdir(mode=0o700, exist_ok=name.split("/")[0] == archive.POOL)
                    folders.append((path, member, owner))
                elif member.islnk():
                    if (original := place(member.linkname)) is None:
                        raise self._damaged(f"{name!r} is a link to another part of the backup")
                    os.link(original[0], path, follow_symlinks=False)
                else:
                    if member.issym():
                        path.symlink_to(member.linkname)
                    else:
                        _write_file(path, _content(tar, member), member, place)
                    _set_attributes(path, member, owner)
        # Last, since filling a folder changes its time.
        for folder in reversed(folders):
            _set_attributes(*folder)


def _is_object(name: str) -> bool:
    return bool(archive.OBJECT_NAME.fullmatch(name))


def _in_pool(name: str) -> bool:
    return name.startswith(f"{archive.POOL}/")


def _is_sparse(member: tarfile.TarInfo) -> bool:
    return member.pax_headers.get("comment") == archive.SPARSE_COMMENT


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    content = tar.extractfile(member)
    assert content is not None
    return content


def _shape(content: IO[bytes], member: tarfile.TarInfo) -> dict[str, Any]:
    whole = {"size": member.size, "extents": [(0, member.size)]}
    return dict(json.loads(content.readline())) if _is_sparse(member) else whole


def _write_file(path: Path, content: IO[bytes], member: tarfile.TarInfo, place: Placement) -> None:
    shape = _shape(content, member)
    with open(path, "xb") as file:
        file.truncate(shape["size"])
        for name, ranges in shape.get("shared", {}).items():
            placement = place(name)
            assert placement
            with open(placement[0], "rb") as source:
                for offset, length, source_offset in ranges:
                    clone_range(source.fileno(), source_offset, file.fileno(), offset, length)
        for offset, length in shape["extents"]:
            file.seek(offset)
            while length:
                if not (chunk := content.read(min(archive.CHUNK_BYTES, length))):
                    raise ValueError(f"{member.name!r} is cut short")
                length -= file.write(chunk)


def _set_attributes(path: Path, member: tarfile.TarInfo, owner: Owner | None) -> None:
    # The owner first: changing it clears the setuid bit.
    os.chown(path, *(owner or (member.uid, member.gid)), follow_symlinks=False)
    if not member.issym():
        path.chmod(member.mode)
    changed_ns = int(Decimal(member.pax_headers.get("mtime", member.mtime)) * 10**9)
    os.utime(path, ns=(changed_ns, changed_ns), follow_symlinks=False)
