"""The content of uploads and artifacts, stored by digest under its tenant through Django's storage API.

`transfers` adds content, and `erasing` removes it.
"""

import os
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from django.core.files import File
from django.core.files.storage import FileSystemStorage, storages

from runtimes.base import disk_space
from runtimes.base.durable import sync_filesystem

REMOTE_CALLS_AT_ONCE = 16

Item = TypeVar("Item")
# A digest that the caller has computed, the size, and a seekable file.
Content = tuple[str, int, IO[bytes]]


class LocalStorage(FileSystemStorage):
    """A file appears under its name only when it is whole."""

    def get_available_name(self, name: str, max_length: int | None = None) -> str:
        return name

    def _save(self, name: str, content: Any) -> str:
        disk_space.require_room(Path(self.location).parent, content.size)
        path, drafts = Path(self.path(name)), Path(self.path("drafts"))
        for folder in (path.parent, drafts):
            folder.mkdir(parents=True, exist_ok=True)
        draft = drafts / f"{path.name}.{uuid.uuid4().hex}"
        try:
            with open(draft, "wb") as file:
                file.writelines(content.chunks(1024 * 1024))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return name

    def flush(self) -> None:
        # Once for all of them: ten thousand fsyncs would take most of an import.
        if os.path.isdir(self.location):
            sync_filesystem(Path(self.location))

    def remove_drafts(self, in_use: Callable[[str], bool]) -> None:
        """What a killed process had half written. `in_use` is asked with each digest."""
        for draft in Path(self.path("drafts")).glob("*"):
            if not in_use(draft.stem):
                draft.unlink(missing_ok=True)


def name_of(tenant_id: int, sha256: str) -> str:
    return f"v1/{tenant_id}/{sha256[:2]}/{sha256}"


def for_each(call: Callable[[Item], object], items: Iterable[Item]) -> None:
    """A bucket takes a round trip for each, so it gets several at once."""
    if isinstance(storages["blobs"], LocalStorage):
        for item in items:
            call(item)
        return
    with ThreadPoolExecutor(REMOTE_CALLS_AT_ONCE) as threads:
        list(threads.map(call, items))


def stored_size(tenant_id: int, sha256: str) -> int | None:
    with suppress(FileNotFoundError):
        return storages["blobs"].size(name_of(tenant_id, sha256))
    return None


def put(tenant_id: int, content: Content) -> None:
    sha256, size, source = content
    # A power cut can leave one that was never flushed short.
    if stored_size(tenant_id, sha256) != size:
        file = File(source)
        file.size = size
        storages["blobs"].save(name_of(tenant_id, sha256), file)


def flush() -> None:
    if isinstance(storage := storages["blobs"], LocalStorage):
        storage.flush()


def open_content(tenant_id: int, sha256: str) -> IO[bytes]:
    return storages["blobs"].open(name_of(tenant_id, sha256), "rb")


def delete(tenant_id: int, sha256: str) -> None:
    storages["blobs"].delete(name_of(tenant_id, sha256))


def remove_drafts(in_use: Callable[[str], bool]) -> None:
    storage: Any = storages["blobs"]
    storage.remove_drafts(in_use)
