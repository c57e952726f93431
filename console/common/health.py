"""GET /healthz."""

import logging

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_safe

from console.common import problems
from sessions.capacity import host_disk
from sessions.catalog import available
from sessions.core.errors import OutOfSpace, Refusal
from sessions.models import Node

log = logging.getLogger(__name__)

# What the last poll found, or None before the first. Only a change is logged.
_was_healthy: bool | None = None


@require_safe
def healthz(request: HttpRequest) -> HttpResponse:
    """200 once sessions can be created: the database answers, and a node with the default image has room."""
    global _was_healthy
    Node.objects.exists()
    try:
        catalog = available.current()
        catalog.image(None)
        catalog.runtime_class(None).for_a_session()
        disk = host_disk.measure().condition
        if disk == host_disk.Condition.FULL:
            raise OutOfSpace("host_disk_full", "The host's disk is full.")
    except Refusal as refusal:
        if _was_healthy is None:
            log.warning("Not ready yet: %s", refusal.detail)
        elif _was_healthy:
            log.error("Sessions can no longer be created: %s", refusal.detail)
        _was_healthy = False
        return problems.problem(503, refusal.code, refusal.detail)
    if _was_healthy is False:
        log.warning("Ready: sessions can be created")
    _was_healthy = True
    if disk == host_disk.Condition.LOW:
        return JsonResponse({"status": "degraded", "detail": "The host's disk is nearly full."})
    return JsonResponse({"status": "ok"})
