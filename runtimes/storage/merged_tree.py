"""The lasting files of a volume as its sandbox sees them: its own folders, and its layer over the image.

It applies overlayfs's whiteouts, opaque folders and redirects itself, so that nothing is mounted.
It follows no link, in the volume or in the image.
"""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from runtimes.storage import ext4
from runtimes.storage.volumes import DURABLE_FOLDERS

# What lies under these in the root's layer is hidden by a mount.
MOUNT_POINTS = {
    os.fsencode(path)
    for path in (*DURABLE_FOLDERS.values(), "/dev", "/input", "/proc", "/run", "/sys", "/tmp")
}


@dataclass(slots=True)
class Entry:
    status: os.stat_result
    # In the volume, and at this path of the host. A merged folder has both.
    inode: ext4.Inode | None = None
    in_image: bytes | None = None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)


@lru_cache(maxsize=16)
def _image_entries(folder: bytes | None) -> dict[bytes, Entry]:
    if folder is None:
        return {}
    with os.scandir(folder) as found:
        return {each.name: Entry(each.stat(follow_symlinks=False), in_image=each.path) for each in found}


def _folder_in_image(start: bytes | None, path: bytes) -> bytes | None:
    """By listing each step, so that neither `..` nor a link can lead out of the image."""
    for name in filter(None, path.split(b"/")):
        found = _image_entries(start).get(name)
        start = found.in_image if found and found.is_folder else None
    return start


def _is_whiteout(inode: ext4.Inode) -> bool:
    return stat.S_ISCHR(inode.status.st_mode) and not any(inode.extent_root[:8])


class Tree:
    def __init__(self, descriptor: int, image: bytes | None) -> None:
        self._filesystem, self._image = ext4.Filesystem(descriptor), image

    def tops(self) -> dict[bytes, Entry]:
        """By where the sandbox sees each."""
        found = {name: Entry(inode.status, inode) for name, inode in self._filesystem.root().children()}
        tops = {path.encode(): found.get(name.encode()) for name, path in DURABLE_FOLDERS.items()}
        # It has one layer, named for its image. A volume from release 0.1.0 may have none yet.
        layer = next(iter(self.children(found.get(b"root")).values()), None)
        if self._image:
            tops[b"/"] = Entry(os.stat(self._image), layer.inode if layer else None, self._image)
        else:
            tops[b"/"] = layer
        return {path: entry for path, entry in tops.items() if entry}

    def children(self, folder: Entry | None) -> dict[bytes, Entry]:
        if folder is None or not folder.is_folder:
            return {}
        found = dict(_image_entries(folder.in_image))
        for name, inode in ext4.Folder(self._filesystem, folder.inode).children() if folder.inode else ():
            if _is_whiteout(inode):
                found.pop(name, None)
            else:
                found[name] = Entry(inode.status, inode, self._merged_with(folder, name, inode))
        return found

    def _merged_with(self, parent: Entry, name: bytes, inode: ext4.Inode) -> bytes | None:
        if not stat.S_ISDIR(inode.status.st_mode):
            return None
        marks = self._filesystem.trusted_xattrs(inode)
        if marks.get(b"overlay.opaque") == b"y":
            return None
        path = marks.get(b"overlay.redirect", name)
        return _folder_in_image(self._image if path.startswith(b"/") else parent.in_image, path)

    def contents(self, entry: Entry) -> Iterator[bytes]:
        """Of a file or a symbolic link. Equal contents come in equal pieces."""
        if entry.inode:
            yield from self._filesystem.contents(entry.inode)
        elif entry.in_image and stat.S_ISLNK(entry.status.st_mode):
            yield os.readlink(entry.in_image)
        elif entry.in_image:
            with open(entry.in_image, "rb") as file:
                while piece := file.read(ext4.COPY_BLOCKS * ext4.BLOCK_BYTES):
                    yield piece
