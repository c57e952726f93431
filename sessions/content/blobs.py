"""The content of uploads and artifacts, stored by digest under its tenant through Django's storage API.

To add content: `reserve` it, `put` the files, `flush`, and only then commit the rows that refer to it.
Whatever no row refers to is erased by `collect`, so a crash half way leaks nothing.
"""

import os
import time
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import IO, Any

from django.conf import settings
from django.core.files import File
from django.core.files.storage import FileSystemStorage, storages
from django.db import transaction
from django.db.models import Exists, OuterRef
from django.utils import timezone

from runtimes.base.durable import sync_filesystem
from runtimes.base.pinning import try_lock_for_erasing
from sessions.models import Artifact, Blob, UploadedFile

# Longer than any upload or import takes.
RESERVED_FOR = timedelta(hours=6)
COLLECTED_AT_ONCE = 500
# Every other writer waits meanwhile, and a bucket takes a round trip for each.
COLLECTING_SECONDS = 0.1
REMOTE_PUTS_AT_ONCE = 16


class LocalStorage(FileSystemStorage):
    """A file appears under its name only when it is whole."""

    def get_available_name(self, name: str, max_length: int | None = None) -> str:
        return name

    def _save(self, name: str, content: Any) -> str:
        path, drafts = Path(self.path(name)), Path(self.path("drafts"))
        for folder in (path.parent, drafts):
            folder.mkdir(parents=True, exist_ok=True)
        draft = drafts / uuid.uuid4().hex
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

    def remove_old_drafts(self) -> None:
        for draft in Path(self.path("drafts")).glob("*"):
            if draft.stat().st_mtime < (timezone.now() - RESERVED_FOR).timestamp():
                draft.unlink(missing_ok=True)


def name_of(tenant_id: int, sha256: str) -> str:
    return f"v1/{tenant_id}/{sha256[:2]}/{sha256}"


def reserve(tenant_id: int, contents: Iterable[tuple[str, int]]) -> None:
    """Keep each (sha256, size) from being collected while it is stored and its rows are made."""
    now = timezone.now()
    rows = [
        Blob(tenant_id=tenant_id, sha256=sha256, size=size, wanted_at=now)
        for sha256, size in dict(contents).items()
    ]
    Blob.objects.bulk_create(
        rows, update_conflicts=True, update_fields=["wanted_at"], unique_fields=["tenant_id", "sha256"]
    )


def put(tenant_id: int, contents: Iterable[tuple[str, int, IO[bytes]]]) -> None:
    """Store each (sha256, size, seekable file), whose digest the caller has computed."""
    storage = storages["blobs"]

    def put_one(content: tuple[str, int, IO[bytes]]) -> None:
        name, size, file = name_of(tenant_id, content[0]), content[1], File(content[2])
        # A power cut can leave one that was never flushed short.
        with suppress(FileNotFoundError):
            if storage.size(name) == size:
                return
        file.size = size
        storage.save(name, file)

    if isinstance(storage, LocalStorage):
        for content in contents:
            put_one(content)
        return
    waiting = iter(contents)
    with ThreadPoolExecutor(REMOTE_PUTS_AT_ONCE) as threads:
        while batch := list(islice(waiting, 8 * REMOTE_PUTS_AT_ONCE)):
            list(threads.map(put_one, batch))


def flush() -> None:
    if isinstance(storage := storages["blobs"], LocalStorage):
        storage.flush()


def open_content(tenant_id: int, sha256: str) -> IO[bytes]:
    return storages["blobs"].open(name_of(tenant_id, sha256), "rb")


def collect() -> None:
    with try_lock_for_erasing(settings.LAYOUT) as free:
        if free:
            _erase_unused()


def _erase_unused() -> None:
    storage, content = storages["blobs"], {"sha256": OuterRef("sha256")}
    unused = Blob.objects.filter(
        ~Exists(Artifact.objects.filter(**content, session__tenant=OuterRef("tenant_id"), expired=False)),
        ~Exists(UploadedFile.objects.filter(**content, upload__tenant=OuterRef("tenant_id"))),
        wanted_at__lt=timezone.now() - RESERVED_FOR,
    )
    while candidates := list(unused.values_list("pk", flat=True)[:COLLECTED_AT_ONCE]):
        # Asked again inside the transaction, or content that was reserved just now could be erased.
        with transaction.atomic():
            erased, until = [], time.monotonic() + COLLECTING_SECONDS
            for blob in unused.filter(pk__in=candidates):
                storage.delete(name_of(blob.tenant_id, blob.sha256))
                erased.append(blob.pk)
                if time.monotonic() > until:
                    break
            Blob.objects.filter(pk__in=erased).delete()
    if isinstance(storage, LocalStorage):
        storage.remove_old_drafts()
