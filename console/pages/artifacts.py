"""The artifact page: findings, a safe preview, provenance and the review decision."""

from typing import Any, get_args

from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect

from console.common import downloads
from console.pages import review_queue
from console.pages.base import UserRequest, page, refusals_as_messages, render_page
from console.pages.publications import provenance_of
from console.pages.reviews import decide
from console.pages.uploads import CODE_PAGES_OF_TEXT
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.formats.inspection.rendering import Layer
from sessions.models import Artifact
from sessions.review import artifacts

VERSIONS_SHOWN = 10
COMMANDS_SHOWN = 8
ENCODINGS = CODE_PAGES_OF_TEXT | {
    "cp1255": "Hebrew",
    "cp1256": "Arabic",
    "cp1257": "Baltic",
    "iso8859-2": "Central European",
    "euc_jp": "Japanese",
    "utf-16-le": "Unicode",
    "utf-16-be": "Unicode",
}

_DECISION_EVENTS = [f"artifact_{after}" for _, after in artifacts.DECISIONS.values()]


def _page_number(request: UserRequest) -> int:
    try:
        return max(1, int(request.GET.get("page", "1")))
    except ValueError:
        raise Invalid("page", "A page is a number, from 1.") from None


def _content(request: UserRequest, artifact: Artifact) -> dict[str, Any]:
    actor, as_text, encoding = request.actor, request.GET.get("as") == "text", request.GET.get("encoding")
    view = artifacts.preview(
        artifact, actor=actor, page=_page_number(request), as_text=as_text, encoding=encoding
    )
    content: dict[str, Any] = {"view": view, "as_text": as_text, "encodings": ENCODINGS}
    if encoding:
        content |= {"chosen_encoding": view["encoding"], "encodings": {view["encoding"]: "Other"} | ENCODINGS}
    if view["kind"] == "image":
        content["is_wide"] = view["width"] > 2 * view["height"]
    if view["kind"] == "document":
        content["more_findings"] = [each for each in view["findings"] if each not in artifact.findings]
    if view["kind"] == "text" and view["text"]:
        content["lines"] = view["text"].removesuffix("\n").split("\n")
    if view["page"] == 1 and not as_text and (earlier := artifacts.last_approved(artifact)):
        content |= {"earlier": earlier, "diff": artifacts.diff(artifact, actor=actor, encoding=encoding)}
    return content


def _versions(actor: Actor, artifact: Artifact) -> list[Artifact]:
    """Versions of this path from all of the owner's sessions, since each job has a new session."""
    session = artifact.session
    same = artifacts.artifacts_for(actor).filter(
        path=artifact.path, session__tenant=session.tenant, session__owner=session.owner
    )
    newest = list(same.order_by("-created_at")[:VERSIONS_SHOWN])
    return newest if artifact in newest else [*newest, artifact]


def _decisions(artifact: Artifact) -> list[dict[str, Any]]:
    """Read from the audit log, since a withdrawal overwrites the approval on the artifact itself."""
    if artifact.decided_at is None:
        return []
    latest = {
        "state": artifact.state,
        "by": artifact.decided_by,
        "at": artifact.decided_at,
        "note": artifact.decision_note,
    }
    earlier = artifact.session.events.filter(kind__in=_DECISION_EVENTS, detail__artifact=str(artifact.id))
    return [latest] + [
        {
            "state": event.kind.removeprefix("artifact_"),
            "by": event.actor,
            "at": event.at,
            "note": event.detail.get("note"),
        }
        for event in earlier.exclude(kind=f"artifact_{artifact.state}").order_by("-id")
    ]


@page("GET")
def show_artifact(request: UserRequest, artifact_id: str) -> HttpResponse:
    actor = request.actor
    artifact = artifacts.artifact_for(actor, artifact_id)
    session, publication = artifact.session, artifact.publication
    may_review = artifacts.may_review(actor, session)
    before = session.commands.filter(created_at__lte=publication.created_at).order_by("-created_at")
    return render_page(
        request,
        "reviews/artifact.html",
        session.tenant,
        artifact=artifact,
        may_review=may_review,
        may_approve=artifacts.may_approve(actor, session),
        place=review_queue.position_of(actor, artifact) if may_review else None,
        commands=list(before[:COMMANDS_SHOWN])[::-1],
        versions=_versions(actor, artifact),
        decisions=_decisions(artifact),
        **provenance_of(actor, publication),
        **(_content(request, artifact) if may_review and not artifact.expired else {}),
    )


@page("POST")
def review_artifact(request: UserRequest, artifact_id: str) -> HttpResponse:
    artifact = artifacts.artifact_for(request.actor, artifact_id)
    following = review_queue.position_of(request.actor, artifact).following
    with refusals_as_messages(request):
        decide(request, [(str(artifact.id), request.POST.get("sha256", ""))])
        if artifact.state == Artifact.State.PENDING:
            if following:
                return redirect("artifact", following)
            return redirect("reviews", artifact.session.tenant.slug)
    return redirect("artifact", artifact.id)


@page("GET")
def show_image(request: UserRequest, artifact_id: str) -> HttpResponse:
    artifact = artifacts.artifact_for(request.actor, artifact_id)
    layer = next((each for each in get_args(Layer) if each == request.GET.get("layer")), None)
    image = artifacts.preview_image(artifact, actor=request.actor, page=_page_number(request), layer=layer)
    return HttpResponse(image, content_type="image/png")


@page("GET")
def download_artifact(request: UserRequest, artifact_id: str) -> HttpResponseBase:
    artifact = artifacts.artifact_for(request.actor, artifact_id)
    return downloads.artifact_download(request, artifact, actor=request.actor)
