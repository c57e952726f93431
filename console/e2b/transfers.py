"""The sandbox's plain HTTP routes: its health, and files in and out."""

import posixpath
from collections.abc import Iterable, Iterator

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse

from console.common import request_bodies, streaming
from console.e2b import bodies
from console.e2b.callers import Caller, SandboxGone
from console.e2b.filesystem import METADATA
from console.e2b.schemas import unsupported
from sessions.core.errors import Invalid
from sessions.work import files

METADATA_HEADER = b"x-metadata-"
MAX_METADATA, MAX_METADATA_BYTES = 32, 1024


def health(request: HttpRequest) -> HttpResponse:
    """Does not resume the sandbox."""
    lifetime = Caller.of(request).lifetime
    if lifetime.paused and not lifetime.auto_resume:
        raise SandboxGone("It is paused.")
    return HttpResponse(status=204)


def interpret(request: HttpRequest) -> HttpResponse:
    raise unsupported("the code interpreter")


def download(request: HttpRequest) -> HttpResponseBase:
    caller = Caller.of(request)
    path = caller.path(request.GET.get("path", ""))
    size, call = files.read_file(caller.session(), path, actor=caller.actor, user=caller.user)
    return streaming.attachment(call, caller.still_allowed(raw=True), posixpath.basename(path), size=size)


def _metadata(request: HttpRequest) -> dict[str, str]:
    # Not request.headers, which cannot tell _ from -.
    headers = request.scope["headers"]  # type: ignore[attr-defined]
    pairs = {
        name[len(METADATA_HEADER) :].decode("latin-1"): value.decode("latin-1")
        for name, value in headers
        if name.startswith(METADATA_HEADER)
    }
    if len(pairs) > MAX_METADATA or any(len(value) > MAX_METADATA_BYTES for value in pairs.values()):
        raise Invalid(
            "metadata", f"A file may have {MAX_METADATA} values of {MAX_METADATA_BYTES} bytes each."
        )
    return pairs


def upload(request: HttpRequest) -> JsonResponse:
    caller, metadata, named = Caller.of(request), _metadata(request), request.GET.get("path")
    session, chunks = caller.session(), request_bodies.body_chunks(request, caller.still_allowed())
    if request.headers.get("Content-Encoding") == "gzip":
        chunks = bodies.gunzipped(chunks, settings.MAX_UPLOAD_BYTES)
    parts: Iterable[tuple[str, Iterator[bytes]]] = [("", chunks)]
    if request.content_type == "multipart/form-data":
        parts = bodies.Parts(chunks, (request.content_params or {}).get("boundary", ""))
    attributes, written = {METADATA + name: value for name, value in metadata.items()}, []
    for name, content in parts:
        if not (named or name):
            raise Invalid("path", "Name the file.")
        path = caller.path(named or name)
        files.write_file(
            session, path, filter(None, content), actor=caller.actor, user=caller.user, attributes=attributes
        )
        written.append({"name": posixpath.basename(path), "type": "file", "path": path, "metadata": metadata})
    return JsonResponse(written, safe=False)
