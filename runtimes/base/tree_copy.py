"""A plain copy of a volume's folder, for drivers whose storage cannot share blocks.

It runs beside the volume, on files that nothing else is changing. It follows no link, and works by
descriptor, so that no path is too long.
"""

import errno
import os
import stat
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager

from runtimes.base.extents import data_pieces

_PIECE_BYTES = 64 * 1024
_ZEROS = bytes(_PIECE_BYTES)
_COPIED_ATTRIBUTES = ("user.", "system.posix_acl_")


def copy_tree(source: str, target: str) -> int:
    """Fill the empty folder `target`, and return the bytes that its files take. Sockets are left out."""
    status = os.lstat(source)
    with _reading(source, None, status) as original, _opened(target, None) as copy:
        with _links_folder(copy) as links:
            copier = _Copier(links)
            # Not recursion, which a deep tree would exhaust.
            walks = [copier.fill(original, copy)]
            try:
                while walks:
                    if below := next(walks[-1], None):
                        walks.append(copier.fill(*below))
                    else:
                        walks.pop()
            finally:
                for walk in reversed(walks):
                    walk.close()
        _copy_attributes(original, copy, status)
    return copier.stored_bytes


class _Copier:
    def __init__(self, links: int) -> None:
        self._links, self.stored_bytes = links, 0
        self._linked: set[int] = set()

    def fill(self, source: int, target: int) -> Generator[tuple[int, int], None, None]:
        """Yields each subfolder and its copy, for the caller to fill."""
        for name in os.listdir(source):
            status = os.lstat(name, dir_fd=source)
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(name, 0o700, dir_fd=target)
                with _reading(name, source, status) as original, _opened(name, target) as copy:
                    yield original, copy
                    _copy_attributes(original, copy, status)
            elif status.st_ino in self._linked:
                _link(str(status.st_ino), self._links, name, target)
            elif not stat.S_ISSOCK(status.st_mode):
                self._copy_entry(name, source, target, status)
                if status.st_nlink > 1:
                    _link(name, target, str(status.st_ino), self._links)
                    self._linked.add(status.st_ino)

    def _copy_entry(self, name: str, source: int, target: int, status: os.stat_result) -> None:
        if stat.S_ISREG(status.st_mode):
            new = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with _reading(name, source, status) as original, _opened(name, target, new) as copy:
                self._copy_content(original, copy)
                _copy_attributes(original, copy, status)
            return
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
        else:
            os.mknod(name, status.st_mode, status.st_rdev, dir_fd=target)
            os.chmod(name, stat.S_IMODE(status.st_mode), dir_fd=target)
        os.chown(name, status.st_uid, status.st_gid, dir_fd=target, follow_symlinks=False)
        os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=target, follow_symlinks=False)

    def _copy_content(self, original: int, copy: int) -> None:
        with open(copy, "wb", closefd=False) as file:
            for offset, data in data_pieces(original, _PIECE_BYTES):
                # Not every filesystem says where its holes are.
                if data != _ZEROS:
                    file.seek(offset)
                    self.stored_bytes += file.write(data)
            file.truncate(os.fstat(original).st_size)


@contextmanager
def _opened(name: str, folder: int | None, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _reading(name: str, folder: int | None, status: os.stat_result) -> Iterator[int]:
    """Without privilege, what its owner has made unreadable is made readable within the block."""
    needed = 0o500 if stat.S_ISDIR(status.st_mode) else 0o400
    with ExitStack() as stack:
        if os.geteuid() and status.st_mode & needed != needed:
            os.chmod(name, stat.S_IMODE(status.st_mode) | needed, dir_fd=folder)
            stack.callback(os.chmod, name, stat.S_IMODE(status.st_mode), dir_fd=folder)
        yield stack.enter_context(_opened(name, folder))


@contextmanager
def _links_folder(parent: int) -> Iterator[int]:
    """It holds a name for each file that has several, since the first may lie in an unreadable folder."""
    os.mkdir(name := os.urandom(16).hex(), dir_fd=parent)
    with _opened(name, parent) as folder:
        yield folder
        for link in os.listdir(folder):
            os.unlink(link, dir_fd=folder)
    os.rmdir(name, dir_fd=parent)


def _link(name: str, folder: int, new_name: str, new_folder: int) -> None:
    os.link(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder, follow_symlinks=False)


def _copy_attributes(original: int, copy: int, status: os.stat_result) -> None:
    # The owner first: changing it clears the setuid bit.
    os.chown(copy, status.st_uid, status.st_gid)
    try:
        # Access lists last, since one can take away the right to set the others.
        for name in sorted(os.listxattr(original), reverse=True):
            if name.startswith(_COPIED_ATTRIBUTES):
                os.setxattr(copy, name, os.getxattr(original, name))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
    os.chmod(copy, stat.S_IMODE(status.st_mode))
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
