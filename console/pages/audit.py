"""The audit trail, newest first."""

from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpResponse

from console.pages.base import Visit, page, paged, show
from console.pages.event_words import TITLES
from sessions import access
from sessions.models import Event


def _matching(request: Visit, events: QuerySet[Event]) -> dict[str, Any]:
    if kind := request.GET.get("kind", "").strip():
        titled = [name for name, title in TITLES.items() if kind.lower() in title.lower()]
        events = events.filter(Q(kind__icontains=kind.replace(" ", "_")) | Q(kind__in=titled))
    if actor := request.GET.get("actor", "").strip():
        events = events.filter(actor__iexact=actor)
    return paged(request, events.select_related("session"), order="-id")


@page("GET")
def tenant_audit(request: Visit, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug)
    rows = _matching(request, access.events_for(request.actor).filter(tenant=tenant))
    return show(request, "people/audit.html", tenant, rows=rows)


@page("GET")
def whole_audit(request: Visit) -> HttpResponse:
    access.require_operator(request.actor)
    return show(request, "operator/audit.html", rows=_matching(request, access.events_for(request.actor)))
