"""The sessions of every tenant."""

from django.contrib import messages
from django.http import HttpResponse

from console.admin.lists import listed
from console.pages.base import Visit, back_or, reporting_refusals, show
from console.pages.explain import standings_of
from sessions.core.access import Can, session_for
from sessions.lifecycle import operations, quarantine
from sessions.models import Session


def list_sessions(request: Visit) -> HttpResponse:
    found = listed(request, Session)
    return show(request, "admin/sessions.html", list=found, standings=standings_of(list(found.result_list)))


def _report(request: Visit, session: Session) -> None:
    settled = session.state in (Session.State.SUSPENDED, Session.State.ENDED)
    tell = messages.success if settled else messages.warning
    tell(request, f"{session} is {'' if settled else 'still '}{session.state}.")


def suspend(request: Visit, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    with reporting_refusals(request):
        _report(request, operations.suspend_session(session, actor=request.actor))
    return back_or(request, "admin:sessions")


def end(request: Visit, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN)
    with reporting_refusals(request):
        _report(request, operations.end_session(session, actor=request.actor))
    return back_or(request, "admin:sessions")


def confirm_stop(request: Visit, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.OWN)
    with reporting_refusals(request):
        quarantine.confirm_stop(session, actor=request.actor)
        session.refresh_from_db()
        _report(request, session)
    return back_or(request, "admin:sessions")
