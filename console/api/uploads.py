"""Files and archives for sessions to read under /input."""

import hashlib
import json
from dataclasses import asdict
from datetime import datetime
from typing import Any
from uuid import UUID

from django.http import HttpRequest
from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import BINARY_BODY, IDEMPOTENT, Page, Paging, Request, page_of
from console.common import revocation
from console.common.request_bodies import body_chunks
from sessions.content import uploads
from sessions.core.access import tenant_for
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.core.idempotency import Once
from sessions.models import Tenant, Upload

router = Router(tags=["Uploads"])


class NewUpload(Schema):
    name: str = Field(description="The file's name.")
    unpack: bool = Field(False, description="Unpack the body as a zip or tar archive.")
    keep_top_folder: bool = Field(False, description="Keep a folder that holds all of the archive's files.")
    name_encoding: str | None = Field(None, description="The code page of names that are not Unicode.")


class UploadSummary(Schema):
    id: UUID
    tenant: str
    owner: str
    name: str
    unpacked: bool
    size: int = Field(description="The total size of its files.")
    file_count: int
    created_at: datetime


class UploadedFileOut(Schema):
    path: str = Field(description="Relative to /input.")
    size: int
    sha256: str
    executable: bool
    target: str | None = Field(description="For a symbolic link, where it points.")


class UploadOut(UploadSummary):
    stripped_folder: str | None = Field(description="The archive's top folder, if the paths leave it out.")
    files: list[UploadedFileOut]


class UploadPreview(Schema):
    path: str
    size: int
    text: str
    truncated: bool
    encoding: str | None = Field(description="The text encoding used. Null for a binary file.")


def _summarize(upload: Upload) -> dict[str, Any]:
    return vars(upload) | {"tenant": upload.tenant.slug, "owner": upload.owner.name}


def _describe(upload: Upload) -> dict[str, Any]:
    rows = upload.files.order_by("path").values(*UploadedFileOut.model_fields)
    files = [row | {"target": row["target"] or None} for row in rows]
    return _summarize(upload) | {"stripped_folder": upload.stripped_folder or None, "files": files}


def receive(request: HttpRequest, actor: Actor, tenant: Tenant, params: NewUpload) -> Upload:
    """Store the request's body as an upload."""
    # The form's boundaries would be stored as part of the file.
    if request.content_type == "multipart/form-data":
        raise Invalid("Content-Type", "Send the bytes themselves, not a form: `curl --data-binary @file`.")
    identify = revocation.identify(request)

    def still_allowed() -> None:
        tenant_for(identify(), tenant.slug)

    def once_for(sha256: str) -> Once:
        fingerprint = json.dumps(["upload", tenant.id, params.model_dump(), sha256])
        return Once(
            actor, request.headers.get("Idempotency-Key"), hashlib.sha256(fingerprint.encode()).hexdigest()
        )

    return uploads.create(
        tenant,
        params.name,
        body_chunks(request, still_allowed),
        actor=actor,
        length=int(request.headers.get("Content-Length") or 0),
        unpacking=uploads.Unpacking(params.keep_top_folder, params.name_encoding) if params.unpack else None,
        once_for=once_for,
        still_allowed=still_allowed,
    )


@router.post("/uploads", response={201: UploadOut}, openapi_extra=IDEMPOTENT | BINARY_BODY)
def create_upload(request: Request, params: Query[NewUpload], tenant: str | None = None) -> Status[Any]:
    """Send the file as the raw body. An archive is unpacked in full or rejected, and is not itself kept."""
    return Status(201, _describe(receive(request, request.auth, tenant_for(request.auth, tenant), params)))


@router.get("/uploads", response=Page[UploadSummary])
def list_uploads(request: Request, paging: Query[Paging], tenant: str | None = None) -> dict[str, Any]:
    """Your own, and all those of a tenant that you manage, latest first."""
    found = uploads.uploads_for(request.auth)
    if tenant:
        found = found.filter(tenant=tenant_for(request.auth, tenant))
    return page_of(found, paging, lambda rows: [_summarize(upload) for upload in rows], order="-created_at")


@router.get("/uploads/{upload_id}", response=UploadOut)
def get_upload(request: Request, upload_id: str) -> dict[str, Any]:
    return _describe(uploads.upload_for(request.auth, upload_id))


@router.delete("/uploads/{upload_id}", response={204: None})
def delete_upload(request: Request, upload_id: str) -> Status[None]:
    """Refused while a session that needs it is starting. Other sessions keep their own copies."""
    uploads.delete(uploads.upload_for(request.auth, upload_id), actor=request.auth)
    return Status(204, None)


@router.get("/uploads/{upload_id}/preview", response=UploadPreview)
def preview_upload(
    request: Request, upload_id: str, path: str | None = None, encoding: str | None = None
) -> dict[str, Any]:
    """The first 256 KiB of a file as safe text, with no sandbox. `encoding` names a code page."""
    upload = uploads.upload_for(request.auth, upload_id)
    return asdict(uploads.preview(upload, path, actor=request.auth, encoding=encoding))
