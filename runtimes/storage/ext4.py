"""Reads a volume as its guest would find it after a crash, without mounting or changing it.

What the guest has flushed may be only in the journal so far. libext2fs and its tools can replay a journal
only by writing to the disk, and the guest is still using this one.
"""

import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

BLOCK_BYTES = 4096
# All that a microVM's volume is made with, apart from its journal.
FEATURES = (
    "extent,dir_index,filetype,ext_attr,sparse_super,large_file,huge_file,flex_bg,dir_nlink,extra_isize"
)
FEATURES += ",uninit_bg"
MAX_EXTENT_DEPTH = 5
COPY_BLOCKS = 256

_META_BG, _64BIT = 0x10, 0x80
# With filetype, needs recovery, extent, flex_bg and metadata_csum_seed.
_KNOWN_INCOMPATIBLE = _META_BG | _64BIT | 0x2 | 0x4 | 0x40 | 0x200 | 0x2000
_ROOT_INODE, _JOURNAL_INODE, _INODE_BYTES = 2, 8, 256
_BASE_INODE_BYTES, _XATTR_MAGIC, _TRUSTED_XATTRS = 128, b"\0\0\x02\xea", 4
_UNWRITTEN = 32768
_JOURNAL_MAGIC, _DESCRIPTOR, _COMMIT, _REVOKE = b"\xc0\x3b\x39\x98", 1, 2, 5
_JOURNAL_REVOKES, _JOURNAL_64BIT, _JOURNAL_CHECKSUMS = 0x1, 0x2, 0x10
_ESCAPED, _SAME_UUID, _LAST_TAG = 1, 2, 8


class Damaged(Exception):
    """The volume is not as ext4 would leave it."""


class Extent(NamedTuple):
    first: int
    blocks: int
    on_disk: int


class Inode(NamedTuple):
    status: os.stat_result
    extent_root: bytes
    raw: bytes


class Filesystem:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._blocks = os.fstat(descriptor).st_size // BLOCK_BYTES
        # For each block with a newer copy in the journal: where that is, and whether it is escaped.
        self._newer: dict[int, tuple[int, bool]] = {}
        head = self.block(0)[1024:]
        shift, self._per_group, magic, inode_bytes, features = struct.unpack_from(
            "<24xI12xI12xH30xH6xI", head
        )
        if (magic, 1024 << min(shift, 8), inode_bytes) != (0xEF53, BLOCK_BYTES, _INODE_BYTES):
            raise Damaged("its superblock is wrong")
        if features & ~_KNOWN_INCOMPATIBLE or not self._per_group:
            raise Damaged("it has features that it was not made with")
        self._group_bytes = struct.unpack_from("<254xH", head)[0] if features & _64BIT else 32
        if self._group_bytes not in (32, 64):
            raise Damaged("its superblock is wrong")
        self._inode_tables: dict[int, int] = {}
        self._newer = self._read_journal()
        # The journal may have a newer copy of the descriptor that led to it.
        self._inode_tables.clear()

    def read(self, first: int, count: int) -> bytes:
        if first + count > self._blocks:
            raise Damaged("it refers to a block past its end")
        return os.pread(self._descriptor, count * BLOCK_BYTES, first * BLOCK_BYTES)

    def block(self, number: int) -> bytes:
        place, escaped = self._newer.get(number, (number, False))
        data = self.read(place, 1)
        return _JOURNAL_MAGIC + data[4:] if escaped else data

    def data(self, first: int, count: int) -> bytes:
        if self._newer.keys().isdisjoint(range(first, first + count)):
            return self.read(first, count)
        return b"".join(map(self.block, range(first, first + count)))

    def inode(self, number: int) -> Inode:
        group, index = divmod(number - 1, self._per_group)
        block, offset = divmod(index * _INODE_BYTES, BLOCK_BYTES)
        raw = self.block(self._inode_table(group) + block)[offset : offset + _INODE_BYTES]
        mode, uid, size, gid, links, sectors, extent_root = struct.unpack_from("<HHI16xHHI8x60s", raw)
        size_high, sectors_high, uid_high, gid_high = struct.unpack_from("<108xI4xH2xHH", raw)
        owner = (uid | uid_high << 16, gid | gid_high << 16)
        basics = (mode, number, 0, links, *owner, size | size_high << 32, 0, 0, 0)
        return Inode(os.stat_result(basics, {"st_blocks": sectors | sectors_high << 32}), extent_root, raw)

    def _inode_table(self, group: int) -> int:
        if group not in self._inode_tables:
            block, offset = divmod(group * self._group_bytes, BLOCK_BYTES)
            descriptor = self.block(self._descriptor_block(block))[offset : offset + self._group_bytes]
            self._inode_tables[group] = int.from_bytes(descriptor[8:12] + descriptor[40:44], "little")
        return self._inode_tables[group]

    def _descriptor_block(self, index: int) -> int:
        """Once a volume has grown, each later block of them lies at the start of its own groups."""
        blocks_per_group, features, first_moved = struct.unpack_from("<32xI60xI160xI", self.block(0), 1024)
        if not features & _META_BG or index < max(1, first_moved):
            return 1 + index
        # No multiple of 128 is a power of 3, 5 or 7, so no copy of the superblock lies before it.
        return index * (BLOCK_BYTES // self._group_bytes) * blocks_per_group

    def extents(self, inode: Inode) -> Iterator[Extent]:
        """In order, and only those that have been written."""
        end = 0
        for first, blocks, on_disk in self._leaves(inode.extent_root, MAX_EXTENT_DEPTH):
            if first < end or not blocks:
                raise Damaged("a file's extents overlap")
            end = first + (blocks if blocks <= _UNWRITTEN else blocks - _UNWRITTEN)
            if blocks <= _UNWRITTEN:
                yield Extent(first, blocks, on_disk)

    def _leaves(self, node: bytes, max_depth: int) -> Iterator[Extent]:
        magic, count, depth = struct.unpack_from("<HH2xH", node)
        if magic != 0xF30A or depth > max_depth or 12 * (count + 1) > len(node):
            raise Damaged("a file's extent tree is wrong")
        for offset in range(12, 12 * (count + 1), 12):
            if depth:
                low, high = struct.unpack_from("<4xIH", node, offset)
                yield from self._leaves(self.block(low | high << 32), depth - 1)
            else:
                first, blocks, high, low = struct.unpack_from("<IHHI", node, offset)
                yield Extent(first, blocks, low | high << 32)

    def _read_journal(self) -> dict[int, tuple[int, bool]]:
        """The copies in its committed transactions. One that was cut short counts for nothing."""
        places: list[int] = []
        for extent in self.extents(self.inode(_JOURNAL_INODE)):
            places += range(extent.on_disk, extent.on_disk + extent.blocks)
            if len(places) > self._blocks:
                raise Damaged("its journal is larger than it is")
        head = self.block(places[0]) if places else b""
        if not head.startswith(_JOURNAL_MAGIC):
            raise Damaged("it has no journal")
        first, sequence, start, features = struct.unpack_from(">20xIII8xI", head)
        if features & ~(_JOURNAL_REVOKES | _JOURNAL_64BIT | _JOURNAL_CHECKSUMS):
            raise Damaged("its journal has features that it was not made with")
        ring = iter(places[start:] + places[first:start] if start else ())
        newer: dict[int, tuple[int, bool]] = {}
        written: dict[int, tuple[int, bool]] = {}
        revoked: list[int] = []
        for place in ring:
            block = self.block(place)
            magic, kind, number, used = struct.unpack_from(">4sIII", block)
            if magic != _JOURNAL_MAGIC or number != sequence:
                break
            if kind == _DESCRIPTOR:
                for (target, escaped), copy in zip(_tags(block, features), ring, strict=False):
                    written[target] = copy, escaped
            elif kind == _REVOKE:
                width = 8 if features & _JOURNAL_64BIT else 4
                places_in_block = range(16, min(used, BLOCK_BYTES), width)
                revoked += (int.from_bytes(block[at : at + width]) for at in places_in_block)
            elif kind == _COMMIT:
                newer |= written
                for target in revoked:
                    newer.pop(target, None)
                written, revoked, sequence = {}, [], (sequence + 1) % 2**32
            else:
                break
        return newer

    def trusted_xattrs(self, inode: Inode) -> dict[bytes, bytes]:
        """Without their prefix. They lie after the inode's fields, and in one block of their own."""
        low, high, extra_bytes = struct.unpack_from("<104xI10xH8xH", inode.raw)
        inside = inode.raw[_BASE_INODE_BYTES + extra_bytes :]
        found = dict(_trusted_xattrs(inside[4:], 0)) if inside.startswith(_XATTR_MAGIC) else {}
        if low or high:
            found.update(_trusted_xattrs(self.block(low | high << 32), 32))
        return found

    def contents(self, inode: Inode) -> Iterator[bytes]:
        """Of a file or a symbolic link, in pieces of COPY_BLOCKS. Holes read as zeros."""
        size = inode.status.st_size
        if stat.S_ISLNK(inode.status.st_mode) and size < len(inode.extent_root):
            yield inode.extent_root[:size]
            return
        extents = self.extents(inode)
        extent = next(extents, None)
        for start in range(0, -(-size // BLOCK_BYTES), COPY_BLOCKS):
            length, end = min(COPY_BLOCKS * BLOCK_BYTES, size - start * BLOCK_BYTES), start + COPY_BLOCKS
            piece = bytearray(length)
            while extent and extent.first < end:
                first, last = max(extent.first, start), min(extent.first + extent.blocks, end)
                data = self.data(extent.on_disk + first - extent.first, last - first)
                piece[(first - start) * BLOCK_BYTES : (last - start) * BLOCK_BYTES] = data
                if extent.first + extent.blocks > end:
                    break
                extent = next(extents, None)
            yield bytes(piece[:length])

    def root(self) -> "Folder":
        return Folder(self, self.inode(_ROOT_INODE))


def _tags(block: bytes, features: int) -> Iterator[tuple[int, bool]]:
    is_wide, has_checksums = features & _JOURNAL_64BIT, features & _JOURNAL_CHECKSUMS
    tag_bytes, tail_bytes = (16, 4) if has_checksums else (12 if is_wide else 8, 0)
    offset, flags = 12, 0
    while offset + tag_bytes <= BLOCK_BYTES - tail_bytes and not flags & _LAST_TAG:
        target, flags = struct.unpack_from(">I2xH", block, offset)
        high = int.from_bytes(block[offset + 8 : offset + 12]) if is_wide else 0
        yield target | high << 32, bool(flags & _ESCAPED)
        offset += tag_bytes + (0 if flags & _SAME_UUID else 16)


def _trusted_xattrs(area: bytes, offset: int) -> Iterator[tuple[bytes, bytes]]:
    while offset + 16 <= len(area) and any(area[offset : offset + 4]):
        name_length, namespace, value_at, size = struct.unpack_from("<BBH4xI", area, offset)
        if namespace == _TRUSTED_XATTRS:
            yield area[offset + 16 : offset + 16 + name_length], area[value_at : value_at + size]
        offset += (16 + name_length + 3) & ~3


class Folder:
    """An `importer.Folder`. It reads no more of its entries than it is asked for."""

    def __init__(self, filesystem: Filesystem, inode: Inode) -> None:
        if not stat.S_ISDIR(inode.status.st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        self._filesystem, self._inode = filesystem, inode
        self._known: dict[bytes, int] = {}
        self._unread = self._entries()
        # Only the last, since folders are visited in order and all of them would not fit in memory.
        self._inner: tuple[bytes, Folder] | None = None

    def _entries(self) -> Iterator[tuple[bytes, int]]:
        for extent in self._filesystem.extents(self._inode):
            for block in map(self._filesystem.block, range(extent.on_disk, extent.on_disk + extent.blocks)):
                offset = 0
                while offset + 8 <= BLOCK_BYTES:
                    number, length, name_length = struct.unpack_from("<IHB", block, offset)
                    if not 8 + name_length <= length <= BLOCK_BYTES - offset:
                        raise Damaged("a folder's entries overlap")
                    name = block[offset + 8 : offset + 8 + name_length]
                    offset += length
                    if number and name not in (b".", b".."):
                        if not name or b"/" in name or b"\0" in name or name in self._known:
                            raise Damaged("a folder has a name that cannot exist")
                        yield name, number

    def _read_one(self) -> bool:
        if entry := next(self._unread, None):
            self._known[entry[0]] = entry[1]
        return entry is not None

    def _child(self, name: bytes) -> Inode:
        while name not in self._known:
            if not self._read_one():
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        return self._filesystem.inode(self._known[name])

    @contextmanager
    def below(self, parts: tuple[bytes, ...]) -> Iterator["Folder"]:
        folder = self
        for name in parts:
            if folder._inner is None or folder._inner[0] != name:
                folder._inner = name, Folder(self._filesystem, folder._child(name))
            folder = folder._inner[1]
        yield folder

    def names(self, limit: int) -> list[bytes]:
        while len(self._known) < limit and self._read_one():
            pass
        return list(self._known)[:limit]

    def children(self) -> Iterator[tuple[bytes, Inode]]:
        return ((name, self._filesystem.inode(number)) for name, number in self._entries())

    def status(self, name: bytes) -> os.stat_result:
        return self._child(name).status

    def copy(self, name: bytes, seen: os.stat_result, pack: IO[bytes]) -> int:
        start, size = pack.tell(), seen.st_size
        for first, blocks, on_disk in self._filesystem.extents(self._child(name)):
            for done in range(0, blocks, COPY_BLOCKS):
                if (offset := (first + done) * BLOCK_BYTES) < size:
                    pack.seek(start + offset)
                    data = self._filesystem.data(on_disk + done, min(COPY_BLOCKS, blocks - done))
                    pack.write(data[: size - offset])
        pack.truncate(pack.seek(start + size))
        return size
