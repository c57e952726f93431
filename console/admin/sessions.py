"""The sessions of every tenant."""

from django.contrib import messages
from django.http import HttpResponse

from console.admin.lists import get_changelist
from console.pages.base import UserRequest, redirect_back, refusals_as_messages, render_page
from console.pages.filters import state_name
from console.pages.session_status import get_statuses
from sessions.core.access import Can, session_for
from sessions.lifecycle import operations, quarantine
from sessions.models import Session


def list_sessions(request: UserRequest) -> HttpResponse:
    found = get_changelist(request, Session)
    return render_page(
        request, "admin/sessions.html", list=found, statuses=get_statuses(list(found.result_list))
    )


def _report(request: UserRequest, session: Session) -> None:
    settled = session.state in (Session.State.SUSPENDED, Session.State.ENDED)
    add_message = messages.success if settled else messages.warning
    add_message(request, f"{session} is {'' if settled else 'still '}{state_name(session).lower()}.")


def suspend(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    with refusals_as_messages(request):
        _report(request, operations.suspend_session(session, actor=request.actor))
    return redirect_back(request, "admin:sessions")


def end(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN)
    with refusals_as_messages(request):
        _report(request, operations.end_session(session, actor=request.actor))
    return redirect_back(request, "admin:sessions")


def confirm_stop(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN)
    with refusals_as_messages(request):
        quarantine.confirm_stop(session, actor=request.actor)
        session.refresh_from_db()
        _report(request, session)
    return redirect_back(request, "admin:sessions")
