"""GET /healthz."""

import logging

from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_safe

from console.common import problems
from sessions.capacity import host_disk
from sessions.catalog import available
from sessions.core.errors import OutOfSpace, Refusal, Unavailable
from sessions.models import Node
from sessions.nodes.node import all_nodes

log = logging.getLogger(__name__)

# What the last poll found, or None before the first. Only a change is logged.
_was_healthy: bool | None = None


@require_safe
def healthz(request: HttpRequest) -> HttpResponse:
    """200 once sessions can be created: the database answers, and a node with the default image has room."""
    global _was_healthy
    nodes = all_nodes()
    try:
        catalog = available.current()
        catalog.image(None)
        catalog.runtime_class(None).for_a_session()
        trouble = _trouble_of_one(nodes[0]) if len(nodes) == 1 else _trouble_among(nodes)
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
    return JsonResponse({"status": "degraded", "detail": trouble} if trouble else {"status": "ok"})


def _trouble_of_one(node: Node) -> str:
    if (disk := host_disk.measure(node.name).condition) == host_disk.Condition.FULL:
        raise OutOfSpace("host_disk_full", "The host's disk is full.")
    return "The host's disk is nearly full." if disk == host_disk.Condition.LOW else ""


def _trouble_among(nodes: list[Node]) -> str:
    """As the worker last saw them, so that no probe waits for a node that is silent."""
    if not (present := [node for node in nodes if node.answers and not node.lost_at]):
        raise Unavailable("node_unavailable", "No node answers.")
    if not (well := [node for node in present if node.disk_free_mb > settings.MIN_FREE_DISK_MB]):
        raise OutOfSpace("host_disk_full", "Every node's disk is full.")
    # One that was drained may have been turned off on purpose.
    if any(node not in well and node.state != Node.State.DRAINED for node in nodes):
        return "A node does not answer, or its disk is full."
    return ""
