"""Publishing a session's /output, and the result of each publication."""

from typing import Any

from django import forms
from django.core.paginator import Paginator
from django.db.models import Count, Q, QuerySet
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render

from console.common import downloads
from console.pages.base import (
    NO_AUTOCORRECT,
    Form,
    UserRequest,
    is_fetch,
    once,
    page,
    paginate,
    post_data,
    render_page,
)
from console.pages.filters import humanize
from console.pages.reviews import listing
from console.pages.session import get_status, render_tab
from sessions.core import access
from sessions.core.access import Can, session_for
from sessions.core.actors import Actor
from sessions.models import Artifact, Job, Publication
from sessions.review import artifacts, publications

# Long enough that a small publication's page opens with its artifacts.
FIRST_WAIT_SECONDS = 5
SKIPPED_PER_PAGE = 100

_WHY_SKIPPED = {
    "symlink": "It is a symbolic link, and links are never followed. Copy the file itself into /output.",
    "hard_link": "It is a hard link. Publish a copy of it instead.",
    "not_a_regular_file": "It is a pipe, a socket or a device, not a file.",
    "sparse": "It is a sparse file that consists mostly of holes.",
    "too_large": "It would exceed the publication's size limit. Try publishing it by itself.",
    "too_many_files": "It would exceed the publication's file limit. Pack the files into an archive.",
    "path_too_long": "Its path is too long, or too many folders deep.",
    "name_not_utf8": "Its name is not valid UTF-8. Rename it.",
    "unreadable": "The session's user may not read it. Change its mode with chmod.",
    "not_found": "There is no such file or folder in /output.",
    "unfinished_upload": "It is part of an upload that was interrupted or had not finished.",
    "unchanged": "It has not changed since it was last published.",
}


class PublishForm(Form):
    note = forms.CharField(
        label="Note for the reviewer",
        required=False,
        max_length=publications.MAX_NOTE_LENGTH,
        widget=forms.TextInput({"placeholder": "Optional"}),
    )
    paths = forms.CharField(
        label="Only these files or folders",
        required=False,
        widget=forms.Textarea({"rows": 2, "placeholder": "report.csv", **NO_AUTOCORRECT}),
        help_text="One per line, relative to /output.",
    )

    def clean_paths(self) -> list[str] | None:
        return [line for line in self.cleaned_data["paths"].splitlines() if line.strip()] or None


def provenance_of(actor: Actor, publication: Publication) -> dict[str, Any]:
    """For reviews/provenance.html. A reviewer may be unable to open the session or its job."""
    return {
        "publication": publication,
        "source": publication.session,
        "job": Job.objects.filter(session=publication.session_id).first(),
        "opens_session": access.sessions_for(actor).filter(pk=publication.session_id).exists(),
    }


def _with_state_counts(rows: QuerySet[Publication]) -> QuerySet[Publication]:
    counts = {
        state: Count("artifacts", filter=Q(artifacts__state=state, artifacts__staged_in=None))
        for state in Artifact.State.values
    }
    return rows.defer("skipped").annotate(**counts)


@page("GET", "POST")
def list_or_publish(request: UserRequest, session_id: str) -> HttpResponse:
    actor = request.actor
    session = session_for(actor, session_id, need=Can.CONTROL if request.method == "POST" else Can.WATCH)
    form = PublishForm(post_data(request))
    if form.is_valid():
        with form.refusals_as_errors():
            publication = publications.publish(
                session, actor=actor, once=once(request), wait_seconds=FIRST_WAIT_SECONDS, **form.cleaned_data
            )
            return redirect("publication", publication.id)
    return render_tab(
        request,
        get_status(session),
        "sessions/publications.html",
        live_part="sessions/publication_rows.html",
        status=form.status,
        form=form,
        session_downloadable=artifacts.count_downloadable(session),
        rows=paginate(request, _with_state_counts(session.publications.all()), order="-created_at"),
    )


@page("GET")
def show_publication(request: UserRequest, publication_id: str) -> HttpResponse:
    actor = request.actor
    publication = artifacts.publication_for(actor, publication_id)
    if is_fetch(request):
        return render(request, "reviews/publication_live.html", {"publication": publication})
    skipped = Paginator(publication.skipped, SKIPPED_PER_PAGE).get_page(request.GET.get("skipped"))
    return render_page(
        request,
        "reviews/publication.html",
        publication.session.tenant,
        downloadable=artifacts.count_downloadable(publication),
        session_downloadable=artifacts.count_downloadable(publication.session),
        skipped=skipped,
        skipped_rows=[
            entry | {"why": _WHY_SKIPPED.get(entry["reason"]) or humanize(entry["reason"])}
            for entry in skipped
        ],
        unlisted=publication.skipped_count - len(publication.skipped),
        **provenance_of(actor, publication),
        **listing(request, artifacts.artifacts_for(actor).filter(publication=publication)),
    )


@page("GET")
def download_publication(request: UserRequest, publication_id: str) -> HttpResponseBase:
    publication = artifacts.publication_for(request.actor, publication_id)
    return downloads.zip_download(request, publication, actor=request.actor)


@page("GET")
def download_session_artifacts(request: UserRequest, session_id: str) -> HttpResponseBase:
    session = artifacts.source_for(request.actor, session_id)
    return downloads.zip_download(request, session, actor=request.actor)
