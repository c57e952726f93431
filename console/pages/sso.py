"""Sending a browser to the identity provider, and taking it back."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlencode

from django.conf import settings
from django.contrib import messages
from django.core import signing
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from console.common import problems
from console.pages.base import UserRequest, page, safe_next_url
from console.pages.signin import address_of, log_in
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Forbidden, Refusal
from sessions.models import Identity, User
from sessions.people import identities, identity_checks, invitations, oidc

ATTEMPT_SECONDS = 15 * 60
# Whoever links an account keeps it, so a browser that was left signed in must not be enough.
LINK_WITHIN_SECONDS = 10 * 60
# The attempt's cookie must fit in 4 KiB.
MAX_NEXT_LENGTH = 1500


def redirect_uri() -> str:
    return settings.PUBLIC_URL + reverse("sso-callback")


def _cookie_name(state: str) -> str:
    """One for each attempt, since several tabs may sign in at once."""
    return f"{settings.SESSION_COOKIE_NAME}_sso_{state[:8]}"


def _to_provider(respond: Callable[[str], HttpResponse], prompt: str | None, **intent: Any) -> HttpResponse:
    """The attempt is kept in a cookie, so that a stranger's visits store nothing."""
    attempt = oidc.authorization(redirect_uri(), prompt)
    response, state = respond(attempt.pop("url")), attempt.pop("state")
    response.set_cookie(
        _cookie_name(state),
        signing.dumps({**attempt, **intent, "prompt": prompt}, salt=f"sso {state}", compress=True),
        max_age=ATTEMPT_SECONDS,
        path=reverse("sso-callback"),
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        # The way back starts on the provider's site, and would not carry a strict cookie.
        samesite="Lax",
    )
    return response


@page("GET", public=True)
def start(request: HttpRequest) -> HttpResponse:
    """Reached by a link: `form-action` would stop a form's redirect to another site."""
    if "moved" not in request.GET and request.get_host() != settings.PUBLIC_URL.partition("://")[2]:
        # The provider returns to the public address, which would not get this host's cookie.
        query = urlencode({**request.GET.dict(), "moved": 1})
        return redirect(f"{settings.PUBLIC_URL}{request.path}?{query}")
    asked = request.GET.get("next", "")
    destination = safe_next_url(asked if len(asked.encode()) <= MAX_NEXT_LENGTH else "", "/")
    if invitation := request.GET.get("invitation", ""):
        invitations.open_invitation(invitation)
    intent = {"next": destination, "invitation": invitation, "rename": "rename" in request.GET}
    return _to_provider(redirect, None, **intent)


@page("POST")
def link(request: UserRequest) -> HttpResponse:
    if not identities.may_link(request.user):
        raise Conflict("cannot_link", "This account is already linked, or cannot be.")
    if time.time() - request.session.get("signed_in_at", 0) > LINK_WITHIN_SECONDS:
        messages.warning(request, "Sign in to this account again, and then link it.")
        return redirect(f"{reverse('sign-in')}?next={reverse('account')}")

    def leave(url: str) -> HttpResponse:
        """`form-action` would stop a redirect."""
        response = render(request, "people/sso_leaving.html", {"url": url})
        response["Refresh"] = f"0; url={url}"
        return response

    # Someone else may still be signed in at the provider.
    return _to_provider(leave, "login", next=reverse("account"), link=request.user.pk)


@page("GET", public=True)
def callback(request: HttpRequest) -> HttpResponse:
    state = request.GET.get("state", "")
    try:
        kept = request.COOKIES.get(_cookie_name(state), "")
        attempt = signing.loads(kept, salt=f"sso {state}", max_age=ATTEMPT_SECONDS)
    except signing.BadSignature:
        stale = Forbidden("stale_sign_in", "This sign-in has expired, or began in another browser.")
        return _failed(request, stale, {})
    try:
        response = _finish(request, attempt)
    except Refusal as refusal:
        response = _failed(request, refusal, attempt)
    response.delete_cookie(_cookie_name(state), path=reverse("sso-callback"))
    return response


def _failed(request: HttpRequest, refusal: Refusal, attempt: dict[str, Any]) -> HttpResponse:
    again = urlencode({name: attempt[name] for name in ("next", "invitation") if attempt.get(name)})
    context = {"refusal": refusal, "again": again, "linking": "link" in attempt}
    return render(request, "people/sso_failed.html", context, status=problems.status_of(refusal))


def _finish(request: HttpRequest, attempt: dict[str, Any]) -> HttpResponse:
    if "code" not in request.GET:
        if attempt["prompt"] == "consent":
            return redirect(attempt["next"])
        cause = " ".join(request.GET.get(name, "") for name in ("error", "error_description")).strip()
        raise Forbidden("provider_refused", f"The identity provider did not sign you in: {cause[:300]}")
    profile = oidc.redeem(
        request.GET["code"],
        redirect_uri=redirect_uri(),
        nonce=attempt["nonce"],
        code_verifier=attempt["code_verifier"],
    )
    identity = _link(request, profile, attempt) if "link" in attempt else _sign_in(request, profile, attempt)
    sign_in = partial(log_in, request, identity.user)
    has_token = identity_checks.refresh_token_of(identity)
    if not has_token and attempt["prompt"] != "consent" and oidc.offers_refresh_tokens():
        # Some providers give one only on consent. Asking at first would make others want an administrator's.
        return _to_provider(sign_in, "consent", next=attempt["next"])
    return sign_in(attempt["next"])


def _link(request: HttpRequest, profile: oidc.Profile, attempt: dict[str, Any]) -> Identity:
    if not isinstance(request.user, User) or request.user.pk != attempt["link"]:
        raise Forbidden("signed_out", "You are no longer signed in to the account that you were linking.")
    identity = identities.link(profile, actor=Actor(request.user))
    messages.success(request, "Your account is linked. From now on, use single sign-on.")
    return identity


def _sign_in(request: HttpRequest, profile: oidc.Profile, attempt: dict[str, Any]) -> Identity:
    secret = attempt.get("invitation", "")
    invitation = invitations.open_invitation(secret) if secret else None
    identity = identities.sign_in(
        profile, address=address_of(request), invitation=secret, rename=attempt.get("rename", False)
    )
    if invitation:
        # Someone who already had an account is asked there whether to join with it.
        has_joined = identity.user.memberships.filter(tenant=invitation.tenant).exists()
        attempt["next"] = (
            f"/?tenant={invitation.tenant}" if has_joined else reverse("invitation", args=[secret])
        )
    return identity
