"""GET /healthz."""

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.http import require_safe

from console.common import problems
from sessions.catalog import available
from sessions.core.errors import Refusal
from sessions.models import Node


@require_safe
def healthz(request: HttpRequest) -> HttpResponse:
    """200 once sessions can be created: the database answers, and so does a node with the default image."""
    Node.objects.exists()
    try:
        offered = available.current()
        offered.image(None)
        offered.runtime_class(None).for_a_session()
    except Refusal as refusal:
        return problems.problem(503, refusal.code, refusal.detail)
    return JsonResponse({"status": "ok"})
