"""The layout shared by a session's tabs, and the actions that change its state."""

from typing import Any

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from console.pages import lineage
from console.pages.base import (
    UserRequest,
    is_fetch,
    page,
    paginate,
    post_data,
    refusals_as_messages,
    render_page,
    safe_next_url,
)
from console.pages.session_egress import egress_summary
from console.pages.session_forms import SettingsForm
from console.pages.session_status import SessionStatus, get_statuses
from sessions.core import access, audit
from sessions.core.access import Can, session_for
from sessions.core.errors import Conflict, Invalid
from sessions.lifecycle import managing, operations, recovery, resizing
from sessions.lifecycle.transitions import settle
from sessions.models import Node, Session
from sessions.nodes.node import known_names


def get_status(session: Session) -> SessionStatus:
    """Refresh the session from the node, without resuming it."""
    return get_statuses([session])[0]


def render_tab(
    request: UserRequest,
    session_status: SessionStatus,
    template: str,
    *,
    live_part: str = "",
    live_url: str = "",
    layout: object = "",
    **context: Any,
) -> HttpResponse:
    """A whole page or, for the script that polls it, the parts that change.

    A tab with a `live_part` is polled at its own address, so its view must not touch the sandbox.
    The page reloads when its `layout` changes.
    """
    session = session_status.session
    level, deleted = access.level_of(request.actor, session), session.is_deleted
    rollback = lineage.rollbacks_of(session).first()
    context |= {
        "parent": lineage.parent_of(request.actor, session),
        "rollback": rollback,
        "session": session,
        "session_status": session_status,
        "egress": None if deleted else egress_summary(request.actor, session),
        "deleted": deleted,
        "has_bucket": settings.HAS_BUCKET,
        "shows_node": len(known_names()) > 1 and not deleted and not Node.is_gone(session.node_id),
        "can_control": level >= Can.CONTROL and not deleted,
        "can_own": level >= Can.OWN and not deleted,
        "watch_only": level < Can.CONTROL,
        "live_part": live_part,
        "live_url": live_url
        or (request.get_full_path() if live_part else reverse("status", args=[session.id])),
        # Without a live part, it would go on showing the files from before a rollback.
        "layout": f"{level.name} {deleted} {layout} {rollback.pk if rollback and not live_part else ''}",
    }
    if is_fetch(request):
        return render(request, "sessions/live.html", context)
    return render_page(request, template, session.tenant, **context)


def wake_or_queue(request: UserRequest, session: Session) -> None:
    """Resume the session and wait for it, unless it is queued: the request would hang."""
    settle(session, operations.WAIT_SECONDS)
    operations.wake(session, actor=request.actor, wait_seconds=0)
    settle(session, operations.WAIT_SECONDS)


def redirect_to_session(request: UserRequest, session: Session) -> HttpResponse:
    return redirect(safe_next_url(request.POST.get("next", ""), reverse("session", args=[session.id])))


@page("GET")
def status(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.WATCH)
    return render_tab(request, get_status(session), "sessions/base.html")


@page("POST")
def suspend(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    force, memory = request.GET.get("force") == "true", request.GET.get("memory") != "false"
    with refusals_as_messages(request):
        try:
            operations.suspend_session(session, actor=request.actor, force=force, memory=memory)
        except Conflict as refusal:
            # The page has a notice of its own for this, with the way to force it.
            if refusal.code != "snapshot_failed":
                raise
    return redirect_to_session(request, session)


@page("POST")
def resume(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    with refusals_as_messages(request):
        wake_or_queue(request, session)
    return redirect_to_session(request, session)


@page("POST")
def hold(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    try:
        seconds = int(request.GET.get("seconds", ""))
    except ValueError:
        raise Invalid("seconds", "Say for how many seconds to keep it awake.") from None
    with refusals_as_messages(request):
        if seconds > 0:
            wake_or_queue(request, session)
        if seconds > 0 and session.state == Session.State.QUEUED:
            messages.warning(request, "The session is queued. You can keep it awake once it is running.")
        else:
            managing.hold_session(session, seconds, actor=request.actor)
    return redirect_to_session(request, session)


@page("POST")
def recover(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN)
    with refusals_as_messages(request):
        recovery.recover_session(session, actor=request.actor)
    return redirect_to_session(request, session)


@page("POST")
def delete(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN)
    with refusals_as_messages(request):
        if operations.end_session(session, actor=request.actor).state == Session.State.ENDED:
            messages.success(request, f"Deleted {session}.")
            return redirect(f"/?tenant={session.tenant.slug}")
    return redirect("session", session.id)


@page("GET", "POST")
def session_settings(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN if request.method == "POST" else Can.WATCH)
    form = SettingsForm.of(session, request.actor, post_data(request))
    if form.is_valid():
        with form.refusals_as_errors():
            with resizing.applying(session, actor=request.actor):
                form.save(
                    lambda changes: resizing.store_changes(session, actor=request.actor, **changes),
                    *resizing.locks_for(session, resizes=True),
                )
            messages.success(request, "Saved.")
            return redirect("session-settings", session.id)
    return render_tab(request, get_status(session), "sessions/settings.html", status=form.status, form=form)


@page("GET")
def events(request: UserRequest, session_id: str) -> HttpResponse:
    session_status = get_status(session_for(request.actor, session_id, need=Can.WATCH))
    rows = paginate(
        request,
        audit.settled(access.events_for(request.actor).filter(session=session_status.session)),
        order="-id",
    )
    return render_tab(
        request, session_status, "sessions/events.html", live_part="parts/events.html", rows=rows
    )
