"""Forking a session, as it is now or from one of its checkpoints."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from console.common import problems
from console.pages.base import UserRequest, once, page, post_data
from console.pages.checkpoints import checkpoint_of, copies_memory, with_reasons
from console.pages.session import get_status, render_tab
from console.pages.session_forms import SessionForm
from sessions.core.access import Can, session_for
from sessions.core.actors import Actor
from sessions.core.errors import SnapshotFailed
from sessions.egress import grants
from sessions.lifecycle import forks, operations
from sessions.lifecycle.transitions import settle
from sessions.models import Session


class ForkForm(SessionForm):
    count = forms.IntegerField(label="Copies", min_value=1, max_value=forks.MAX_COUNT, initial=1)
    files_only = forms.BooleanField(required=False)

    def __init__(self, data: Any, session: Session, actor: Actor) -> None:
        super().__init__(data, initial={"credentials": list(grants.inheritable(session, actor=actor))})
        self.fields = {name: self.fields[name] for name in ("count", "labels", "credentials", "files_only")}
        self.set_credential_choices(grants.grantable(Session(tenant=session.tenant, owner=actor.user), actor))
        self.fields["credentials"].help_text = "The copies can use only these, whatever their memory holds."


@page("GET", "POST")
def fork(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    checkpoint_id = request.GET.get("checkpoint")
    checkpoint = checkpoint_of(request, session, checkpoint_id) if checkpoint_id else None
    form, unsaved = ForkForm(post_data(request), session, request.actor), None
    if form.is_valid():
        fields = dict(form.cleaned_data)
        fields["memory"] = not fields.pop("files_only")
        with form.refusals_as_errors():
            try:
                key = once(request, str(checkpoint_id))
                copies = forks.fork_session(
                    session, actor=request.actor, checkpoint=checkpoint, once=key, wait_seconds=0, **fields
                )
            except SnapshotFailed as refusal:
                form.status, unsaved = problems.status_of(refusal), refusal
            else:
                return _redirect_to_copies(request, session, copies)
    return render_tab(
        request,
        get_status(session),
        "checkpoints/fork.html",
        status=form.status,
        form=form,
        unsaved=unsaved,
        entry=with_reasons([checkpoint])[0] if checkpoint else None,
        copies_memory=copies_memory(session),
    )


def _redirect_to_copies(request: UserRequest, session: Session, copies: list[Session]) -> HttpResponse:
    if len(copies) > 1:
        messages.success(request, f"Made {len(copies)} copies of {session}.")
        return redirect(f"/?tenant={session.tenant.slug}")
    settle(copies[0], operations.WAIT_SECONDS)
    messages.success(request, f"This is your copy of {session}.")
    return redirect("session", copies[0].id)
