"""Publications, their artifacts, and reviews."""

import json
from collections.abc import AsyncIterator, Callable
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal
from uuid import UUID

from django.http import HttpResponse, HttpResponseBase, StreamingHttpResponse
from ninja import Query, Router, Schema
from ninja.responses import NinjaJSONEncoder
from pydantic import Field

from console.api.conventions import (
    IDEMPOTENT,
    Body,
    Page,
    Paging,
    Request,
    WaitSeconds,
    once,
    page_of,
    returns_media,
)
from console.api.sessions import Wait
from console.common import downloads, revocation
from console.common.streaming import StreamAborted
from console.common.threads import in_thread
from sessions.core import access
from sessions.core.access import Can, session_for, tenant_for
from sessions.core.errors import Refusal
from sessions.formats.inspection.rendering import Layer
from sessions.models import Artifact, Publication
from sessions.review import artifacts, publications

router = Router(tags=["Artifacts"])

ARTIFACTS_AT_ONCE = 500
_JSON = "application/json; charset=utf-8"

ArtifactState = Literal["pending", "approved", "rejected", "withdrawn", "superseded"]
PageNumber = Annotated[int, Field(ge=1, le=10_000_000)]
TextEncoding = Annotated[
    str | None, Field(description="Such as `cp1250`, `shift_jis` or `utf-16le`. By default it is guessed.")
]


class NewPublication(Wait):
    paths: list[str] | None = Field(
        None, description="Files or folders, relative to /output. By default, all of it."
    )
    note: str = Field("", description="For the reviewer.")


class Chosen(Body):
    id: str
    sha256: str


class Review(Body):
    decision: Literal["approve", "reject", "withdraw"]
    artifacts: list[Chosen]
    note: str = ""


class Finding(Schema):
    kind: str
    detail: str


class ArtifactOut(Schema):
    id: UUID
    publication: UUID
    session: UUID
    generation: int
    path: str
    size: int
    sha256: str
    media_type: str
    findings: list[Finding]
    state: ArtifactState
    created_at: datetime
    decided_by: str | None
    decided_at: datetime | None
    decision_note: str | None
    expires_at: datetime | None = Field(description="When its content is erased. Null while it is pending.")
    expired: bool = Field(description="Its content was erased at the end of the retention period.")


class Skipped(Schema):
    path: str
    reason: str
    artifact: UUID | None = Field(
        None, description="For `unchanged`, the artifact that already has these bytes."
    )


class PublicationSummary(Schema):
    id: UUID
    session: UUID
    generation: int
    actor: str
    note: str
    paths: list[str] | None
    created_at: datetime
    state: str = Field(description=", ".join(Publication.State.values))
    reason: str | None
    reason_detail: str | None
    skipped_count: int = Field(description="How many files were skipped. `skipped` lists at most 2,000.")


class PublicationOut(PublicationSummary):
    artifacts: list[ArtifactOut]
    skipped: list[Skipped]


class Reviewed(Schema):
    decision: str
    artifacts: list[ArtifactOut]


def _describe(artifact: Artifact) -> dict[str, Any]:
    return vars(artifact) | {
        "publication": artifact.publication_id,
        "session": artifact.session_id,
        "generation": artifact.publication.generation,
        "expires_at": artifact.expires_at,
        "decided_by": artifact.decided_by or None,
        "decision_note": artifact.decision_note or None,
    }


def _summarise(publication: Publication) -> dict[str, Any]:
    why = {"reason": publication.reason or None, "reason_detail": publication.reason_detail or None}
    return vars(publication) | why | {"session": publication.session_id}


def reply_with_publication(
    request: Request,
    publication: Publication,
    enclose: Callable[[PublicationOut], Schema] = lambda described: described,
    *,
    status: int = 200,
) -> HttpResponseBase:
    """One JSON document with all of its artifacts. If there are many, they are read as they are sent."""
    described = PublicationOut.model_validate(_summarise(publication) | {"artifacts": []})
    # A user's text that looks like this has its quotes escaped, and no object of a user's has an array.
    before, key, after = _json(enclose(described).model_dump()).partition(b'"artifacts": [')
    first, last_path = _artifacts_after(publication, "")
    if last_path is None:
        return HttpResponse(before + key + first + after, status=status, content_type=_JSON)
    identify = revocation.identify(request)

    def read_on(path: str) -> tuple[bytes, str | None]:
        found = _artifacts_after(publication, path)
        # Afterwards, or a list that a deletion had cut short would pass for the whole.
        artifacts.source_for(identify(), publication.session_id)
        return found

    async def body(path: str | None) -> AsyncIterator[bytes]:
        yield before + key + first
        while path is not None:
            try:
                listed, path = await in_thread(partial(read_on, path))
            except Refusal:
                raise StreamAborted from None
            yield listed and b", " + listed
        yield after

    return StreamingHttpResponse(body(last_path), status=status, content_type=_JSON)


def _json(value: object) -> bytes:
    return json.dumps(value, cls=NinjaJSONEncoder).encode()


def _artifacts_after(publication: Publication, path: str) -> tuple[bytes, str | None]:
    """The next few, as the inside of a JSON array, and the path to go on from if there may be more."""
    # If it has committed since it was read, its state and its artifacts would disagree.
    if publication.state != Publication.State.DONE:
        return b"", None
    rows = list(publication.artifacts.filter(path__gt=path).order_by("path")[:ARTIFACTS_AT_ONCE])
    fields = ArtifactOut.model_fields
    listed = _json([{name: each[name] for name in fields} for each in map(_describe, rows)])
    return listed[1:-1], rows[-1].path if len(rows) == ARTIFACTS_AT_ONCE else None


@router.post("/sessions/{session_id}/publications", response={201: PublicationOut}, openapi_extra=IDEMPOTENT)
def publish(request: Request, session_id: str, body: NewPublication | None = None) -> HttpResponseBase:
    """Imports /output for review. A suspended session is not resumed; a running one pauses for the copy."""
    session, body = session_for(request.auth, session_id, need=Can.CONTROL), body or NewPublication()
    created = publications.publish(session, actor=request.auth, once=once(request, body), **body.model_dump())
    return reply_with_publication(request, created, status=201)


@router.get("/publications", response=Page[PublicationSummary])
def list_publications(
    request: Request, paging: Query[Paging], session: str | None = None, tenant: str | None = None
) -> dict[str, Any]:
    """Newest first."""
    found = (
        artifacts.publications_for(request.auth).defer("skipped").filter(**_scope(request, session, tenant))
    )
    return page_of(found, paging, lambda rows: [_summarise(row) for row in rows], order="-created_at")


@router.get("/sessions/{session_id}/publications", response=Page[PublicationSummary])
def list_session_publications(request: Request, session_id: str, paging: Query[Paging]) -> dict[str, Any]:
    """Newest first."""
    return list_publications(
        request, paging, session=str(session_for(request.auth, session_id, need=Can.WATCH).id)
    )


def _scope(request: Request, session: str | None, tenant: str | None) -> dict[str, Any]:
    scope: dict[str, Any] = {"session": access.parse_id(session, "session")} if session else {}
    return scope | ({"session__tenant": tenant_for(request.auth, tenant)} if tenant else {})


@router.get("/publications/{publication_id}", response=PublicationOut)
def get_publication(request: Request, publication_id: str, wait_seconds: WaitSeconds = 0) -> HttpResponseBase:
    publication = artifacts.publication_for(request.auth, publication_id)
    return reply_with_publication(request, publications.wait_for(publication, wait_seconds))


@router.get("/publications/{publication_id}/content", openapi_extra=returns_media("application/octet-stream"))
def download_publication(request: Request, publication_id: str) -> HttpResponseBase:
    """Downloads the publication's approved artifacts as one zip."""
    publication = artifacts.publication_for(request.auth, publication_id)
    return downloads.zip_download(request, publication, actor=request.auth)


@router.get(
    "/sessions/{session_id}/artifacts/content", openapi_extra=returns_media("application/octet-stream")
)
def download_session_artifacts(request: Request, session_id: str) -> HttpResponseBase:
    """Downloads the newest approved version of each of the session's artifacts as one zip."""
    return downloads.zip_download(request, artifacts.source_for(request.auth, session_id), actor=request.auth)


@router.get("/artifacts", response=Page[ArtifactOut])
def list_artifacts(
    request: Request,
    paging: Query[Paging],
    state: ArtifactState | None = None,
    session: str | None = None,
    tenant: str | None = None,
) -> dict[str, Any]:
    """Newest first. A reviewer sees all of the tenant's."""
    found = artifacts.artifacts_for(request.auth).filter(**_scope(request, session, tenant))
    found = found.filter(state=state) if state else found
    return page_of(found, paging, lambda rows: [_describe(row) for row in rows], order="-created_at")


@router.get("/artifacts/{artifact_id}", response=ArtifactOut)
def get_artifact(request: Request, artifact_id: str) -> dict[str, Any]:
    return _describe(artifacts.artifact_for(request.auth, artifact_id))


@router.get("/artifacts/{artifact_id}/preview", response=dict[str, Any])
def preview_artifact(
    request: Request,
    artifact_id: str,
    page: PageNumber = 1,
    form: Annotated[Literal["text"] | None, Query(alias="as")] = None,
    encoding: TextEncoding = None,
) -> dict[str, Any]:
    """For reviewers. `kind` is text, table, document, image, archive or binary. See also `has_more`."""
    artifact = artifacts.artifact_for(request.auth, artifact_id)
    return artifacts.preview(
        artifact, actor=request.auth, page=page, as_text=form == "text", encoding=encoding
    )


@router.get("/artifacts/{artifact_id}/preview/image", openapi_extra=returns_media("image/png"))
def preview_image(
    request: Request, artifact_id: str, page: PageNumber | None = None, layer: Layer | None = None
) -> HttpResponse:
    """For reviewers. Returns a raster image, or one `page` of a long one or a PDF, re-encoded as PNG.

    The `layer` `colours` ignores transparency, and `alpha` shows only the transparency.
    """
    artifact = artifacts.artifact_for(request.auth, artifact_id)
    image = artifacts.preview_image(artifact, actor=request.auth, page=page, layer=layer)
    return HttpResponse(image, content_type="image/png")


@router.get("/artifacts/{artifact_id}/preview/diff", response=dict[str, Any])
def preview_diff(request: Request, artifact_id: str, encoding: TextEncoding = None) -> dict[str, Any]:
    """For reviewers. Returns the changes since the last approved version."""
    return artifacts.diff(
        artifacts.artifact_for(request.auth, artifact_id), actor=request.auth, encoding=encoding
    )


@router.get("/artifacts/{artifact_id}/content", openapi_extra=returns_media("application/octet-stream"))
def download_artifact(request: Request, artifact_id: str) -> HttpResponseBase:
    """Downloads an approved artifact. Supports `Range`."""
    return downloads.artifact_download(
        request, artifacts.artifact_for(request.auth, artifact_id), actor=request.auth
    )


@router.post("/reviews", response=Reviewed)
def review(request: Request, body: Review) -> dict[str, Any]:
    """Applies one decision to all the artifacts, atomically. Each `sha256` must match its artifact."""
    chosen = [(each.id, each.sha256) for each in body.artifacts]
    decided = artifacts.review(body.decision, chosen, actor=request.auth, note=body.note)
    return {"decision": body.decision, "artifacts": [_describe(artifact) for artifact in decided]}
