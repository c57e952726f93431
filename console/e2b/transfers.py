"""The sandbox's plain HTTP routes: its health, and files in and out."""

import posixpath
from collections.abc import Iterable, Iterator

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse
from django.views.decorators.csrf import csrf_exempt

from console.common import request_bodies, streaming
from console.e2b import bodies
from console.e2b.callers import Caller, SandboxGone, by_method
from console.e2b.filesystem import METADATA
from sessions.core.errors import Invalid
from sessions.work import files

METADATA_HEADER = b"x-metadata-"
# envd's limits, on the attributes as they are stored.
MAX_NAME_BYTES, MAX_METADATA_BYTES = 255, 4096


def health(request: HttpRequest) -> HttpResponse:
    """Does not resume the sandbox."""
    lifetime = Caller.of(request).lifetime
    if lifetime.paused and not lifetime.auto_resume:
        raise SandboxGone("It is paused.")
    return HttpResponse(status=204)


def download(request: HttpRequest) -> HttpResponseBase:
    caller = Caller.of_transfer(request, "read")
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
    if not all(0 < len(key) <= MAX_NAME_BYTES - len(METADATA) for key in pairs):
        raise Invalid("metadata", f"A key has 1 to {MAX_NAME_BYTES - len(METADATA)} characters.")
    stored = "".join(METADATA + key + value for key, value in pairs.items())
    if len(stored) > MAX_METADATA_BYTES or not (stored.isascii() and stored.isprintable()):
        raise Invalid("metadata", f"It may have {MAX_METADATA_BYTES} bytes of printable ASCII in all.")
    return pairs


def upload(request: HttpRequest) -> JsonResponse:
    caller = Caller.of_transfer(request, "write")
    metadata, named = _metadata(request), request.GET.get("path")
    session, chunks = caller.session(), request_bodies.body_chunks(request, caller.still_allowed())
    if request.headers.get("Content-Encoding") == "gzip":
        chunks = bodies.gunzipped(chunks, settings.MAX_UPLOAD_BYTES)
    parts: Iterable[tuple[str, Iterator[bytes]]] = [("", chunks)]
    if request.content_type == "multipart/form-data":
        parts = bodies.Parts(chunks, (request.content_params or {}).get("boundary", ""))
    attributes = {METADATA + name: value for name, value in metadata.items()}
    written: list[dict[str, object]] = []
    for name, content in parts:
        if not (named or name):
            raise Invalid("path", "Name the file.")
        if named and written:
            raise Invalid("body", "With `path` it may hold one file. Only the first was written.")
        path = caller.path(named or name)
        files.write_file(
            session, path, filter(None, content), actor=caller.actor, user=caller.user, attributes=attributes
        )
        written.append({"name": posixpath.basename(path), "type": "file", "path": path, "metadata": metadata})
    if not written:
        raise Invalid("body", "It has no part named `file`.")
    return JsonResponse(written, safe=False)


@csrf_exempt
def transfer(request: HttpRequest) -> HttpResponseBase:
    response = by_method(GET=download, POST=upload)(request)
    # A browser opens signed URLs on the console's own origin, where a sandbox's page must never run.
    response["Content-Security-Policy"] = "sandbox; default-src 'none'; frame-ancestors 'none'"
    if "signature" in request.GET:
        # They are made for other sites' pages. No cookie counts here.
        response["Access-Control-Allow-Origin"] = "*"
    return response
