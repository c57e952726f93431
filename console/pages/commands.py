"""A session's commands and executions, and their output."""

import base64
from contextlib import suppress

from django import forms
from django.http import HttpResponse
from django.shortcuts import redirect

from console.pages.base import Form, UserRequest, once, page, paginate, post_data, refusals_as_messages
from console.pages.session import get_status, redirect_to_session, render_tab, wake_or_queue
from sessions.core.access import Can, command_for, session_for
from sessions.core.errors import Conflict, NotFound, Unavailable
from sessions.formats.results import UNREADABLE, WITHHELD
from sessions.models import Command, Session
from sessions.work import commands, executions

# Long enough that a quick command's page opens with its outcome.
FIRST_WAIT_SECONDS = 1


class CommandForm(Form):
    command = forms.CharField(
        widget=forms.TextInput(
            {"class": "mono", "placeholder": "ls -la", "autocapitalize": "none", "spellcheck": "false"}
        ),
        help_text="Run by bash in /workspace. It resumes the session, and keeps running if you leave.",
    )


@page("GET", "POST")
def list_commands(request: UserRequest, session_id: str) -> HttpResponse:
    actor = request.actor
    session = session_for(actor, session_id, need=Can.CONTROL if request.method == "POST" else Can.WATCH)
    form = CommandForm(post_data(request))
    if form.is_valid():
        with form.refusals_as_errors():
            wake_or_queue(request, session)
            if session.state == Session.State.QUEUED:
                raise Conflict(
                    "session_queued", "The session is queued. Run this command once it is running."
                )
            view = commands.run_command(
                session, actor=actor, once=once(request), wait_seconds=FIRST_WAIT_SECONDS, **form.cleaned_data
            )
            return redirect("command", session.id, view.command.id)
    rows = paginate(request, session.commands.all(), order="-created_at")
    if unfinished := [command for command in rows["items"] if command.state in Command.UNFINISHED]:
        with suppress(Unavailable):
            commands.view_commands(session, unfinished)
    return render_tab(
        request,
        get_status(session),
        "sessions/commands.html",
        live_part="sessions/command_rows.html",
        status=form.status,
        form=form,
        rows=rows,
    )


@page("GET")
def show_command(request: UserRequest, session_id: str, command_id: str) -> HttpResponse:
    command = command_for(request.actor, session_id, command_id, need=Can.WATCH)
    if command.kernel:
        return _show_execution(request, command)
    session_status, view = get_status(command.session), commands.view_command(command)
    return render_tab(
        request,
        session_status,
        "sessions/command.html",
        live_part="sessions/command_output.html",
        command=command,
        view=view,
        notices=command.notices,
    )


def _show_execution(request: UserRequest, command: Command) -> HttpResponse:
    session_status, view = get_status(command.session), executions.view_execution(command)
    # Once it has ended it is not polled, since each poll would load all of its images from the node.
    is_live = command.state in Command.UNFINISHED
    return render_tab(
        request,
        session_status,
        "sessions/command.html",
        live_part="sessions/command_output.html" if is_live else "",
        layout="running" if is_live else "",
        command=command,
        view=view,
        notices=view.notices,
        without_image=[
            n for n, each in enumerate(view.results, 1) if each.text.endswith((WITHHELD, UNREADABLE))
        ],
    )


@page("GET")
def show_image(request: UserRequest, session_id: str, execution_id: str) -> HttpResponse:
    command = executions.execution_for(request.actor, session_id, execution_id, need=Can.WATCH)
    images = {str(n): each.png for n, each in enumerate(executions.view_execution(command).results, 1)}
    if not (png := images.get(request.GET.get("result", ""))):
        raise NotFound("not_found", "That result has no image, or its image is withheld.")
    return HttpResponse(base64.b64decode(png), content_type="image/png")


@page("POST")
def cancel_command(request: UserRequest, session_id: str, command_id: str) -> HttpResponse:
    command = command_for(request.actor, session_id, command_id, need=Can.CONTROL)
    with refusals_as_messages(request):
        commands.cancel_command(command, actor=request.actor, wait_seconds=5)
    return redirect_to_session(request, command.session)
