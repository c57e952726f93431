"""A session's files. Each view declares `path` for the schema, and reads it with `requested_path`."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any, Literal

from django.http import StreamingHttpResponse
from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import BINARY_BODY, Page, Paging, Request, returns_media
from console.common import request_bodies, streaming
from console.common.file_paths import requested_path
from runtimes.protocol import files as protocol
from sessions.core.access import Can, session_for
from sessions.core.errors import Conflict
from sessions.work import entries, files

router = Router(tags=["Files"])


class Written(Schema):
    path: str
    size: int
    sha256: str


class FileText(Schema):
    path: str
    size: int
    text: str
    truncated: bool


class Entry(Schema):
    name: str
    path: str = Field(description="A byte that is not UTF-8 is shown as `\\xff`.")
    encoded_path: str = Field(description="Its exact bytes, percent-encoded. Put it after `?path=` as it is.")
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    modified_at: datetime
    target: str | None = Field(description="Where a symlink points.")


@router.put("/sessions/{session_id}/files", response=Written, openapi_extra=BINARY_BODY)
def write_file(
    request: Request, session_id: str, path: str, executable: bool | None = None
) -> protocol.Written:
    """Creates missing parent directories, and replaces the file atomically."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    return files.write_file(
        session,
        requested_path(request),
        request_bodies.body_chunks(request, streaming.still_allowed(request, session, Can.CONTROL)),
        actor=request.auth,
        executable=executable,
    )


@router.get(
    "/sessions/{session_id}/files", response=FileText, openapi_extra=returns_media("application/octet-stream")
)
def read_file(
    request: Request,
    session_id: str,
    path: str,
    form: Annotated[Literal["bytes", "text"], Query(alias="as")] = "bytes",
) -> StreamingHttpResponse | dict[str, Any]:
    """**Raw**, unless `as=text` asks for up to 256 KiB of safe text."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    if form == "text":
        return asdict(files.read_text(session, requested_path(request), actor=request.auth))
    return streaming.file_download(request, session, requested_path(request), actor=request.auth)


@router.delete("/sessions/{session_id}/files", response={204: None})
def delete_file(request: Request, session_id: str, path: str, recursive: bool = False) -> Status[None]:
    """A directory must be empty, unless `recursive` is set."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    entries.delete_file(session, requested_path(request), actor=request.auth, recursive=recursive)
    return Status(204, None)


@router.get("/sessions/{session_id}/entry", response=Entry)
def get_entry(request: Request, session_id: str, path: str) -> protocol.Entry:
    """Returns the path's metadata, following symlinks."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    return entries.describe(session, requested_path(request), actor=request.auth, follow=True)


@router.put("/sessions/{session_id}/directory", response={204: None})
def make_directory(request: Request, session_id: str, path: str) -> Status[None]:
    """Creates the directory and its parents. Succeeds if it already exists."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    try:
        entries.make_directory(session, requested_path(request), actor=request.auth)
    except Conflict as refusal:
        if refusal.code != "directory_exists":
            raise
    return Status(204, None)


@router.get("/sessions/{session_id}/directory", response=Page[Entry])
def list_directory(
    request: Request, session_id: str, paging: Query[Paging], path: str = files.WORKSPACE
) -> dict[str, Any]:
    """Sorted by name, in byte order."""
    session = session_for(request.auth, session_id, need=Can.CONTROL)
    found, cursor = entries.list_directory(
        session, requested_path(request, path), actor=request.auth, cursor=paging.cursor, limit=paging.limit
    )
    return {"items": found, "next": cursor}
