"""Who else may watch or control a session."""

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from console.pages.base import Form, Visit, page, posted, reporting_refusals
from console.pages.session import show_tab, standing_of
from sessions.core.access import Can, member_for, session_for
from sessions.people import members, sharing


class ShareForm(Form):
    username = forms.ChoiceField(label="Member")
    access = forms.ChoiceField(choices=[("watch", "Watch"), ("control", "Control")])


@page("GET", "POST")
def list_shares(request: Visit, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN if request.method == "POST" else Can.WATCH)
    others = sorted(one.user.name for one in members.members_of(session.tenant).exclude(user=session.owner))
    form = ShareForm(posted(request))
    form.offer("username", [(name, name) for name in others])
    if form.is_valid():
        with form.showing_refusals():
            name, level = form.cleaned_data["username"], form.cleaned_data["access"]
            sharing.share_session(session, name, level, actor=request.actor)
            messages.success(request, f"{name} can now {level} this session.")
            return redirect("sharing", session.id)
    return show_tab(
        request,
        standing_of(session),
        "sessions/sharing.html",
        status=form.status,
        form=form,
        has_others=bool(others),
        shares=sharing.shares_of(session).order_by("id"),
    )


@page("POST")
def unshare(request: Visit, session_id: str, username: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN)
    member_for(session.tenant, username)
    with reporting_refusals(request):
        sharing.unshare_session(session, username, actor=request.actor)
        messages.success(request, f"It is no longer shared with {username}.")
    return redirect("sharing", session.id)
