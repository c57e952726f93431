"""A session's terminals, live and recorded."""

from dataclasses import dataclass

from django.http import HttpResponse, StreamingHttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from console.common import streaming
from console.common.middleware import TERMINAL_POLICY
from console.pages import notices
from console.pages.base import UserRequest, is_fetch, once, page, refusals_as_messages
from console.pages.session import get_status, render_tab, wake_or_queue
from runtimes.node.terminals import MAX_KEPT
from sessions.core.access import Can, session_for, terminal_for
from sessions.models import Session, Terminal
from sessions.work import terminals

State = Terminal.State

_STARTING_STATES = (Session.State.QUEUED, Session.State.STARTING, Session.State.RESUMING)
# A Django session key: the sessions that were queued when this browser asked for a terminal.
_PENDING_TERMINALS, MAX_PENDING = "awaited_terminals", 50


@dataclass(frozen=True)
class Tab:
    terminal: Terminal
    number: int

    @property
    def title(self) -> str:
        return self.terminal.summary or f"Shell {self.number}"


def _stored_tabs(session: Session) -> list[Tab]:
    """The terminals whose screens the node still has: those that run, and the latest of the rest."""
    states = dict(session.terminals.order_by("created_at").values_list("id", "state"))
    numbers = {key: number for number, key in enumerate(states, 1)}
    kept = sorted(states, key=lambda key: states[key] == State.RUNNING)[-MAX_KEPT:]
    rows = list(session.terminals.filter(id__in=kept).order_by("created_at"))
    return [Tab(row, numbers[row.id]) for row in terminals.refresh_terminals(session, rows)]


def _requested_tab(request: UserRequest, tabs: list[Tab]) -> Tab | None:
    return next((tab for tab in tabs if str(tab.terminal.id) == request.GET.get("terminal")), None)


def _address(terminal: Terminal) -> str:
    return f"{reverse('session', args=[terminal.session_id])}?terminal={terminal.id}"


def _other_pending(request: UserRequest, session: Session) -> list[str]:
    return [key for key in request.session.get(_PENDING_TERMINALS, []) if key != session.id.hex]


def open_when_running(request: UserRequest, session: Session) -> None:
    """Have the page open a terminal later. Opening it here would block until the session is admitted."""
    request.session[_PENDING_TERMINALS] = [*_other_pending(request, session), session.id.hex][-MAX_PENDING:]


@page("GET")
def show_terminal(request: UserRequest, session_id: str) -> HttpResponse:
    session_status = get_status(session_for(request.actor, session_id, need=Can.WATCH))
    tabs = _stored_tabs(session_status.session)
    running = [tab for tab in tabs if tab.terminal.state == State.RUNNING]
    # With none running, the last screen shows what became of the latest, unless someone closed it.
    latest = [tab for tab in tabs[-1:] if tab.terminal.state != State.CLOSED]
    shown = _requested_tab(request, tabs) or next(iter(running or latest), None)
    terminal_pending, state = (
        session_status.session.id.hex in request.session.get(_PENDING_TERMINALS, []),
        session_status.session.state,
    )
    opens_now = terminal_pending and state == Session.State.RUNNING
    response = render_tab(
        request,
        session_status,
        "sessions/terminal.html",
        live_part="sessions/terminal_parts.html",
        live_url=_address(shown.terminal) if shown else "",
        layout=f"{shown.terminal.id if shown else state in _STARTING_STATES} {opens_now}",
        is_starting=state in _STARTING_STATES,
        terminal_pending=terminal_pending,
        opens_now=opens_now,
        tabs=[tab for tab in tabs if tab in running or tab is shown],
        shown=shown,
        # Not at each poll, since it searches the session's events.
        memory_loss=[] if is_fetch(request) else notices.earlier_memory_loss(request, session_status),
        other_losses=notices.other_losses(request, session_status.session),
    )
    response["Content-Security-Policy"] = TERMINAL_POLICY
    return response


@page("POST")
def open_terminal(request: UserRequest, session_id: str) -> HttpResponse:
    session = session_for(request.actor, session_id, need=Can.CONTROL)
    # Before anything can be refused, or the page would ask again without end.
    request.session[_PENDING_TERMINALS] = _other_pending(request, session)
    with refusals_as_messages(request):
        wake_or_queue(request, session)
        if session.state != Session.State.QUEUED:
            return redirect(
                _address(terminals.open_terminal(session, actor=request.actor, once=once(request)))
            )
        open_when_running(request, session)
    return redirect("session", session.id)


@page("POST")
def close_terminal(request: UserRequest, session_id: str, terminal_id: str) -> HttpResponse:
    terminal = terminal_for(request.actor, session_id, terminal_id, need=Can.CONTROL)
    with refusals_as_messages(request):
        terminals.close_terminal(terminal, actor=request.actor)
    return redirect("session", terminal.session_id)


@page("GET")
def recordings(request: UserRequest, session_id: str) -> HttpResponse:
    session_status = get_status(session_for(request.actor, session_id, need=Can.WATCH))
    tabs = _stored_tabs(session_status.session)[::-1]
    shown = _requested_tab(request, tabs) or next(iter(tabs), None)
    response = render_tab(
        request, session_status, "sessions/recordings.html", tabs=tabs, shown=shown, most=MAX_KEPT
    )
    response["Content-Security-Policy"] = TERMINAL_POLICY
    return response


@page("GET")
def download_recording(request: UserRequest, session_id: str, terminal_id: str) -> StreamingHttpResponse:
    terminal = terminal_for(request.actor, session_id, terminal_id, need=Can.WATCH)
    return streaming.recording_download(request, terminal)
