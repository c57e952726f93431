"""Gives a form that is sent twice, as by a double click, the response to its first submission.

Django masks the CSRF token anew for each page that it renders. So the token, the address and the values
identify one submission, and no form needs a field for this. A browser drops the first response, cookies and
all, when it sends the second request. So the whole response is kept, and messages travel in a cookie.
"""

import base64
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from http.cookies import SimpleCookie
from typing import Any

from cryptography.fernet import Fernet
from django.conf import settings
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils import timezone
from django.utils.crypto import salted_hmac

from sessions.core import slots
from sessions.core.errors import Conflict
from sessions.models.idempotency import FormSubmission

# A submission that is unanswered for this long died with its process, and may run again.
ANSWERED_WITHIN = timedelta(seconds=90)
REDIRECT_KEPT_FOR = timedelta(minutes=10)
# A page in answer to a form shows a secret.
PAGE_KEPT_FOR = timedelta(minutes=1)
POLL_SECONDS = 0.05


class Submission:
    def __init__(self, request: HttpRequest) -> None:
        sent = json.dumps([request.get_full_path(), sorted(request.POST.lists())])
        self._digest = salted_hmac("form digest", sent, algorithm="sha256").hexdigest()
        # The server does not keep the masked token, so even with its secret key the row reveals nothing.
        key = salted_hmac("form response", sent, algorithm="sha256").digest()
        self._cipher = Fernet(base64.urlsafe_b64encode(key))
        self._row = FormSubmission.objects.filter(digest=self._digest)
        self.login_cookie = request.COOKIES.get(settings.SESSION_COOKIE_NAME)

    def claim(self) -> bool:
        """Whether this request is the first."""
        now = timezone.now()
        FormSubmission.objects.filter(expires_at__lte=now).delete()
        defaults = {"expires_at": now + ANSWERED_WITHIN}
        return FormSubmission.objects.get_or_create(digest=self._digest, defaults=defaults)[1]

    def first_response(self) -> dict[str, Any] | None:
        """Wait for it. None if there was no earlier request, or if that was refused."""
        while row := self._row.filter(expires_at__gt=timezone.now()).first():
            if row.sealed_response:
                return dict(json.loads(self._cipher.decrypt(row.sealed_response)))
            if slots.client_gone():
                raise Conflict("client_gone", "The client left before the wait ended.")
            slots.pause(POLL_SECONDS)
        return None

    def finish(self, response: HttpResponseBase) -> None:
        if response.status_code >= 400 or not isinstance(response, HttpResponse):
            self._row.delete()
            return
        kept = {
            "status": response.status_code,
            "headers": dict(response.headers),
            "content": response.text,
            "cookies": [cookie.OutputString() for cookie in response.cookies.values()],
            "login_cookie": self.login_cookie,
        }
        self._row.update(
            sealed_response=self._cipher.encrypt(json.dumps(kept).encode()).decode(),
            expires_at=timezone.now() + (REDIRECT_KEPT_FOR if "Location" in response else PAGE_KEPT_FOR),
        )


@dataclass
class _Progress:
    """What a view leaves for the middleware."""

    claimed: Submission | None = None
    cookies: tuple[str, ...] = ()


def _submission_of(request: HttpRequest) -> Submission | None:
    return Submission(request) if request.method == "POST" and "csrfmiddlewaretoken" in request.POST else None


def _progress_of(request: HttpRequest) -> _Progress:
    progress: _Progress = request.META.setdefault("stockade.submission", _Progress())
    return progress


def _replay(request: HttpRequest, first: dict[str, Any]) -> HttpResponse:
    _progress_of(request).cookies = tuple(first["cookies"])
    return HttpResponse(first["content"], status=first["status"], headers=first["headers"])


def replay_or_claim(request: HttpRequest) -> HttpResponse | None:
    """The earlier response, or None if the view must run. Call it only once the CSRF check has passed."""
    if (submission := _submission_of(request)) is None:
        return None
    while not submission.claim():
        if first := submission.first_response():
            return _replay(request, first)
    _progress_of(request).claimed = submission
    if slot := slots.current.get():
        # A second click closes this connection, and would otherwise get the result of waits cut short.
        slot.outlive_client()
    return None


def replay_to_ended_login(request: HttpRequest) -> HttpResponse | None:
    """A form can replace the login that sent it, as a new password does, and its repeat has the old one."""
    submission = _submission_of(request)
    if submission and (first := submission.first_response()):
        is_same_login = first["login_cookie"] == submission.login_cookie
        # A page is shown again only if it replaced the login itself, and not after a mere sign-out.
        given = (SimpleCookie(each).get(settings.SESSION_COOKIE_NAME) for each in first["cookies"])
        replaced = any(cookie and cookie.value != submission.login_cookie for cookie in given)
        if is_same_login and (replaced or "Location" in first["headers"]):
            return _replay(request, first)
    return None


def keep_responses(get_response: Callable[[HttpRequest], Any]) -> Callable[[HttpRequest], Any]:
    """This middleware must come before all that set cookies."""

    def respond(request: HttpRequest) -> HttpResponseBase:
        response: HttpResponseBase = get_response(request)
        progress = _progress_of(request)
        for cookie in progress.cookies:
            response.cookies.update(SimpleCookie(cookie))
        if progress.claimed:
            # The change is made, so a full disk must not turn its response into an error.
            with suppress(DatabaseError):
                progress.claimed.finish(response)
        return response

    return respond
