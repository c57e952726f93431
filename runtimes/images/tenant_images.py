"""A tenant's image in the store. It has no name there: a record in the node's folder holds it."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from runtimes.base.durable import sync_filesystem, sync_path
from runtimes.base.layout import Layout
from runtimes.base.pinning import try_lock_for_erasing
from runtimes.base.tools import SetupError
from runtimes.images import garbage, image_store, layers, oci, provisioning
from runtimes.images.digest_store import DigestStore, read_manifest, remove_tree, write_manifest
from runtimes.images.tree import Node, Tree

MAX_BYTES = layers.DEFAULT_MAX_BYTES
# mkfs, which makes a microVM's disk, takes time by the square of this.
MAX_FOLDER_ENTRIES = 65_000
BLOCK_BYTES = 4096
STEP_BYTES = 32 * 2**20

# Takes the image's size so far, and how much is about to be written. It returns only if there is room.
Reserve = Callable[[int, int], None]


def _quietly(progress: str) -> None:
    pass


class TenantImage:
    def __init__(self, layout: Layout, key: str) -> None:
        self._layout, self._entries = layout, DigestStore(layout.images / "images")
        self._record = layout.node / garbage.IMPORT_RECORDS / f"{key}.json"
        # Not one of the store's drafts, which need its lock: one slow import would hold up every other.
        self._work = self._entries.folder / f"import-{key}"
        self.downloads = self._work / "downloads"

    def imported(self) -> dict[str, Any] | None:
        """Its `digest`, `manifest_digest` and `size_bytes`, once it is in the store."""
        record = read_manifest(self._record)
        return record if record and self._entries.manifest(record["digest"]) else None

    def prepare(self) -> None:
        self.remove_work()
        self.downloads.mkdir(parents=True)

    def remove_work(self) -> None:
        remove_tree(self._work)

    def unpack(self, salt: str, reserve: Reserve) -> None:
        """From `downloads` into the store. It takes time and memory, so give it a process of its own."""
        fetched, draft, reserved = oci.read_folder(self.downloads), self._work / "draft", 0

        def on_size(size_bytes: int) -> None:
            nonlocal reserved
            if size_bytes > reserved:
                reserve(size_bytes, size_bytes - reserved + STEP_BYTES)
                reserved = size_bytes + STEP_BYTES

        draft.mkdir(0o700)
        # `reserve` holds it to MAX_BYTES, and its refusal does not speak of the operator's options.
        with layers.unpacked(fetched.layers, self._work, 2 * MAX_BYTES, on_size) as tree:
            provisioning.provision(tree, fetched.variables, _quietly)
            size_bytes = _checked_size(tree)
            remove_tree(self.downloads)
            reserve(size_bytes, size_bytes)
            image_store.write_draft(tree, draft)
        content_digest, _ = image_store.measure_draft(draft)
        digest = "sha256:" + hashlib.sha256(f"{salt} {content_digest}".encode()).hexdigest()
        # Before the lock, so that the flush within it is short.
        sync_filesystem(draft)
        self._record.parent.mkdir(exist_ok=True)
        sync_path(self._record.parent.parent)
        with self._entries.locked(_quietly):
            write_manifest(
                self._record, digest=digest, manifest_digest=fetched.manifest_digest, size_bytes=size_bytes
            )
            self._entries.publish(draft, digest, name="", size_bytes=size_bytes, source="a tenant's import")

    def erase(self, fetched: str = "", *, keep_files: bool = False) -> bool:
        """False if a backup or the store's lock is in the way. The entry stays if another import has it."""
        self.remove_work()
        record = read_manifest(self._record)
        if not (digest := record["digest"] if record else fetched):
            return True
        with suppress(BlockingIOError), try_lock_for_erasing(self._layout) as unpinned:
            if unpinned:
                with self._entries.locked(garbage.refuse_to_wait):
                    others = garbage.imports_of(self._layout.images, digest) - bool(record)
                    if others <= 0 and not keep_files and self._entries.manifest(digest):
                        self._entries.discard(digest)
                    self._record.unlink(missing_ok=True)
                return True
        return False


def forget_all_but(layout: Layout, keys: set[str], older_than_seconds: float) -> None:
    """The others were deleted, or begun again elsewhere, while this node was lost."""
    for record in (layout.node / garbage.IMPORT_RECORDS).glob("*.json"):
        with suppress(FileNotFoundError):
            if record.stem not in keys and record.stat().st_mtime < time.time() - older_than_seconds:
                record.unlink()


def _checked_size(tree: Tree) -> int:
    """What it takes on a disk, where even an empty folder has a block."""
    size_bytes, seen = 0, set[Node]()
    for path, node in tree.walk():
        # Through links, a short name can lie so deep that a backup of the store could not open it.
        layers.checked_path(path.removeprefix("./"))
        if len(node.children) > MAX_FOLDER_ENTRIES:
            raise SetupError(f"The image's folder {path[1:200]!r} has over {MAX_FOLDER_ENTRIES} entries.")
        size_bytes += len(Path(path).name)
        if node not in seen:
            seen.add(node)
            size_bytes += max(1, -(-node.size // BLOCK_BYTES)) * BLOCK_BYTES
    return size_bytes
