"""The audit trail of the whole installation."""

from django.db.models import QuerySet
from django.http import HttpResponse, StreamingHttpResponse

from console.pages import audit
from console.pages.base import Visit, paged, show
from sessions.core import access
from sessions.core.actors import Actor
from sessions.models import Event


def _events(request: Visit, actor: Actor) -> QuerySet[Event]:
    access.require_operator(actor)
    events, slug = access.events_for(actor), request.GET.get("in")
    return events.filter(tenant__slug=slug) if slug else events


def show_audit(request: Visit) -> HttpResponse:
    rows = paged(request, audit.matching(request, _events(request, request.actor)), order="-id")
    return show(request, "admin/audit.html", rows=rows)


def export_audit(request: Visit) -> StreamingHttpResponse:
    return audit.export(request, "audit.csv", lambda actor: _events(request, actor))
