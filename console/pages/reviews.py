"""A tenant's queue of pending artifacts, decisions on many at once, and their history."""

from typing import Any

from django.contrib import messages
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from console.pages import review_queue
from console.pages.base import UserRequest, page, paginate, refusals_as_messages, render_page, safe_next_url
from sessions.core.access import tenant_for
from sessions.core.errors import Invalid
from sessions.models import Artifact
from sessions.review import artifacts

_DECIDED = (Artifact.State.APPROVED, Artifact.State.REJECTED, Artifact.State.WITHDRAWN)


def listing(request: UserRequest, rows: QuerySet[Artifact]) -> dict[str, Any]:
    """One page of artifacts, for reviews/groups.html."""
    # Counted without the order, which would sort every row once more.
    numbers = Paginator(range(rows.count()), review_queue.ROWS_PER_PAGE).get_page(request.GET.get("page"))
    span = slice(max(numbers.start_index() - 1, 0), numbers.end_index())
    groups = review_queue.groups_of(request.actor, review_queue.in_review_order(rows)[span])
    decides = any(group.may_review and group.pending for group in groups)
    return {"numbers": numbers, "groups": groups, "decides": decides}


def decide(request: UserRequest, chosen: review_queue.Selection) -> None:
    note = request.POST.get("note", "").strip()
    if "\x00" in note:
        raise Invalid("note", "A note may not contain a NUL character.")
    decided = artifacts.review(request.POST.get("decision", ""), chosen, actor=request.actor, note=note)
    first = decided[0]
    what = first.path if len(decided) == 1 else f"{len(decided):,} artifacts"
    done = "Withdrew the approval of" if first.state == Artifact.State.WITHDRAWN else first.state.capitalize()
    messages.success(request, f"{done} {what}.")


@page("GET", "POST")
def list_or_decide(request: UserRequest, slug: str) -> HttpResponse:
    tenant = tenant_for(request.actor, slug)
    if request.method == "POST":
        with refusals_as_messages(request):
            decide(request, review_queue.parse_selection(request.POST, request.actor))
        return redirect(safe_next_url(request.POST.get("next", ""), reverse("reviews", args=[slug])))
    pending = review_queue.pending_in(request.actor, tenant)
    counts = review_queue.count_pending(pending)
    return render_page(request, "reviews/queue.html", tenant, counts=counts, **listing(request, pending))


@page("GET")
def history(request: UserRequest, slug: str) -> HttpResponse:
    actor, tenant = request.actor, tenant_for(request.actor, slug)
    state = request.GET.get("state")
    found = artifacts.artifacts_for(actor).filter(
        session__tenant=tenant,
        state__in=[state] if state in _DECIDED else _DECIDED,
        path__icontains=request.GET.get("q", "")[:200],
    )
    rows = paginate(request, found, order="-decided_at")
    approving = {row.session for row in rows["items"] if row.state == Artifact.State.APPROVED}
    reviewed = {session.id for session in approving if artifacts.may_review(actor, session)}
    return render_page(request, "reviews/history.html", tenant, rows=rows, reviewed=reviewed, states=_DECIDED)
