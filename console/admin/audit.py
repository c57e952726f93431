"""The audit trail of the whole installation."""

from django.db.models import QuerySet
from django.http import HttpResponse, StreamingHttpResponse

from console.admin import tenant_choice
from console.pages import audit, event_kinds
from console.pages.base import UserRequest, paginate, render_page
from sessions.core import access, records
from sessions.core.actors import Actor
from sessions.models import Event


def _events(request: UserRequest, actor: Actor) -> QuerySet[Event]:
    access.require_operator(actor)
    events, tenant = access.events_for(actor), tenant_choice.chosen(request)
    return events.filter(records.of(tenant)) if tenant else events


def show_audit(request: UserRequest) -> HttpResponse:
    rows = paginate(request, audit.matching(request, _events(request, request.actor)), order="-id")
    choice = tenant_choice.context(request)
    return render_page(request, "admin/audit.html", rows=rows, kinds=event_kinds.SUGGESTIONS, **choice)


def export_audit(request: UserRequest) -> StreamingHttpResponse:
    return audit.export(request, "audit.csv", lambda actor: _events(request, actor))
