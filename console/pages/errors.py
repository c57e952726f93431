"""Django's error handlers: a problem document under /api/, and a page elsewhere."""

import shutil
from http import HTTPStatus

from django.conf import settings
from django.core.exceptions import DisallowedHost, RequestDataTooBig
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.views.decorators.csrf import csrf_exempt

from console.api.root import no_such_route
from console.common import body_limits, problems
from console.common.middleware import is_api

DISK_FULL_BYTES = 1024 * 1024
_TITLES = {403: "Not allowed", 404: "Not found", 500: "Something went wrong"}


def error_response(request: HttpRequest, status: int, code: str, detail: str) -> HttpResponse:
    if is_api(request):
        return problems.problem(status, code, detail)
    # Rendered without the request, so that it needs no database: that may be what failed.
    context = {"status": status, "title": _TITLES.get(status, HTTPStatus(status).phrase), "detail": detail}
    return HttpResponse(render_to_string("error.html", context), status=status)


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    if isinstance(exception, RequestDataTooBig):
        detail = f"The body may be at most {body_limits.limit_for(request.method or '', request.path)} bytes."
        return error_response(request, 413, "body_too_large", detail)
    if isinstance(exception, DisallowedHost):
        detail = "This host name is not allowed. The operator can set STOCKADE_PUBLIC_URL to it."
        return error_response(request, 400, "unknown_host", detail)
    return error_response(request, 400, "bad_request", "The request is malformed, or has too many fields.")


def forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    return error_response(request, 403, "forbidden", "You may not do this.")


def stale_form(request: HttpRequest) -> HttpResponse:
    detail = "The form was out of date or came from another site. Go back, reload it and try again."
    return error_response(request, 403, "csrf_failed", detail)


@csrf_exempt
def not_found(request: HttpRequest, exception: Exception | None = None) -> HttpResponse:
    if is_api(request):
        return no_such_route(request)
    return error_response(request, 404, "not_found", "There is no page at this address.")


def server_error(request: HttpRequest) -> HttpResponse:
    if shutil.disk_usage(settings.LAYOUT.data).free < DISK_FULL_BYTES:
        return error_response(request, 507, "host_disk_full", "The host's disk is full. Ask the operator.")
    detail = "Stockade failed while handling this. Its log has the cause."
    return error_response(request, 500, "internal_error", detail)
