"""The audit trail: filtered, newest first, or as CSV."""

import json
from collections.abc import Callable
from datetime import UTC, datetime, time
from typing import Any

from django import forms
from django.db.models import QuerySet
from django.http import HttpResponse, StreamingHttpResponse

from console.pages import event_kinds
from console.pages.base import Form, UserRequest, page, paginate, render_page
from console.pages.csv_export import csv_download
from sessions.core import access, audit
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.models import Event

MAX_FILTER_LENGTH = 150

_COLUMNS: dict[str, Callable[[Event], Any]] = {
    "id": lambda event: event.id,
    "at": lambda event: event.at,
    "kind": lambda event: event.kind,
    "actor": lambda event: event.actor,
    "tenant": lambda event: event.tenant_slug,
    "session": lambda event: event.session_id and str(event.session_id),
    "session_name": lambda event: event.session_name,
    "generation": lambda event: event.generation,
    "detail": lambda event: json.dumps(event.detail),
    "deleted_tenant": lambda event: event.deleted_tenant_key,
}


class Filters(Form):
    kind = forms.CharField(required=False, max_length=MAX_FILTER_LENGTH)
    actor = forms.CharField(required=False, max_length=MAX_FILTER_LENGTH)
    since = forms.DateField(required=False)
    until = forms.DateField(required=False)


def matching(request: UserRequest, events: QuerySet[Event]) -> QuerySet[Event]:
    form = Filters(request.GET)
    for name, errors in form.errors.items():
        raise Invalid(name, f"The filter {name} is wrong. {errors[0]}")
    requested = form.cleaned_data
    if kind := requested["kind"]:
        events = events.filter(event_kinds.search(kind))
    if requested["actor"]:
        events = events.filter(actor__iexact=requested["actor"])
    if requested["since"]:
        events = events.filter(at__gte=datetime.combine(requested["since"], time.min, UTC))
    if requested["until"]:
        events = events.filter(at__lte=datetime.combine(requested["until"], time.max, UTC))
    return audit.settled(events.select_related("deleted_tenant"))


def export(
    request: UserRequest, name: str, events_for: Callable[[Actor], QuerySet[Event]]
) -> StreamingHttpResponse:
    return csv_download(request, name, lambda actor: matching(request, events_for(actor)), _COLUMNS)


def _events_of(actor: Actor, slug: str) -> QuerySet[Event]:
    return access.events_for(actor).filter(tenant=access.tenant_for(actor, slug))


@page("GET")
def tenant_audit(request: UserRequest, slug: str) -> HttpResponse:
    rows = paginate(request, matching(request, _events_of(request.actor, slug)), order="-id")
    tenant = access.tenant_for(request.actor, slug)
    return render_page(request, "people/audit.html", tenant, rows=rows, kinds=event_kinds.SUGGESTIONS)


@page("GET")
def export_tenant_audit(request: UserRequest, slug: str) -> StreamingHttpResponse:
    return export(request, f"audit-{slug}.csv", lambda actor: _events_of(actor, slug))
