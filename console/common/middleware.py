"""The headers that every response carries."""

from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponseBase

from console.common import problems

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
# xterm.js writes <style> elements for its grid, and style attributes for 24-bit colours.
TERMINAL_POLICY = POLICY.replace("style-src 'self'", "style-src 'self' 'unsafe-inline'")


def is_api(request: HttpRequest) -> bool:
    return request.path.startswith("/api/")


def _guard(request: HttpRequest, response: HttpResponseBase) -> HttpResponseBase:
    # django-ninja answers this one itself, in plain text, and has no hook for it.
    if response.status_code == 405 and is_api(request):
        allowed = ", ".join(sorted(response["Allow"].split(", ")))
        response = problems.problem(405, "method_not_allowed", f"This route takes {allowed}.")
        response["Allow"] = allowed
    response.setdefault("Content-Security-Policy", POLICY)
    response.setdefault("Cache-Control", "no-store")
    response.setdefault("X-Content-Type-Options", "nosniff")
    response.setdefault("X-Frame-Options", "DENY")
    return response


def guard_responses(get_response: Callable[[HttpRequest], Any]) -> Callable[[HttpRequest], Any]:
    return lambda request: _guard(request, get_response(request))
