"""A session's timeline of checkpoints: taking, comparing, rolling back and deleting."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from console.common import problems
from console.pages.base import Form, UserRequest, once, page, post_data, refusals_as_messages
from console.pages.lineage import rollbacks_of
from console.pages.session import get_status, render_tab
from runtimes.protocol.comparisons import MAX_CHANGES, SEARCH_SECONDS
from sessions.core import access, validation
from sessions.core.access import Can, session_for
from sessions.core.errors import Conflict, SnapshotFailed, TooMany, Unavailable
from sessions.lifecycle import checkpoints, operations, rollback
from sessions.lifecycle.transitions import settle
from sessions.models import Checkpoint, Event, Session
from sessions.work import changes

ROLLBACKS_SHOWN = 10

_CUTS = {
    "too_many": f"More files differ. Only {MAX_CHANGES:,} are listed.",
    "too_slow": f"More files may differ. The search stopped after {SEARCH_SECONDS} seconds.",
    "too_deep": "More files may differ. Some folders are nested too deeply to search.",
}


class CheckpointForm(Form):
    name = forms.CharField(
        required=False,
        max_length=validation.MAX_NAME_LENGTH,
        widget=forms.TextInput({"placeholder": "Optional"}),
    )
    files_only = forms.BooleanField(required=False)


@dataclass(frozen=True)
class Saved:
    checkpoint: Checkpoint
    files_only_reason: str

    @property
    def at(self) -> datetime:
        return self.checkpoint.created_at


def copies_memory(session: Session) -> bool:
    return session.keeps != Session.Kept.FILES and session.driver.copies_memory


def checkpoint_of(request: UserRequest, session: Session, checkpoint_id: str) -> Checkpoint:
    checkpoint = checkpoints.checkpoint_for(request.actor, checkpoint_id, need=Can.CONTROL)
    if checkpoint.session_id != session.pk:
        raise access.not_found("checkpoint")
    return checkpoint


def with_reasons(found: list[Checkpoint]) -> list[Saved]:
    reasons = checkpoints.files_only_reasons(found)
    return [Saved(checkpoint, reasons.get(checkpoint.pk, "")) for checkpoint in found]


def _render_timeline(request: UserRequest, session: Session, form: Form, **context: Any) -> HttpResponse:
    session_status = get_status(session)
    saved = with_reasons(list(checkpoints.checkpoints_of(session).select_related("maker")))
    entries: list[Saved | Event] = [*saved, *rollbacks_of(session)[:ROLLBACKS_SHOWN]] if saved else []
    entries.sort(key=lambda entry: entry.at, reverse=True)
    newest = next(iter(entries), None)
    return render_tab(
        request,
        session_status,
        "checkpoints/timeline.html",
        live_part="checkpoints/entries.html",
        live_url=reverse("checkpoints", args=[session.id]),
        status=form.status,
        form=form,
        entries=entries,
        rolled_back_to=newest.detail["checkpoint"] if isinstance(newest, Event) else "",
        copies_memory=copies_memory(session),
        can_compare=changes.can_compare(session),
        **context,
    )


@page("GET", "POST")
def list_or_take(request: UserRequest, session_id: str) -> HttpResponse:
    need = Can.CONTROL if request.method == "POST" else Can.WATCH
    session, form = session_for(request.actor, session_id, need=need), CheckpointForm(post_data(request))
    if form.is_valid():
        name, memory = form.cleaned_data["name"], not form.cleaned_data["files_only"]
        with form.refusals_as_errors():
            try:
                taken = checkpoints.take_checkpoint(
                    session, actor=request.actor, name=name, memory=memory, once=once(request)
                )
            except SnapshotFailed as refusal:
                form.status = problems.status_of(refusal)
                return _render_timeline(request, session, form, unsaved=refusal)
            messages.success(request, f"Took the checkpoint {taken}.")
            return redirect("checkpoints", session.id)
    return _render_timeline(request, session, form)


@page("GET")
def show_changes(request: UserRequest, session_id: str, checkpoint_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    checkpoint = checkpoint_of(request, session, checkpoint_id)
    context: dict[str, Any] = {"entry": with_reasons([checkpoint])[0]}
    try:
        comparison = changes.list_changes(checkpoint, actor=request.actor)
        context |= {"changes": comparison.items, "cut": comparison.cut and _CUTS[comparison.cut]}
    except (Conflict, TooMany, Unavailable) as refusal:
        context["refusal"] = refusal.detail
    return render_tab(request, get_status(session), "checkpoints/changes.html", **context)


@page("POST")
def roll_back(request: UserRequest, session_id: str, checkpoint_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    checkpoint, memory = checkpoint_of(request, session, checkpoint_id), request.GET.get("memory") != "false"
    with refusals_as_messages(request):
        try:
            # The page follows the rest. A wait would hang if the session is queued.
            rollback.roll_back(session, checkpoint, actor=request.actor, memory=memory, wait_seconds=0)
        except SnapshotFailed as refusal:
            form = CheckpointForm()
            form.status = problems.status_of(refusal)
            return _render_timeline(request, session, form, unsaved=refusal, refused_rollback=checkpoint)
        settle(session, operations.WAIT_SECONDS)
        if not session.seed_id:
            messages.success(
                request, f"Rolled back to {checkpoint}. To undo this, roll back to Before rollback."
            )
    return redirect("checkpoints", session.id)


@page("POST")
def delete(request: UserRequest, session_id: str, checkpoint_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    checkpoint = checkpoint_of(request, session, checkpoint_id)
    with refusals_as_messages(request):
        checkpoints.delete_checkpoint(checkpoint, actor=request.actor)
        messages.success(request, f"Deleted the checkpoint {checkpoint}.")
    return redirect("checkpoints", session.id)
