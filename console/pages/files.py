"""A session's files. A page reads them only while it is running, so that a visit never wakes it."""

import posixpath
from pathlib import PurePosixPath
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from django.shortcuts import redirect
from django.urls import reverse
from msgspec import to_builtins

from console.common import problems, request_bodies, streaming
from console.common.file_paths import requested_path
from console.pages.base import UserRequest, is_fetch, page, refusals_as_messages
from console.pages.session import get_status, render_tab
from runtimes.base import file_names
from sessions.core import access
from sessions.core.access import Can, session_for
from sessions.core.errors import Refusal
from sessions.models import Session, Tenant
from sessions.work import entries, files

ENTRIES_PER_PAGE = 200
DURABLE_FOLDERS = (files.WORKSPACE, "/home/user", "/output")


def _path(request: UserRequest) -> str:
    return files.full_path(requested_path(request) or files.WORKSPACE)


def _contents(request: UserRequest, session: Session, path: str) -> dict[str, Any]:
    """A folder's entries, or a file's text. A symlink may be either, so listing is tried first."""
    try:
        found, cursor = entries.list_directory(
            session, path, actor=request.actor, cursor=request.GET.get("cursor"), limit=ENTRIES_PER_PAGE
        )
    except Refusal as refusal:
        if refusal.code != "not_a_directory":
            raise
        return {"file": files.read_text(session, path, actor=request.actor)}
    found.sort(key=lambda entry: entry.type != "directory")
    return {"rows": {"items": found, "next": cursor}}


def _browse(request: UserRequest, session: Session) -> HttpResponse:
    session_status, path = get_status(session), _path(request)
    context: dict[str, Any] = {
        "encoded_path": file_names.encoded(path),
        "crumbs": [*reversed(PurePosixPath(path).parents), PurePosixPath(path)],
        "durable_folders": DURABLE_FOLDERS,
        "can_download": session.tenant.exports == Tenant.Exports.OPEN,
        "max_upload_bytes": settings.MAX_UPLOAD_BYTES,
    }
    if not session.is_executing or is_fetch(request):
        # The page reloads, and so shows the files, as soon as the session runs.
        context |= {"live_part": "sessions/files_unavailable.html", "layout": session.is_executing}
    elif access.level_of(request.actor, session) >= Can.CONTROL:
        try:
            context |= _contents(request, session, path)
        except Refusal as refusal:
            context |= {"refusal": refusal.detail, "status": problems.status_of(refusal)}
    return render_tab(request, session_status, "sessions/files.html", **context)


@page("GET", "PUT")
def browse_or_upload(request: UserRequest, session_id: str) -> HttpResponse:
    actor = request.actor
    if request.method != "PUT":
        return _browse(request, session_for(actor, session_id, need=Can.WATCH))
    session, path = session_for(actor, session_id, need=Can.CONTROL), requested_path(request)
    written = files.write_file(
        session,
        path,
        request_bodies.body_chunks(request, streaming.still_allowed(request, session, Can.CONTROL)),
        actor=actor,
    )
    return JsonResponse(to_builtins(written))


@page("GET")
def download_file(request: UserRequest, session_id: str) -> HttpResponseBase:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    return streaming.file_download(request, session, _path(request), actor=request.actor)


@page("POST")
def delete_file(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    # With no default: a request that names nothing must not erase the workspace.
    path = files.full_path(requested_path(request))
    with refusals_as_messages(request):
        entries.delete_file(session, path, actor=request.actor, recursive=True)
        messages.success(request, f"Deleted {file_names.readable(path)}.")
    folder = file_names.encoded(posixpath.dirname(path))
    return redirect(f"{reverse('files', args=[session.id])}?path={folder}")
