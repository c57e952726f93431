"""The list of a tenant's sessions, and creating one."""

from contextlib import suppress
from typing import Any

from django.http import HttpResponse
from django.shortcuts import redirect, render

from console.pages.base import (
    UserRequest,
    current_tenant,
    is_fetch,
    once,
    page,
    paginate,
    post_data,
    refusals_as_messages,
    render_page,
)
from console.pages.session_forms import NewSessionForm
from console.pages.session_search import search_sessions
from console.pages.session_status import get_statuses
from console.pages.terminals import open_when_running
from sessions.catalog import available, templates
from sessions.content import uploads
from sessions.core import access
from sessions.core.errors import Invalid, Unavailable
from sessions.egress import egress_rules
from sessions.lifecycle import managing, operations
from sessions.lifecycle.transitions import settle
from sessions.models import Session, Tenant
from sessions.work import terminals

_STATE_FILTERS = {
    "": "Not deleted",
    "running": "Running",
    "queued": "Queued",
    "suspended": "Suspended",
    "ended": "Deleted",
}


def _rows(request: UserRequest, tenant: Tenant) -> dict[str, Any]:
    state, found = request.GET.get("state"), access.sessions_for(request.actor).filter(tenant=tenant)
    found = search_sessions(found, request.GET.get("q", ""))
    if not state:
        found = found.exclude(state=Session.State.ENDED)
    try:
        found = managing.matching(found, states=[state] if state else [], labels=[])
    except Invalid as error:
        return {"items": [], "mistake": error.detail}
    rows = paginate(request, found, order="-created_at")
    return rows | {"items": get_statuses(rows["items"])}


@page("GET")
def list_sessions(request: UserRequest) -> HttpResponse:
    tenant = current_tenant(request)
    if tenant is None:
        return render_page(request, "sessions/no_tenant.html")
    rows = _rows(request, tenant)
    offers_packages = (
        not rows["items"]
        and access.manages(request.actor, tenant)
        and not egress_rules.rules_of(tenant).exists()
    )
    context: dict[str, Any] = {"rows": rows, "offers_packages": offers_packages}
    if is_fetch(request):
        return render(request, "sessions/list_rows.html", context | {"tenant": tenant})
    return render_page(request, "sessions/list.html", tenant, state_filters=_STATE_FILTERS, **context)


@page("GET", "POST")
def new_session(request: UserRequest) -> HttpResponse:
    actor, tenant = request.actor, current_tenant(request)
    if tenant is None:
        return redirect("sessions")
    form = NewSessionForm(post_data(request), tenant, actor)
    if upload_id := request.GET.get("upload"):
        with refusals_as_messages(request):
            form.preselect(uploads.upload_for(actor, upload_id))
    if template_id := request.GET.get("template"):
        with refusals_as_messages(request):
            form.preselect_template(templates.to_start(actor, tenant, template_id))
    if form.is_valid():
        with form.refusals_as_errors():
            key = once(request, f"session in {tenant}")
            session = managing.create_session(
                tenant, actor=actor, once=key, wait_seconds=0, **form.arguments()
            )
            settle(session, operations.WAIT_SECONDS)
            if session.state == Session.State.QUEUED:
                open_when_running(request, session)
            elif session.state in (Session.State.STARTING, Session.State.RUNNING):
                with refusals_as_messages(request):
                    terminals.open_terminal(session, actor=actor, once=once(request, str(session.id)))
            return redirect("session", session.id)
    catalog = available.Catalog([], [], [])
    with suppress(Unavailable):
        catalog = available.current()
    form.set_catalog_choices(catalog, tenant)
    return render_page(request, "sessions/new.html", tenant, status=form.status, form=form)
