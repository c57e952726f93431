"""The root filesystems. Each is kept, because a snapshot restores only on the image that it was made on."""

import hashlib
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from runtimes.storage import default_image
from runtimes.storage.shelf import Shelf, read_manifest, write_manifest
from runtimes.storage.tools import Progress, SetupError, search_path
from runtimes.storage.tree import Tree

DEFAULT_NAME = "default"
NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")
NAME_SUFFIX = ".name.json"


@dataclass(frozen=True)
class Image:
    name: str
    digest: str
    rootfs: Path
    size_bytes: int

    @contextmanager
    def tree(self) -> Iterator[Tree]:
        yield Tree.of_folder(self.rootfs)

    def write_tar(self, file: BinaryIO) -> None:
        """Stream the root filesystem as an uncompressed tar with numeric owners."""
        argv = ["tar", "--create", "--numeric-owner", "--sort=name", "--directory", str(self.rootfs), "."]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, env={"PATH": search_path()}) as tar:
            assert tar.stdout is not None
            shutil.copyfileobj(tar.stdout, file, 2**20)
        if tar.returncode:
            raise SetupError(f"Could not read the image {self.name}: tar exited with {tar.returncode}.")


class ImageStore:
    def __init__(self, root: Path) -> None:
        self._shelf = Shelf(root / "images")

    def named(self, name: str) -> Image | None:
        """The image that `name` stands for today."""
        pointer = read_manifest(self._pointer(name)) if NAME.fullmatch(name) else None
        return self.by_digest(pointer["digest"]) if pointer else None

    def by_digest(self, digest: str) -> Image | None:
        manifest = self._shelf.manifest(digest)
        if manifest is None:
            return None
        return Image(manifest["name"], digest, self._shelf.entry(digest) / "rootfs", manifest["size_bytes"])

    def pinned(self, name: str, digest: str) -> Image | None:
        """A session's image. Once it has a digest, its name no longer counts."""
        return self.by_digest(digest) if digest else self.named(name)

    def all(self) -> list[Image]:
        """The current image of every name. Those that they replaced are found by digest only."""
        pointers = sorted(self._shelf.folder.glob("*" + NAME_SUFFIX))
        images = (self.named(pointer.name.removesuffix(NAME_SUFFIX)) for pointer in pointers)
        return [image for image in images if image]

    def current_default(self) -> Image | None:
        """The default image, unless it is missing or was built to an earlier recipe."""
        pointer = read_manifest(self._pointer(DEFAULT_NAME))
        # A later recipe passes, or two versions that share a store would rebuild in turns.
        if pointer is None or pointer["recipe"] < default_image.RECIPE:
            return None
        return self.by_digest(pointer["digest"])

    def ensure_default(self, progress: Progress) -> Image:
        self._shelf.claim()
        if image := self.current_default():
            return image
        with self._shelf.locked(progress):
            return self.current_default() or self._build_default(progress)

    def _build_default(self, progress: Progress) -> Image:
        with self._shelf.draft() as draft, self._shelf.draft() as scratch:
            default_image.build(draft / "rootfs", scratch, progress)
            digest, size_bytes = measure_tree(draft / "rootfs")
            self._shelf.publish(draft, digest, name=DEFAULT_NAME, size_bytes=size_bytes)
        write_manifest(self._pointer(DEFAULT_NAME), digest=digest, recipe=default_image.RECIPE)
        progress(f"The default image is ready ({size_bytes // 2**20} MiB)")
        return Image(DEFAULT_NAME, digest, self._shelf.entry(digest) / "rootfs", size_bytes)

    def _pointer(self, name: str) -> Path:
        return self._shelf.folder / (name + NAME_SUFFIX)


def measure_tree(root: Path) -> tuple[str, int]:
    """The digest of a tree's names, modes, owners and content, and the size of its files."""
    tree_hash = hashlib.sha256()
    sizes_by_inode = {}
    for folder, subfolders, files in os.walk(root):
        subfolders.sort()
        for name in sorted(subfolders + files):
            path = Path(folder, name)
            status = path.lstat()
            content = b""
            if stat.S_ISLNK(status.st_mode):
                content = os.fsencode(os.readlink(path))
            elif stat.S_ISREG(status.st_mode):
                sizes_by_inode[status.st_ino] = status.st_size
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest().encode()
            owner_and_mode = f"{status.st_uid}:{status.st_gid}:{status.st_mode:o}".encode()
            tree_hash.update(b"\0".join([os.fsencode(path.relative_to(root)), owner_and_mode, content, b""]))
    return "sha256:" + tree_hash.hexdigest(), sum(sizes_by_inode.values())
