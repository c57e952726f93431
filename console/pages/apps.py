"""A session's web apps: the ports that listen, opening one, and links for outsiders."""

from datetime import timedelta

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from console.pages.base import Form, UserRequest, once, page, post_data, refusals_as_messages
from console.pages.session import get_status, render_tab
from sessions.core import access
from sessions.core.access import Can, session_for
from sessions.core.errors import Refusal
from sessions.models import Preview, Session, Tenant
from sessions.work import ports, preview_visits, previews

# Each Jupyter kernel listens on several ports, none of which speaks HTTP.
KERNEL_COMMAND = "-m ipykernel_launcher"


class LinkForm(Form):
    port = forms.IntegerField(min_value=1, max_value=65535)
    hours = forms.TypedChoiceField(
        label="Expires",
        choices=[(1, "In an hour"), (24, "In a day"), (7 * 24, "In 7 days"), (30 * 24, "In 30 days")],
        coerce=int,
        initial=24,
    )


def _why_no_previews(request: UserRequest, session: Session) -> str:
    if session.is_deleted:
        return "deleted"
    if session.tenant.exports != Tenant.Exports.OPEN:
        return "reviewed"
    if access.level_of(request.actor, session) < Can.CONTROL:
        return "watching"
    return "" if previews.domain() else "no_domain"


@page("GET", "POST")
def list_apps(request: UserRequest, session_id: str) -> HttpResponse:
    need = Can.CONTROL if request.method == "POST" else Can.WATCH
    session = session_for(request.actor, session_id, need=need)
    form, new_link = LinkForm(post_data(request)), None
    if form.is_valid():
        with form.refusals_as_errors():
            _, new_link = previews.create_preview(
                session,
                form.cleaned_data["port"],
                actor=request.actor,
                kind=Preview.Access.LINK,
                expires_at=timezone.now() + timedelta(hours=form.cleaned_data["hours"]),
                once=once(request),
            )
            if new_link is None:
                messages.info(request, "That link was shown once already. If it is lost, make another.")
                return redirect("apps", session.id)
            form = LinkForm()

    status, why_not, failure = get_status(session), _why_no_previews(request, session), ""
    made = [] if why_not else list(previews.previews_of(session).order_by("-created_at"))
    try:
        found = ports.listening(session)
        commands = {each.port: each.command for each in found if KERNEL_COMMAND not in each.command}
    except Refusal as refusal:
        commands, failure = {}, refusal.detail
    if session.state != Session.State.RUNNING and session.kept == Session.Kept.SNAPSHOT:
        commands = dict.fromkeys(sorted(preview.port for preview in made if preview.port), "")
    form.initial["port"] = next(iter(commands), None)
    return render_tab(
        request,
        status,
        "sessions/apps.html",
        live_part="sessions/app_rows.html",
        layout=why_not,
        status=form.status,
        form=form,
        new_link=new_link,
        why_not=why_not,
        failure=failure,
        apps=commands.items(),
        links=[preview for preview in made if preview.access == Preview.Access.LINK],
    )


@page("GET")
def open_app(request: UserRequest, session_id: str, port: int) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    # Or an app could send its viewer here, to make previews in their name.
    if request.headers.get("Sec-Fetch-Site") in ("same-origin", "none"):
        with refusals_as_messages(request):
            preview = previews.preview_of_port(session, port, actor=request.actor)
            return redirect(preview_visits.Address(preview.id, port).console_path)
    return redirect("apps", session.id)


@page("POST")
def revoke_link(request: UserRequest, session_id: str, preview_id: str) -> HttpResponse:
    previews.revoke_preview(previews.preview_for(request.actor, session_id, preview_id), actor=request.actor)
    messages.success(request, "Revoked the link.")
    return redirect("apps", session_id)
