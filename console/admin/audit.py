"""The audit trail of the whole installation."""

from django.db.models import QuerySet
from django.http import HttpResponse, StreamingHttpResponse

from console.pages import audit
from console.pages.base import UserRequest, paginate, render_page
from sessions.core import access
from sessions.core.actors import Actor
from sessions.models import Event


def _events(request: UserRequest, actor: Actor) -> QuerySet[Event]:
    access.require_operator(actor)
    events, slug = access.events_for(actor), request.GET.get("in")
    return events.filter(tenant__slug=slug) if slug else events


def show_audit(request: UserRequest) -> HttpResponse:
    rows = paginate(request, audit.matching(request, _events(request, request.actor)), order="-id")
    return render_page(request, "admin/audit.html", rows=rows)


def export_audit(request: UserRequest) -> StreamingHttpResponse:
    return audit.export(request, "audit.csv", lambda actor: _events(request, actor))
