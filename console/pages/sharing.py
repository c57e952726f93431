"""Sharing a session with other members."""

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from console.pages.base import Form, UserRequest, page, post_data, refusals_as_messages
from console.pages.session import get_status, render_tab
from sessions.core.access import Can, member_for, session_for
from sessions.people import members, sharing


class ShareForm(Form):
    username = forms.ChoiceField(label="Member")
    access = forms.ChoiceField(choices=[("watch", "Watch"), ("control", "Control")])


@page("GET", "POST")
def list_shares(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN if request.method == "POST" else Can.WATCH)
    others = sorted(one.user.name for one in members.members_of(session.tenant).exclude(user=session.owner))
    form = ShareForm(post_data(request))
    form.set_choices("username", [(name, name) for name in others])
    if form.is_valid():
        with form.refusals_as_errors():
            name, level = form.cleaned_data["username"], form.cleaned_data["access"]
            sharing.share_session(session, name, level, actor=request.actor)
            messages.success(request, f"{name} can now {level} this session.")
            return redirect("sharing", session.id)
    return render_tab(
        request,
        get_status(session),
        "sessions/sharing.html",
        status=form.status,
        form=form,
        has_others=bool(others),
        shares=sharing.shares_of(session).order_by("id"),
    )


@page("POST")
def unshare(request: UserRequest, session_id: str, username: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN)
    member_for(session.tenant, username)
    with refusals_as_messages(request):
        sharing.unshare_session(session, username, actor=request.actor)
        messages.success(request, f"It is no longer shared with {username}.")
    return redirect("sharing", session.id)
