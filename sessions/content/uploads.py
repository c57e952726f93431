"""Files and unpacked archives that sessions can be given under /input."""

import errno
import tempfile
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from runtimes.terminal.safe_text import safe_text
from sessions.capacity import storage
from sessions.content import blobs
from sessions.core import access, audit
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Invalid, NotFound, OutOfSpace
from sessions.core.idempotency import Once, without_key
from sessions.formats.archives import paths
from sessions.formats.archives.entries import BadArchive, Limits
from sessions.formats.archives.reader import read_files
from sessions.formats.archives.spool import Content, Spool
from sessions.formats.encoding import SAMPLE_BYTES, Encoding, code_page, detect
from sessions.models import Role, Session, Tenant, Upload, UploadedFile

PREVIEW_BYTES = 256 * 1024


@dataclass(frozen=True)
class Unpacking:
    keep_top_folder: bool = False
    name_encoding: str | None = None


@dataclass(frozen=True)
class Preview:
    path: str
    size: int
    text: str
    truncated: bool
    # None for a file that is not text.
    encoding: str | None


@dataclass(frozen=True, slots=True)
class _File:
    path: str
    executable: bool
    content: Content


def limits() -> Limits:
    return Limits(file_bytes=settings.MAX_UPLOAD_BYTES, total_bytes=settings.MAX_UPLOAD_BYTES)


def uploads_for(actor: Actor) -> QuerySet[Upload]:
    uploads = Upload.objects.select_related("tenant", "owner")
    if actor.is_operator:
        return uploads
    memberships = access.memberships_of(actor)
    return uploads.filter(
        Q(owner=actor.user) | Q(tenant_id__in=memberships.filter(role=Role.MANAGER).values("tenant_id")),
        tenant_id__in=memberships.values("tenant_id"),
    )


def upload_for(actor: Actor, upload_id: str | uuid.UUID) -> Upload:
    if upload := uploads_for(actor).filter(id=access.parse_id(upload_id, "upload")).first():
        return upload
    raise access.not_found("upload")


def _file_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name[: 4 * paths.MAX_PART_BYTES])
    too_long = len(name.encode()) > paths.MAX_PART_BYTES
    if too_long or name in ("", ".", "..") or any(character in name for character in "/\\\0"):
        raise Invalid("name", f"Give a file name of 1 to {paths.MAX_PART_BYTES} bytes, with no folder.")
    return name


def _code_page(field: str, name: str | None) -> str | None:
    try:
        return code_page(name) if name else None
    except ValueError as error:
        raise Invalid(field, str(error)) from None


@contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except BadArchive as error:
        raise Invalid("archive", str(error), code="bad_archive") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OutOfSpace(
            "storage_full", "The server's disk is full. Ask the operator to free some."
        ) from None


def create(
    tenant: Tenant,
    name: str,
    chunks: Iterable[bytes],
    *,
    actor: Actor,
    unpacking: Unpacking | None = None,
    once_for: Callable[[str], Once] | None = None,
    still_allowed: Callable[[], object] = lambda: None,
) -> Upload:
    """`tenant` is from `access.tenant_for`. `once_for` is given the digest of the bytes."""
    assert actor.user
    name, owner = _file_name(name), actor.user
    encoding = _code_page("name_encoding", unpacking.name_encoding if unpacking else None)
    storage.require_room(tenant)
    # Not in /tmp, which is often memory.
    with _as_refusals(), tempfile.TemporaryFile(dir=settings.LAYOUT.data) as scratch:
        spool = Spool(scratch)
        body = spool.add(chunks)
        once = once_for(body.sha256) if once_for else without_key(actor)
        if earlier := once.earlier(Upload):
            return earlier
        files, top = [_File(name, False, body)], None
        if unpacking:
            found = read_files(spool.open(body), limits(), encoding)
            files = [_File(file.path, file.executable, spool.add(file.chunks)) for file in found]
            top = None if unpacking.keep_top_folder else paths.top_folder(file.path for file in files)
        # Unpacking can take long enough for the caller to have been removed meanwhile.
        still_allowed()
        size = sum(file.content.size for file in files)
        storage.require_room(tenant, size)
        _store(tenant, spool, [file.content for file in files])

    def record() -> Upload:
        storage.require_room(access.lock_tenant(tenant), size)
        upload = tenant.uploads.create(
            owner=owner,
            name=name,
            unpacked=unpacking is not None,
            stripped_folder=top or "",
            size=size,
            file_count=len(files),
        )
        UploadedFile.objects.bulk_create(
            UploadedFile(
                upload_id=upload.id,
                path=file.path.removeprefix(f"{top}/" if top else ""),
                size=file.content.size,
                sha256=file.content.sha256,
                executable=file.executable,
            )
            # So that pages can go by id: a long path would not fit in a cursor.
            for file in sorted(files, key=lambda file: file.path)
        )
        event_detail = {
            "files": len(files),
            "size": upload.size,
            "sha256": body.sha256,
            "stripped_folder": top,
        }
        _record("upload_created", upload, actor, event_detail)
        return upload

    return once.make(Upload, record)[0]


def _store(tenant: Tenant, spool: Spool, contents: list[Content]) -> None:
    distinct = {content.sha256: content for content in contents}.values()
    blobs.reserve(tenant.id, [(content.sha256, content.size) for content in distinct])
    blobs.put(tenant.id, ((content.sha256, content.size, spool.open(content)) for content in distinct))
    blobs.flush()


def _record(kind: str, upload: Upload, actor: Actor, event_detail: dict[str, Any]) -> None:
    audit.record(kind, upload.tenant, actor=actor, upload=str(upload.id), name=upload.name, **event_detail)


def preview(upload: Upload, path: str | None, *, actor: Actor, encoding: str | None = None) -> Preview:
    """The start of a file as safe text. An upload of one file needs no path."""
    encoding = _code_page("encoding", encoding)
    if not path and upload.file_count > 1:
        raise Invalid("path", "Name one of the upload's files.")
    file = (upload.files.filter(path=unicodedata.normalize("NFC", path)) if path else upload.files).first()
    if file is None:
        raise access.not_found("file")
    with blobs.open_content(upload.tenant_id, file.sha256) as content:
        data = content.read(SAMPLE_BYTES)
    whole, chosen = file.size <= PREVIEW_BYTES, detect(data)[1]
    if encoding and not (chosen and chosen.bom):
        chosen = Encoding(encoding)
    text = chosen.decode_start(data[:PREVIEW_BYTES], whole=whole, errors="replace") if chosen else ""
    _record("upload_previewed", upload, actor, {"path": file.path})
    if not chosen or "\0" in text:
        return Preview(file.path, file.size, "", truncated=True, encoding=None)
    return Preview(file.path, file.size, safe_text(text.encode()), truncated=not whole, encoding=chosen.codec)


@transaction.atomic
def delete(upload: Upload, *, actor: Actor) -> None:
    """A session that has started has its own copy. `blobs.collect` erases the content."""
    if not Upload.objects.select_for_update().filter(pk=upload.pk).exists():
        raise access.not_found("upload")
    unstarted = Q(state=Session.State.STARTING) | Q(generation=0, state__in=Session.ASLEEP)
    if upload.sessions.filter(unstarted).exists():
        raise Conflict(
            "upload_in_use", "A session that has yet to start needs this upload. Try again once it runs."
        )
    _record("upload_expired" if actor is SYSTEM else "upload_deleted", upload, actor, {})
    upload.delete()


def forget_old_uploads() -> None:
    old = Upload.objects.filter(created_at__lt=timezone.now() - timedelta(days=settings.RETENTION_DAYS))
    for upload in old.select_related("tenant"):
        # One that is in use goes the next time.
        with suppress(Conflict, NotFound):
            delete(upload, actor=SYSTEM)
