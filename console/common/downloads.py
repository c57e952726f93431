"""Streamed downloads of approved artifacts, which stop if the caller loses access."""

import asyncio
import posixpath
import re
import zipfile
from collections.abc import AsyncIterator, Generator
from contextlib import ExitStack, suppress
from typing import IO

from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse
from django.utils.http import content_disposition_header

from console.common import problems, revocation
from console.common.file_names import RENAMED_LIST, safe_name, zip_names
from console.common.streaming import Check, StreamAborted
from runtimes.terminal.safe_text import label
from sessions.content import blobs
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden
from sessions.models import Artifact, Publication, Session
from sessions.review import artifacts

CHUNK_BYTES = 1024 * 1024

Chunks = Generator[bytes, None, None]

_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")


async def _while_allowed(chunks: Chunks, check: Check, kept: ExitStack) -> AsyncIterator[bytes]:
    watching = asyncio.create_task(revocation.until_refused(check))
    try:
        while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
            if watching.done():
                raise StreamAborted
            yield chunk
    finally:
        kept.close()
        if not watching.cancel():
            watching.exception()
        # It is still running in its thread if we were cancelled while it read.
        with suppress(ValueError):
            chunks.close()


def _attachment(chunks: Chunks, check: Check, kept: ExitStack, name: str) -> StreamingHttpResponse:
    # Never its own media type: a browser might render an approved page on this origin.
    response = StreamingHttpResponse(
        _while_allowed(chunks, check, kept), content_type="application/octet-stream"
    )
    response["Content-Disposition"] = str(content_disposition_header(True, safe_name(name)))
    return response


def _kept(chosen: list[Artifact]) -> ExitStack:
    (stack := ExitStack()).enter_context(artifacts.kept_for_reading(chosen))
    return stack


def _read(content: IO[bytes], span: range) -> Chunks:
    with content:
        content.seek(span.start)
        for offset in span[::CHUNK_BYTES]:
            yield content.read(min(CHUNK_BYTES, span.stop - offset))


def _requested_range(request: HttpRequest, size: int, etag: str) -> range | None:
    """One range, or None for the whole. Several ranges get the whole too, as HTTP allows."""
    match = _RANGE.fullmatch(request.headers.get("Range", ""))
    if not match or not any(match.groups()) or request.headers.get("If-Range", etag) != etag:
        return None
    if not match[1]:
        return range(max(0, size - int(match[2])), size)
    return range(int(match[1]), min(size, int(match[2]) + 1) if match[2] else size)


def artifact_download(request: HttpRequest, artifact: Artifact, *, actor: Actor) -> HttpResponseBase:
    artifacts.require_approved(artifact)
    etag, identify = f'"{artifact.sha256}"', revocation.identify(request)
    part = _requested_range(request, artifact.size, etag)
    if part is not None and not part:
        refused = problems.problem(416, "bad_range", f"The file has {artifact.size} bytes.")
        refused["Content-Range"] = f"bytes */{artifact.size}"
        return refused
    span = part or range(artifact.size)
    kept = _kept([artifact])
    content = artifacts.download(artifact, actor=actor, offset=span.start, bytes=len(span))
    response = _attachment(
        _read(content, span),
        lambda: artifacts.require_approved(artifacts.artifact_for(identify(), artifact.id)),
        kept,
        posixpath.basename(artifact.path),
    )
    response["Content-Length"], response["ETag"], response["Accept-Ranges"] = len(span), etag, "bytes"
    if part:
        response.status_code = 206
        response["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{artifact.size}"
    return response


class _ZipBuffer:
    """Buffers what zipfile writes. It cannot seek, which makes zipfile stream."""

    def __init__(self) -> None:
        self.pending = bytearray()

    def write(self, data: bytes) -> int:
        self.pending += data
        return len(data)

    def flush(self) -> None:
        pass

    def take(self) -> bytes:
        taken, self.pending = bytes(self.pending), bytearray()
        return taken


def _zip_entry(name: str, artifact: Artifact) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name, artifact.created_at.timetuple()[:6])
    entry.external_attr = 0o100644 << 16
    return entry


def _zipped(approved: list[Artifact]) -> Chunks:
    buffer = _ZipBuffer()
    names = zip_names([artifact.path for artifact in approved])
    with zipfile.ZipFile(buffer, "w") as archive:  # type: ignore[call-overload]
        if any(name != "/".join(map(safe_name, path.split("/"))) for path, name in names.items()):
            rows = [
                f"{names[each.path]}\t{label(each.path)}\t{each.id}\n"
                for each in approved
                if names[each.path] != each.path
            ]
            listed = "".join(["Name in this zip\tPublished as\tArtifact\n", *rows])
            archive.writestr(_zip_entry(RENAMED_LIST, approved[0]), listed)
        for artifact in approved:
            entry = _zip_entry(names[artifact.path], artifact)
            entry.file_size = artifact.size
            content = blobs.open_content(artifact.session.tenant_id, artifact.sha256)
            with archive.open(entry, "w") as member:
                for chunk in _read(content, range(artifact.size)):
                    member.write(chunk)
                    if len(buffer.pending) >= CHUNK_BYTES:
                        yield buffer.take()
    yield buffer.take()


def zip_download(
    request: HttpRequest, source: Publication | Session, *, actor: Actor
) -> StreamingHttpResponse:
    approved, identify = artifacts.download_approved(source, actor=actor), revocation.identify(request)
    included = {artifact.id for artifact in approved}

    def check() -> None:
        artifacts.source_for(identify(), approved[0].session_id)
        withdrawn = source.artifacts.filter(state=Artifact.State.WITHDRAWN).values_list("id", flat=True)
        if not included.isdisjoint(withdrawn):
            raise Forbidden("not_approved", "An approval has been withdrawn.")

    name = f"{'session' if isinstance(source, Session) else 'publication'}-{source.id.hex[:8]}.zip"
    return _attachment(_zipped(approved), check, _kept(approved), name)
