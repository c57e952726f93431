"""The frame around each tab of a session, and the buttons that change its state."""

from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from console.pages.base import Visit, from_script, local_path, page, paged, posted, reporting_refusals, show
from console.pages.explain import Standing, standings_of
from console.pages.session_forms import SettingsForm
from console.pages.session_reach import reach_of
from sessions.core import access
from sessions.core.access import Can, session_for
from sessions.core.errors import Conflict, Invalid
from sessions.lifecycle import managing, operations
from sessions.lifecycle.transitions import settle
from sessions.models import Session

_DELETED = (Session.State.STOPPING, Session.State.ENDED)


def standing_of(session: Session) -> Standing:
    """Brings the session up to date. It wakes nothing."""
    return standings_of([session])[0]


def show_tab(
    request: Visit,
    standing: Standing,
    template: str,
    *,
    live_part: str = "",
    live_url: str = "",
    layout: object = "",
    **context: Any,
) -> HttpResponse:
    """A whole page or, for the script that polls it, the parts that change.

    A tab with a `live_part` is polled at its own address, so its view must not touch the sandbox.
    The page is loaded afresh when its `layout` changes.
    """
    session = standing.session
    level, deleted = access.level_of(request.actor, session), session.state in _DELETED
    context |= {
        "session": session,
        "standing": standing,
        "reach": None if deleted else reach_of(request.actor, session),
        "deleted": deleted,
        "can_control": level >= Can.CONTROL and not deleted,
        "can_own": level >= Can.OWN and not deleted,
        "watch_only": level < Can.CONTROL,
        "live_part": live_part,
        "live_url": live_url
        or (request.get_full_path() if live_part else reverse("status", args=[session.id])),
        "layout": f"{level.name} {deleted} {layout}",
    }
    if from_script(request):
        return render(request, "sessions/live.html", context)
    return show(request, template, session.tenant, **context)


def wake_or_queue(request: Visit, session: Session) -> None:
    """Waits while it wakes, but not in the queue: the page shows that better than a browser that hangs."""
    settle(session, operations.WAIT_SECONDS)
    operations.wake(session, actor=request.actor, wait_seconds=0)
    settle(session, operations.WAIT_SECONDS)


def go_back(request: Visit, session: Session) -> HttpResponse:
    return redirect(local_path(request.POST.get("next", ""), reverse("session", args=[session.id])))


@page("GET")
def status(request: Visit, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.WATCH)
    return show_tab(request, standing_of(session), "sessions/base.html")


@page("POST")
def suspend(request: Visit, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    force, memory = request.GET.get("force") == "true", request.GET.get("memory") != "false"
    with reporting_refusals(request):
        try:
            operations.suspend_session(session, actor=request.actor, force=force, memory=memory)
        except Conflict as refusal:
            # The page has a notice of its own for this, with the way to force it.
            if refusal.code != "snapshot_failed":
                raise
    return go_back(request, session)


@page("POST")
def resume(request: Visit, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    with reporting_refusals(request):
        wake_or_queue(request, session)
    return go_back(request, session)


@page("POST")
def hold(request: Visit, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    try:
        seconds = int(request.GET.get("seconds", ""))
    except ValueError:
        raise Invalid("seconds", "Say for how many seconds to keep it awake.") from None
    with reporting_refusals(request):
        if seconds > 0:
            wake_or_queue(request, session)
        if seconds > 0 and session.state == Session.State.QUEUED:
            messages.warning(request, "The session is queued. You can keep it awake once it is running.")
        else:
            managing.hold_session(session, seconds, actor=request.actor)
    return go_back(request, session)


@page("POST")
def delete(request: Visit, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN)
    with reporting_refusals(request):
        if operations.end_session(session, actor=request.actor).state == Session.State.ENDED:
            messages.success(request, f"Deleted {session}.")
            return redirect(f"/?tenant={session.tenant.slug}")
    return redirect("session", session.id)


@page("GET", "POST")
def session_settings(request: Visit, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN if request.method == "POST" else Can.WATCH)
    form = SettingsForm.of(session, request.actor, posted(request))
    if form.is_valid():
        with form.showing_refusals():
            managing.change_session(session, actor=request.actor, **form.changes())
            messages.success(request, "Saved.")
            return redirect("session-settings", session.id)
    return show_tab(request, standing_of(session), "sessions/settings.html", status=form.status, form=form)


@page("GET")
def events(request: Visit, session_id: str) -> HttpResponse:
    standing = standing_of(session_for(request.actor, session_id, need=Can.WATCH))
    rows = paged(request, access.events_for(request.actor).filter(session=standing.session), order="-id")
    return show_tab(request, standing, "sessions/events.html", live_part="parts/events.html", rows=rows)
