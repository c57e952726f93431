"""Copies what a sandbox has changed in its root filesystem to its volume, as a layer for its next start.

It is for a sandbox from a version 1 volume, whose root is only in its memory and whose agent is of that
time. So the node sends this file's text to be run, and it imports nothing of Stockade's.
"""

import json
import os
import shutil
import stat
import sys
from typing import Any


def signature(path: str) -> list[object]:
    """Equal for a file of the image on the host and in the sandbox, unless it has been changed."""
    status = os.lstat(path)
    found: list[object] = [status.st_mode, status.st_uid, status.st_gid]
    if stat.S_ISLNK(status.st_mode):
        return [stat.S_IFLNK, os.readlink(path)]
    return [*found, status.st_size, int(status.st_mtime)] if stat.S_ISREG(status.st_mode) else found


class Copy:
    def __init__(self, image: dict[str, list[object]], left_out: list[str], layer: str) -> None:
        self._image, self._left_out, self._layer = image, left_out, layer
        self._unseen = set(image)
        self._folders: list[str] = []
        self._linked: dict[tuple[int, int], str] = {}

    def run(self) -> list[str]:
        """Return the paths that it has removed, without those below them."""
        unread = ["/"]
        while unread:
            for entry in os.scandir(unread.pop()):
                if entry.path in self._left_out:
                    continue
                self._unseen.discard(entry.path)
                try:
                    if signature(entry.path) != self._image.get(entry.path):
                        self._copy(entry.path)
                except FileNotFoundError:
                    # A running process has just removed it.
                    continue
                if entry.is_dir(follow_symlinks=False):
                    unread.append(entry.path)
        for folder in reversed(self._folders):
            self._copy_status(folder)
        parents = {path: os.path.dirname(path) for path in self._unseen}
        return [
            path
            for path, parent in parents.items()
            if os.path.isdir(parent) and not os.path.islink(parent) and parent not in self._unseen
        ]

    def _copy(self, path: str) -> None:
        status, target, parent = os.lstat(path), self._layer + path, os.path.dirname(path)
        if not os.path.isdir(self._layer + parent):
            self._copy(parent)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(target)
            self._folders.append(path)
        elif first := self._linked.get((status.st_dev, status.st_ino)):
            os.link(first, target)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(path), target)
            os.lchown(target, status.st_uid, status.st_gid)
        elif stat.S_ISREG(status.st_mode):
            shutil.copyfile(path, target)
            self._copy_status(path)
            if status.st_nlink > 1:
                self._linked[status.st_dev, status.st_ino] = target

    def _copy_status(self, path: str) -> None:
        status, target = os.lstat(path), self._layer + path
        os.chown(target, status.st_uid, status.st_gid)
        os.chmod(target, stat.S_IMODE(status.st_mode))
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def main(request: dict[str, Any]) -> None:
    layer, draft = request["layer"], request["layer"] + ".new"
    shutil.rmtree(draft, ignore_errors=True)
    os.mkdir(draft, 0o755)
    try:
        removed = Copy(request["image"], request["left_out"], draft).run()
        with open(f"{draft}/{request['removed']}", "wb") as listing:
            listing.writelines(os.fsencode(path) + b"\0" for path in removed)
        shutil.rmtree(layer, ignore_errors=True)
        os.rename(draft, layer)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        sys.exit(f"{error.strerror}.")


if __name__ == "__main__":
    main(json.load(sys.stdin))
    print("{}")
