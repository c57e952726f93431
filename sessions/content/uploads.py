"""Files and unpacked archives that sessions can be given under /input."""

import errno
import hashlib
import tempfile
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

from django.conf import settings
from django.db import Error, transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from runtimes.base import disk_space
from runtimes.terminal.safe_text import safe_text
from sessions.capacity import storage
from sessions.content import blobs, erasing, transfers
from sessions.core import access, audit, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Invalid, NotFound, OutOfSpace, Unavailable
from sessions.core.idempotency import Once, without_key
from sessions.formats.archives import links, paths
from sessions.formats.archives.entries import BadArchive, Limits, quoted
from sessions.formats.archives.reader import read_files
from sessions.formats.archives.spool import Content, Spool
from sessions.formats.encoding import SAMPLE_BYTES, Encoding, code_page, detect
from sessions.models import Role, Session, Tenant, Transfer, Upload, UploadedFile

PREVIEW_BYTES = 256 * 1024
# A deletion spends this long erasing, and leaves the rest to the worker.
ERASING_SECONDS = 2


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
    target: str = ""
    target_folder: str = ""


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
    raise access.out_of_reach(actor, "upload")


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
    length: int = 0,
    unpacking: Unpacking | None = None,
    once_for: Callable[[str], Once] | None = None,
    still_allowed: Callable[[], object] = lambda: None,
) -> Upload:
    """`tenant` is from `access.tenant_for`. `once_for` is given the digest of the bytes.

    `length` is what the sender announced, if anything. Too much is then refused before it is sent.
    """
    name = _file_name(name)
    encoding = _code_page("name_encoding", unpacking.name_encoding if unpacking else None)
    if once_for and once_for("").is_repeat():
        return _earlier(chunks, once_for)
    storage.require_room(tenant)
    with _as_refusals(), transfers.storing(tenant) as transfer:
        transfers.charge(transfer, tenant, length)
        # Not in /tmp, which is often memory.
        with tempfile.TemporaryFile(dir=settings.LAYOUT.data) as scratch:
            spool = Spool(scratch)
            body = spool.add(_charging(transfer, tenant)(chunks))
            files, top = [_File(name, False, body)], None
            if unpacking:
                charged = _charging(transfer, tenant)
                files = [
                    _File(
                        file.path,
                        file.executable,
                        spool.add(charged(file.chunks)),
                        file.target,
                        file.target_folder,
                    )
                    for file in read_files(spool.open(body), limits(), encoding)
                ]
                top = None if unpacking.keep_top_folder else paths.top_folder(file.path for file in files)
                files = _stripped(files, top) if top else files
            # Unpacking can take long enough for the caller to have been removed meanwhile.
            still_allowed()
            distinct = {file.content.sha256: file.content for file in files}.values()
            transfers.store(transfer, ((each.sha256, each.size, spool.open(each)) for each in distinct))
        blobs.flush()
        upload = Upload(tenant=tenant, name=name, unpacked=unpacking is not None, stripped_folder=top or "")
        once = once_for(body.sha256) if once_for else without_key(actor)
        return once.make(Upload, partial(_commit, upload, files, body.sha256, transfer, actor))[0]


def _stripped(files: list[_File], top: str) -> list[_File]:
    def below_top(path: str) -> str:
        return path.partition("/")[2]

    files = [
        replace(file, path=below_top(file.path), target_folder=below_top(file.target_folder))
        for file in files
    ]
    advice = f"The top folder {quoted(top)} is stripped. Set keep_top_folder, or leave the link out."
    links.require_inside({file.path: file.target for file in files if file.target}, advice)
    return files


def _earlier(chunks: Iterable[bytes], once_for: Callable[[str], Once]) -> Upload:
    """A repeat stores nothing, so it succeeds even if the first took the last of the quota."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    if upload := once_for(digest.hexdigest()).earlier(Upload):
        return upload
    raise Conflict("upload_cut_off", "Its Idempotency-Key expired meanwhile, so nothing was stored.")


def _charging(transfer: Transfer, tenant: Tenant) -> Callable[[Iterable[bytes]], Iterator[bytes]]:
    """Passes chunks on, each once the transfer is charged for all of them so far."""
    total = 0

    def charged(chunks: Iterable[bytes]) -> Iterator[bytes]:
        nonlocal total
        for chunk in chunks:
            total += len(chunk)
            disk_space.require_room(settings.LAYOUT.data, len(chunk))
            transfers.charge(transfer, tenant, total, growing=True)
            yield chunk

    return charged


def _commit(upload: Upload, files: list[_File], sha256: str, transfer: Transfer, actor: Actor) -> Upload:
    assert actor.user
    upload.owner, upload.file_count = actor.user, len(files)
    upload.size, top = sum(file.content.size for file in files), upload.stripped_folder
    transfers.commit(transfer)
    storage.require_room(access.lock_tenant(upload.tenant), upload.size)
    upload.save()
    UploadedFile.objects.bulk_create(
        UploadedFile(
            upload_id=upload.id,
            path=file.path,
            size=file.content.size,
            sha256=file.content.sha256,
            executable=file.executable,
            target=file.target,
            target_folder=file.target_folder,
        )
        # So that pages can go by id: a long path would not fit in a cursor.
        for file in sorted(files, key=lambda file: file.path)
    )
    event_detail = {
        "files": len(files),
        "size": upload.size,
        "sha256": sha256,
        "stripped_folder": top or None,
    }
    _record("upload_created", upload, actor, event_detail)
    return upload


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
    try:
        with blobs.open_content(upload.tenant_id, file.sha256) as content:
            data = content.read(SAMPLE_BYTES)
    except FileNotFoundError:
        # It may have been deleted just now.
        upload_for(actor, upload.id)
        raise
    whole, chosen = file.size <= PREVIEW_BYTES, detect(data)[1]
    if encoding and not (chosen and chosen.bom):
        chosen = Encoding(encoding)
    text = chosen.decode_start(data[:PREVIEW_BYTES], whole=whole, errors="replace") if chosen else ""
    _record("upload_previewed", upload, actor, {"path": file.path})
    if not chosen or "\0" in text:
        return Preview(file.path, file.size, "", truncated=True, encoding=None)
    return Preview(file.path, file.size, safe_text(text.encode()), truncated=not whole, encoding=chosen.codec)


def delete(upload: Upload, *, actor: Actor) -> None:
    """A session that has started has its own copy."""
    _forget(upload, actor)
    # Now, so that whoever deletes to make room has it at once. After a failure the worker does it.
    with suppress(Unavailable, OSError, Error):
        erasing.erase_unused(upload.tenant_id, ERASING_SECONDS)


@transaction.atomic
def _forget(upload: Upload, actor: Actor) -> None:
    locks.hold(locks.tenant(upload.tenant_id))
    if not Upload.objects.filter(pk=upload.pk).exists():
        raise access.not_found("upload")
    unstarted = Q(state=Session.State.STARTING) | Q(generation=0, state__in=Session.ASLEEP)
    if upload.sessions.filter(unstarted).exists():
        raise Conflict(
            "upload_in_use", "A session that has yet to start needs this upload. Try again once it runs."
        )
    _record("upload_expired" if actor is SYSTEM else "upload_deleted", upload, actor, {})
    digests = set(upload.files.values_list("sha256", flat=True))
    upload.delete()
    erasing.release(upload.tenant_id, digests)


def forget_old_uploads() -> None:
    old = Upload.objects.filter(created_at__lt=timezone.now() - timedelta(days=settings.RETENTION_DAYS))
    for upload in old.select_related("tenant"):
        # One that is in use goes the next time.
        with suppress(Conflict, NotFound):
            _forget(upload, SYSTEM)
