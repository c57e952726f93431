"""Where a preview sends a browser that has no cookie of its own yet."""

from django.http import HttpResponse
from django.shortcuts import redirect, render

from console.pages.base import UserRequest, page
from sessions.core import access
from sessions.work import preview_visits


@page("GET")
def issue_ticket(request: UserRequest, preview_id: str, port: int) -> HttpResponse:
    if not 0 < port < 65536:
        raise preview_visits.no_such_preview()
    address = preview_visits.Address(access.parse_id(preview_id, "preview"), port)
    login_key, path = str(request.session.session_key), request.GET.get("next", "/")
    url = preview_visits.issue_ticket(address, login_key, path, actor=request.actor)
    if request.headers.get("Sec-Fetch-Site") != "same-origin":
        return redirect(url)
    # After the sign-in form, the policy's form-action would stop a redirect to another site.
    response = render(request, "previews/opening.html", {"url": url})
    response["Refresh"] = f"0; url={url}"
    return response
