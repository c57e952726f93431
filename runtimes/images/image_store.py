"""The root filesystems, by digest, and the names that stand for them.

Root keeps each as a folder. An ordinary user cannot give files their owners, and keeps each as one tar.
"""

import hashlib
import os
import re
import shutil
import stat
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from msgspec import structs

from runtimes.base.durable import sync_filesystem
from runtimes.base.tools import Progress, SetupError, search_path
from runtimes.images import default_image, interpreter, layers, oci, provisioning, unprivileged_build
from runtimes.images.digest_store import DigestStore, read_manifest, write_manifest
from runtimes.images.recipes import Recipe
from runtimes.images.tree import Tree
from runtimes.protocol.shared import NamedImage

DEFAULT_NAME = "default"
NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")
NAME_SUFFIX = ".name.json"
SAVING = "saving the image"


@dataclass(frozen=True)
class Image:
    name: str
    digest: str
    # It does not exist in an ordinary user's store.
    rootfs: Path
    size_bytes: int
    source: str = ""

    @property
    def imported(self) -> bool:
        return bool(self.source) and not self.source.startswith("packages:")

    @property
    def _tar(self) -> Path:
        return self.rootfs.with_suffix(".tar")

    @contextmanager
    def tree(self) -> Iterator[Tree]:
        if self.rootfs.exists():
            yield Tree.of_folder(self.rootfs)
        else:
            with layers.unpacked([self._tar], self._tar.parent, 2 * self._tar.stat().st_size) as tree:
                yield tree

    def write_tar(self, file: BinaryIO) -> None:
        """Stream the root filesystem as an uncompressed tar with numeric owners."""
        if self._tar.exists():
            with self._tar.open("rb") as kept:
                shutil.copyfileobj(kept, file, 2**20)
            return
        argv = ["tar", "--create", "--numeric-owner", "--sort=name", "--directory", str(self.rootfs), "."]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, env={"PATH": search_path()}) as tar:
            assert tar.stdout is not None
            shutil.copyfileobj(tar.stdout, file, 2**20)
        if tar.returncode:
            raise SetupError(f"Could not read the image {self.name}: tar exited with {tar.returncode}.")


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise SetupError(f"An image's name is 1 to 63 small letters, digits or . _ - and not {name!r}.")


class ImageStore:
    def __init__(self, root: Path) -> None:
        self.root, self.entries = root, DigestStore(root / "images")
        # A build takes minutes, so it has a lock of its own, and holds the store's only to publish.
        self.build_folder = DigestStore(root / "images/building")

    def named(self, name: str) -> Image | None:
        """The image that `name` stands for today."""
        pointer = read_manifest(self._pointer(name)) if NAME.fullmatch(name) else None
        image = self.by_digest(pointer["digest"]) if pointer else None
        return replace(image, name=name, source=pointer.get("source", "")) if pointer and image else None

    def by_digest(self, digest: str) -> Image | None:
        manifest = self.entries.manifest(digest)
        if manifest is None:
            return None
        rootfs = self.entries.entry(digest) / "rootfs"
        return Image(manifest["name"], digest, rootfs, manifest["size_bytes"], manifest.get("source", ""))

    def pinned(self, name: str, digest: str) -> Image | None:
        """A session's image. By digest if it has one, otherwise by name."""
        return self.by_digest(digest) if digest else self.named(name)

    def all(self) -> list[Image]:
        """The current image of every name. Those that they replaced are found by digest only."""
        return [image for image in map(self.named, self._known_names()) if image]

    def _known_names(self) -> list[str]:
        pointers = sorted(self.entries.folder.glob("*" + NAME_SUFFIX))
        return [pointer.name.removesuffix(NAME_SUFFIX) for pointer in pointers]

    def names(self) -> list[NamedImage]:
        """Also those that were removed, and the installation's whose image has not been fetched."""
        return [named for named in map(self._read_name, self._known_names()) if named]

    def _read_name(self, name: str) -> NamedImage | None:
        if (pointer := read_manifest(self._pointer(name))) is None:
            return None
        # Earlier releases wrote neither a size nor a time.
        image = None if "size_bytes" in pointer else self.by_digest(pointer["digest"])
        size_bytes = image.size_bytes if image else pointer.get("size_bytes", 0)
        source, chosen_at = pointer.get("source", ""), pointer.get("chosen_at", 0)
        return NamedImage(name, pointer["digest"], size_bytes, source, pointer["recipe"], chosen_at)

    def write_name(self, named: NamedImage) -> None:
        """The caller holds the store's lock."""
        check_name(named.name)
        if replaced := self.named(named.name):
            self.entries.touch(replaced.digest)
        write_manifest(self._pointer(named.name), **structs.asdict(named))

    def _time_of_choice(self, name: str) -> float:
        """Later than the choice that it replaces, even if another node's clock is ahead."""
        earlier = self._read_name(name)
        return max(time.time(), earlier.chosen_at + 1 if earlier else 0)

    def unnamed(self) -> list[Image]:
        digests = set(self.entries.digests()) - {image.digest for image in self.all()}
        return [image for image in map(self.by_digest, sorted(digests)) if image]

    def current_default(self) -> Image | None:
        """The default image, unless it is missing or was built to an earlier recipe."""
        pointer = read_manifest(self._pointer(DEFAULT_NAME))
        # A later recipe is accepted, or two versions that share a store would keep rebuilding it.
        # One with a source is the operator's own choice.
        if pointer is None or (pointer["recipe"] < default_image.RECIPE and not pointer.get("source")):
            return None
        return self.named(DEFAULT_NAME)

    def ensure_default(self, progress: Progress) -> Image:
        self.entries.ensure_private()
        if image := self.current_default():
            return image
        with self._locked_for_building(progress):
            return self.current_default() or self._build(DEFAULT_NAME, Recipe(), progress, chosen=False)

    def build(self, name: str, recipe: Recipe, progress: Progress, *, overwrite: bool = True) -> Image:
        """Without `overwrite`, an image that has the name, or gets it meanwhile, stays."""
        check_name(name)
        with self._locked_for_building(progress):
            return (None if overwrite else self.named(name)) or self._build(name, recipe, progress, overwrite)

    @contextmanager
    def _locked_for_building(self, progress: Progress) -> Iterator[None]:
        self.entries.ensure_private()
        self.build_folder.folder.mkdir(exist_ok=True)
        with self.build_folder.locked(progress):
            yield

    def _build(
        self, name: str, recipe: Recipe, progress: Progress, overwrite: bool = True, *, chosen: bool = True
    ) -> Image:
        with self.build_folder.draft() as draft, self.build_folder.draft() as scratch:
            if os.geteuid() == 0:
                default_image.build(draft / "rootfs", scratch, progress, recipe)
            else:
                with unprivileged_build.built(scratch, progress, recipe) as tree:
                    write_draft(tree, draft)
            progress(f"  {SAVING}")
            measured = measure_draft(draft)
            # Before the lock, so that the flush within it is short.
            sync_filesystem(draft)
            with self.entries.locked(progress):
                kept = None if overwrite else self.named(name)
                return kept or self._publish(name, draft, *measured, str(recipe), progress, chosen=chosen)

    def import_from(self, name: str, source: oci.Source, max_bytes: int, progress: Progress) -> Image:
        entries = self.entries
        with self._locked_for(name, progress), entries.draft() as draft, entries.draft() as scratch:
            fetched = oci.fetch(source, scratch, progress)
            progress("Unpacking")
            with layers.unpacked(fetched.layers, scratch, max_bytes) as tree:
                provisioning.provision(tree, fetched.variables, progress)
                if name == DEFAULT_NAME:
                    # Better now than when the node next starts.
                    interpreter.files_from(tree)
                write_draft(tree, draft)
            unpinned = source.reference.startswith("docker://") and "@" not in source.reference
            origin = f"{source.reference}@{fetched.manifest_digest}" if unpinned else source.reference
            return self._publish(name, draft, *measure_draft(draft), origin, progress)

    def remove_name(self, name: str, progress: Progress) -> NamedImage:
        """The image itself stays until it is collected. The removal is recorded, for the other nodes."""
        if name == DEFAULT_NAME:
            raise SetupError("The default image cannot be removed. Build or import another under its name.")
        with self._locked_for(name, progress):
            if not ((named := self._read_name(name)) and named.digest):
                raise SetupError(f"There is no image {name!r}. `stockade image ls` lists them.")
            self.write_name(NamedImage(name, "", 0, "", default_image.RECIPE, self._time_of_choice(name)))
        return named

    @contextmanager
    def _locked_for(self, name: str, progress: Progress) -> Iterator[None]:
        check_name(name)
        self.entries.ensure_private()
        with self.entries.locked(progress):
            yield

    def _publish(
        self,
        name: str,
        draft: Path,
        digest: str,
        size_bytes: int,
        source: str,
        progress: Progress,
        *,
        chosen: bool = True,
    ) -> Image:
        """The caller holds the store's lock."""
        self.entries.publish(draft, digest, name=name, size_bytes=size_bytes, source=source)
        chosen_at = self._time_of_choice(name) if chosen else 0
        self.write_name(NamedImage(name, digest, size_bytes, source, default_image.RECIPE, chosen_at))
        progress(f"The {name} image is ready ({size_bytes // 2**20} MiB)")
        return Image(name, digest, self.entries.entry(digest) / "rootfs", size_bytes, source)

    def _pointer(self, name: str) -> Path:
        return self.entries.folder / (name + NAME_SUFFIX)


def write_draft(tree: Tree, draft: Path) -> None:
    if os.geteuid() == 0:
        tree.write_folder(draft / "rootfs")
    else:
        with (draft / "rootfs.tar").open("wb") as file:
            tree.write_tar(file)


def measure_draft(draft: Path) -> tuple[str, int]:
    if (draft / "rootfs").exists():
        return measure_tree(draft / "rootfs")
    with (draft / "rootfs.tar").open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest(), os.fstat(file.fileno()).st_size


def measure_tree(root: Path) -> tuple[str, int]:
    """The digest of a tree's names, modes, owners and content, and the size of its files."""
    tree_hash = hashlib.sha256()
    hashes_by_inode: dict[int, str] = {}
    size_bytes = 0
    for folder, subfolders, files in os.walk(root):
        subfolders.sort()
        for name in sorted(subfolders + files):
            path = Path(folder, name)
            status = path.lstat()
            content = b""
            if stat.S_ISLNK(status.st_mode):
                content = os.fsencode(os.readlink(path))
            elif stat.S_ISREG(status.st_mode):
                # Once, or thousands of hard links to a large file would take days.
                if status.st_ino not in hashes_by_inode:
                    size_bytes += status.st_size
                    with path.open("rb") as file:
                        hashes_by_inode[status.st_ino] = hashlib.file_digest(file, "sha256").hexdigest()
                content = hashes_by_inode[status.st_ino].encode()
            owner_and_mode = f"{status.st_uid}:{status.st_gid}:{status.st_mode:o}".encode()
            tree_hash.update(b"\0".join([os.fsencode(path.relative_to(root)), owner_and_mode, content, b""]))
    return "sha256:" + tree_hash.hexdigest(), size_bytes
