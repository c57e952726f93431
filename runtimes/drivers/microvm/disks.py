"""A microVM's disks. The host makes each from a folder, and mounts none of them."""

import fcntl
import hashlib
import os
import struct
from contextlib import suppress
from pathlib import Path

from runtimes.base import disk_space
from runtimes.base.durable import sync_path
from runtimes.base.extents import data_pieces
from runtimes.base.sizes import MIB
from runtimes.base.tools import run_tool
from runtimes.images import sharing
from runtimes.images.digest_store import DigestStore
from runtimes.storage.ext4 import BLOCK_BYTES, FEATURES

VOLUME_FEATURES = f"none,has_journal,{FEATURES}"
INPUT = "input-v1.ext4"
_DERIVED = "microvm-v1.ext4"
_PIECE = struct.Struct("<QI")  # offset, length


def _format(disk: Path, source: Path, size_bytes: int, *options: str) -> None:
    with open(disk, "wb") as file:
        file.truncate(size_bytes)
    lazy_init = "lazy_itable_init=1,lazy_journal_init=1,nodiscard"
    shape = ["-qF", "-m0", f"-b{BLOCK_BYTES}", "-I256", "-E", lazy_init, *options]
    run_tool(["mkfs.ext4", *shape, "-d", source, disk], purpose=f"make the disk {disk.name}")


def _put_in_place(draft: Path, disk: Path) -> None:
    sync_path(draft)
    draft.replace(disk)
    sync_path(disk.parent)


def ensure_copy(source: Path, disk: Path) -> Path:
    """A read-only disk with the files of `source`. It is made once, since a snapshot knows its layout."""
    if disk.exists():
        return disk
    disk.parent.mkdir(parents=True, exist_ok=True)
    lock = os.open(disk.parent, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not disk.exists():
            _copy(source, draft := disk.with_suffix(".new"))
            _put_in_place(draft, disk)
    finally:
        os.close(lock)
    return disk


def _copy(source: Path, draft: Path) -> None:
    sizes = [
        os.lstat(os.path.join(folder, name)).st_size
        for folder, subfolders, files in os.walk(source)
        for name in subfolders + files
    ]
    disk_space.require_room(draft.parent, sum(sizes))
    # Generous, since what is not used stays a hole.
    size_bytes = (sum(size + 2 * BLOCK_BYTES for size in sizes) // (56 * MIB) + 1) * 64 * MIB
    _format(draft, source, size_bytes, "-N", str(len(sizes) + 1024), "-O", f"none,{FEATURES}")
    if not os.path.lexists(source / "lost+found"):
        run_tool(["debugfs", "-w", "-R", "rmdir lost+found", draft], purpose=f"finish the disk {draft.name}")
    draft.chmod(0o444)


def share_input(source: Path, target: Path) -> None:
    """Give one folder the /input disk of another. Memory holds its layout, so a new one would not do."""
    target.mkdir(parents=True, exist_ok=True)
    # A session's /input never changes, so a disk that it has already is this one.
    with suppress(FileNotFoundError, FileExistsError):
        os.link(source / INPUT, target / INPUT)
    for folder in (target, target.parent):
        sync_path(folder)


def of_image(rootfs: Path) -> Path:
    """It lies in the image's own entry, and so is collected with it."""
    return ensure_copy(rootfs, rootfs.with_name(_DERIVED))


def of_agent(agent: Path) -> Path:
    """Not in the agent's folder, all of which other drivers show to their sandboxes."""
    return ensure_copy(agent, agent.parent.with_name("microvm-agents") / agent.name / _DERIVED)


def digest_in(store: Path, disk: Path) -> str:
    """Make it an entry of the store, so that a node that wakes its snapshots can fetch this very disk."""
    digest = "sha256:" + hashlib.sha256(identity(disk).encode()).hexdigest()
    if not sharing.find(store, digest):
        link = DigestStore(store / "disks").entry(digest) / sharing.DISK
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(os.path.relpath(disk, link.parent))
    return digest


def by_digest(store: Path, digest: str) -> Path | None:
    entry = sharing.find(store, digest)
    return (entry / sharing.DISK).resolve() if entry else None


def identity(disk: Path) -> str:
    """The UUID that mkfs gave it."""
    with open(disk, "rb") as file:
        return os.pread(file.fileno(), 16, 1024 + 0x68).hex()


def pack(disk: Path, packed: Path) -> None:
    """Copy a disk without its holes, which would take longer to checksum than all the rest of a snapshot."""
    with open(disk, "rb") as source, open(packed, "wb") as target:
        for offset, data in data_pieces(source.fileno(), MIB):
            target.write(_PIECE.pack(offset, len(data)) + data)


def unpack(packed: Path, disk: Path, size_mb: int) -> None:
    with open(packed, "rb") as source, open(disk, "wb") as target:
        target.truncate(size_mb * MIB)
        while header := source.read(_PIECE.size):
            offset, length = _PIECE.unpack(header)
            target.seek(offset)
            target.write(source.read(length))
