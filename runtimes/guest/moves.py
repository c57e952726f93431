"""A move between filesystems, where rename cannot do it.

The source is copied to a draft, which is synced and renamed into place. Only then is the source removed, and
only what still matches its copy. So after any failure, every file is whole in at least one of the two places.
"""

import errno
import os
import re
import stat
from collections.abc import Callable, Container, Iterator
from contextlib import suppress

from runtimes.guest import drafts, replaced, trees
from runtimes.guest.streams import Refused

CHUNK_BYTES = 1024 * 1024
# Each costs memory. Further hard links become files of their own.
MAX_LINKED_FILES = 20_000


def between_filesystems(
    source: str, target: str, held: Container[str], cancelled: Callable[[], bool]
) -> Iterator[None]:
    """Short steps, to be taken as the user. Once the target is in place, it is too late to cancel."""
    source = replaced.real_path(source)
    _require_no_mount(source)
    draft = drafts.reserve(os.path.dirname(target), drafts.MOVED)
    try:
        for _ in _copy_tree(source, draft):
            if cancelled():
                raise OSError(errno.ECANCELED, os.strerror(errno.ECANCELED))
            yield
        replaced.rename_over(draft, target, held)
    except Exception:
        yield from trees.erasing(draft)
        raise
    finally:
        drafts.erase(draft)
    try:
        drafts.sync_directory(os.path.dirname(target))
        yield from _remove_copied(source, target, held)
    except OSError as error:
        changed = error.errno in (errno.ENOTEMPTY, errno.EEXIST)
        why = "It changed meanwhile" if changed else error.strerror
        raise Refused(
            "other_filesystem", f"It was copied whole, but part of the source is still there. {why}."
        ) from None


def _require_no_mount(source: str) -> None:
    with open("/proc/self/mounts", "rb") as mounts:
        for line in mounts:
            mount = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), line.split(b" ")[1])
            if f"{os.fsdecode(mount)}/".startswith(source.rstrip("/") + "/"):
                raise Refused("other_filesystem", "It is or holds a mount point. Move what is in it instead.")


def _require_removable(path: str, status: os.stat_result, *, top: bool) -> None:
    """Before the target is touched. A directory inside the tree can be made writable by its owner."""
    folder, user = os.stat(os.path.dirname(path)), os.geteuid()
    writable = os.access(os.path.dirname(path), os.W_OK, effective_ids=True)
    protected = folder.st_mode & stat.S_ISVTX and user not in (0, folder.st_uid, status.st_uid)
    if top and os.statvfs(os.path.dirname(path)).f_flag & os.ST_RDONLY:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    if protected or not (writable or (folder.st_uid == user and not top)):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _copy_tree(source: str, draft: str) -> Iterator[None]:
    linked: dict[int, str] = {}
    for suffix, status, entering in trees.walk(source):
        original, copy = source + suffix, draft + suffix
        _require_removable(original, status, top=not suffix)
        if entering:
            os.mkdir(copy, 0o700)
        elif stat.S_ISDIR(status.st_mode):
            drafts.sync_directory(copy)
            _copy_status(original, copy, status)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(original), copy)
            _copy_status(original, copy, status)
        elif not stat.S_ISREG(status.st_mode):
            raise Refused(
                "not_a_file", f"{original} is a socket, FIFO or device, which cannot leave its filesystem."
            )
        elif status.st_nlink > 1 and status.st_ino in linked:
            os.link(linked[status.st_ino], copy)
        else:
            yield from _copy_file(original, copy, status)
            if status.st_nlink > 1 and len(linked) < MAX_LINKED_FILES:
                linked[status.st_ino] = copy
        yield


def _copy_file(original: str, copy: str, status: os.stat_result) -> Iterator[None]:
    # Without O_NONBLOCK, a FIFO swapped in just now would stop the agent for good.
    reading = os.open(original, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with open(reading, "rb", buffering=0) as reader, open(copy, "xb", opener=_private) as writer:
        # Up to the size that it had, or a growing log would never end.
        while data := reader.read(min(CHUNK_BYTES, status.st_size - writer.tell())):
            if data.count(0) == len(data):
                writer.seek(len(data), os.SEEK_CUR)
            else:
                writer.write(data)
            if writer.tell() % drafts.SYNC_EVERY_BYTES == 0:
                os.fsync(writer.fileno())
            yield
        writer.truncate()
        # First, since data that is written late would change its time again.
        os.fsync(writer.fileno())
    _copy_status(original, copy, status)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _copy_status(original: str, copy: str, status: os.stat_result) -> None:
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(copy, status.st_uid, status.st_gid, follow_symlinks=False)
    except PermissionError:
        # It now belongs to the user who moved it, and must not run as them.
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    if not stat.S_ISLNK(status.st_mode):
        drafts.set_attributes(copy, _attributes_of(original))
        os.chmod(copy, mode)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def _attributes_of(path: str) -> dict[str, bytes]:
    try:
        return {name: os.getxattr(path, name) for name in os.listxattr(path) if name.startswith("user.")}
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return {}


def _version(path: str) -> object:
    status = os.lstat(path)
    return os.readlink(path) if stat.S_ISLNK(status.st_mode) else (status.st_size, status.st_mtime_ns)


def _remove_copied(source: str, target: str, held: Container[str]) -> Iterator[None]:
    for suffix, status, entering in trees.walk(source):
        original, is_directory = source + suffix, stat.S_ISDIR(status.st_mode)
        if entering:
            trees.make_writable(original, status)
            continue
        # Whatever stays for these reasons keeps the top too, which is reported below.
        with suppress(FileNotFoundError, NotADirectoryError):
            copied = _version(target + suffix)
            if not os.listdir(original) if is_directory else copied == _version(original):
                replaced.remove(original, held, is_directory=is_directory)
        yield
    if os.path.lexists(source):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
