"""A tenant's uploads, their files and previews. None of these starts a sandbox."""

from typing import Any

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse, JsonResponse
from django.shortcuts import redirect
from django.urls import path, reverse

from console.api.uploads import NewUpload, receive
from console.pages.base import UserRequest, page, paginate, refusals_as_messages, render_page
from sessions.content import uploads
from sessions.core.access import tenant_for

CODE_PAGES_OF_NAMES = {
    "cp850": "Western European",
    "cp852": "Central European",
    "cp866": "Cyrillic",
    "cp737": "Greek",
    "cp857": "Turkish",
    "cp932": "Japanese",
    "gbk": "Simplified Chinese",
    "cp950": "Traditional Chinese",
    "cp949": "Korean",
    "cp437": "United States",
    "iso8859-1": "Latin-1, from an old Unix",
}
CODE_PAGES_OF_TEXT = {
    "utf-8": "Unicode",
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1251": "Cyrillic",
    "cp1253": "Greek",
    "cp1254": "Turkish",
    "cp932": "Japanese",
    "gbk": "Simplified Chinese",
    "cp950": "Traditional Chinese",
    "cp949": "Korean",
}


@page("GET", "PUT")
def list_or_upload(request: UserRequest, slug: str) -> HttpResponse:
    tenant, query = tenant_for(request.actor, slug), request.GET
    if request.method == "PUT":
        requested = NewUpload(
            name=query.get("name", ""),
            unpack="unpack" in query,
            keep_top_folder="keep_top_folder" in query,
            name_encoding=query.get("name_encoding"),
        )
        upload = receive(request, request.actor, tenant, requested)
        return JsonResponse({"url": reverse("upload", args=[upload.id])}, status=201)
    return render_page(
        request,
        "uploads/list.html",
        tenant,
        rows=paginate(request, uploads.uploads_for(request.actor).filter(tenant=tenant), order="-created_at"),
        max_bytes=settings.MAX_UPLOAD_BYTES,
        retention_days=settings.RETENTION_DAYS,
        code_pages=CODE_PAGES_OF_NAMES,
    )


@page("GET")
def show_upload(request: UserRequest, upload_id: str) -> HttpResponse:
    upload = uploads.upload_for(request.actor, upload_id)
    chosen, encoding = request.GET.get("path"), request.GET.get("encoding")
    context: dict[str, Any] = {"upload": upload}
    if chosen or not upload.unpacked:
        file = uploads.preview(upload, chosen, actor=request.actor, encoding=encoding)
        context |= {"file": file, "code_pages": CODE_PAGES_OF_TEXT, "asked_encoding": encoding}
        return render_page(request, "uploads/file.html", upload.tenant, **context)
    rows = paginate(request, upload.files.filter(path__icontains=request.GET.get("q", "")), order="pk")
    return render_page(request, "uploads/files.html", upload.tenant, rows=rows, **context)


@page("POST")
def delete_upload(request: UserRequest, upload_id: str) -> HttpResponse:
    upload = uploads.upload_for(request.actor, upload_id)
    with refusals_as_messages(request):
        uploads.delete(upload, actor=request.actor)
        messages.success(request, f"Deleted {upload.name}.")
    return redirect("uploads", upload.tenant.slug)


urlpatterns = [
    path("tenants/<slug>/uploads", list_or_upload, name="uploads"),
    path("uploads/<upload_id>", show_upload, name="upload"),
    path("uploads/<upload_id>/delete", delete_upload, name="delete-upload"),
]
