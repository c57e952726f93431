"""Stockade's own answers on a preview's host: redirects, and pages that say why the app is not shown."""

from urllib.parse import urlencode

from django.conf import settings
from django.http import HttpResponse
from django.template.loader import render_to_string

from console.common import problems
from console.previews import headers
from console.previews.relays import Send
from console.previews.requests import Request
from sessions.core.errors import Refusal, Unavailable

# Its address may hold a secret. The sandbox gives it another origin, so the app's scripts cannot read that.
_POLICY = "sandbox allow-scripts; default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'self'"
_STATUSES = {"connection_refused": 502, "bad_response": 502, "interrupted": 502, "app_timeout": 504}
_TITLES = {
    "connection_refused": "Nothing is listening",
    "preview_expired": "This preview has expired",
    "session_asleep": "The session is asleep",
    "session_queued": "The session is queued",
    "not_found": "No such preview",
}


def redirect(url: str, cookie: str | None = None) -> HttpResponse:
    return HttpResponse(
        status=303, headers=dict([("location", url), *([headers.set_cookie(cookie)] if cookie else [])])
    )


def refused(request: Request, refusal: Refusal) -> HttpResponse:
    if refusal.code == "signed_out" and request.is_navigation:
        query = urlencode({"next": request.target})
        return redirect(f"{settings.PUBLIC_URL}{request.address.console_path}?{query}")
    if refusal.code == "session_queued":
        # The usual words tell of the tenant's quota, which is not for a link's visitors.
        refusal = Unavailable(refusal.code, "The session is waiting for room to run. Try again in a moment.")
    status = _STATUSES.get(refusal.code)
    response = (
        problems.problem(status, refusal.code, refusal.detail) if status else problems.problem_for(refusal)
    )
    if request.wants_html:
        context = {
            "title": _TITLES.get(refusal.code, "This preview cannot be shown"),
            "detail": problems.message_of(refusal),
            "again": "Wake it" if refusal.code == "session_asleep" else "Try again",
            "href": "/" if refusal.code == "ticket_gone" else "",
            "may_work_later": response.status_code >= 429 or refusal.code == "ticket_gone",
        }
        response.content = render_to_string("previews/notice.html", context)
        response["Content-Type"] = "text/html; charset=utf-8"
    return response


async def send_reply(request: Request, response: HttpResponse, send: Send) -> None:
    if request.is_websocket:
        retry = [(name, value) for name, value in response.items() if name == "Retry-After"]
        status, reason = response.status_code, response.reason_phrase
        await send({"type": "websocket.close", "status": status, "reason": reason, "headers": retry})
        return
    shown = [
        *response.items(),
        ("Content-Length", str(len(response.content))),
        ("Content-Security-Policy", _POLICY),
        ("Cache-Control", "no-store"),
        ("Referrer-Policy", "no-referrer"),
        ("X-Content-Type-Options", "nosniff"),
    ]
    await send(
        {"type": "http.response.start", "status": response.status_code, "headers": headers.encoded(shown)}
    )
    await send({"type": "http.response.body", "body": response.content})
