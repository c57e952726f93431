"""Signing in and out, and changing your password."""

import secrets
import time
from datetime import timedelta

from django import forms
from django.conf import settings
from django.contrib import auth, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_safe

from console.common.client_addresses import client_address
from console.pages.base import NO_AUTOCORRECT, Form, UserRequest, page, post_data, render_page, safe_next_url
from console.pages.errors import error_response, stale_form
from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Unauthenticated
from sessions.models import User
from sessions.people import second_factor, signin, users

BROWSER_REMEMBERED_FOR = timedelta(days=365)
# Users who forgot their password sign in by link, so for this long they can change it without the old one.
LINK_REAUTH_SECONDS = 15 * 60


def password_field(label: str, autocomplete: str, help_text: str = "") -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": autocomplete})
    return forms.CharField(label=label, strip=False, widget=widget, help_text=help_text)


def username_field(help_text: str = "") -> forms.CharField:
    widget = forms.TextInput({"autocomplete": "username", "autocapitalize": "none", "autofocus": True})
    return forms.CharField(label="User name", max_length=150, widget=widget, help_text=help_text)


def code_field(help_text: str = "From your authenticator app, or a recovery code.") -> forms.CharField:
    widget = forms.TextInput(NO_AUTOCORRECT | {"autocomplete": "one-time-code"})
    return forms.CharField(label="Code", max_length=64, widget=widget, help_text=help_text)


class SignInForm(Form):
    username = username_field()
    password = password_field("Password", "current-password")


class NewPasswordForm(Form):
    password = password_field("New password", "new-password", "At least 8 characters, and not a common one.")
    again = password_field("Repeat the password", "new-password")

    def clean_again(self) -> str:
        if self.cleaned_data["again"] != self.data.get("password"):
            raise forms.ValidationError("The two passwords differ.")
        return self.cleaned_data["again"]


class ChangePasswordForm(NewPasswordForm):
    current_password = password_field("Current password", "current-password")
    field_order = ["current_password"]


def address_of(request: HttpRequest) -> str:
    return client_address(
        request.headers.get("X-Forwarded-For", ""), request.META.get("REMOTE_ADDR") or "unknown"
    )


def _known_browser(request: HttpRequest, username: str) -> str | None:
    return request.get_signed_cookie(
        settings.BROWSER_COOKIE_NAME, None, salt=username.lower(), max_age=BROWSER_REMEMBERED_FOR
    )


def log_in(request: HttpRequest, user: User, destination: str) -> HttpResponse:
    """Start a Django session for an authenticated user."""
    if request.user.is_authenticated and request.user != user:
        _log_out(request)
    auth.login(request, user, backend=settings.AUTHENTICATION_BACKENDS[0])
    request.session["signed_in_at"] = time.time()
    response = redirect(destination)
    response.set_signed_cookie(
        settings.BROWSER_COOKIE_NAME,
        secrets.token_hex(12),
        salt=user.username.lower(),
        max_age=BROWSER_REMEMBERED_FOR,
        path=settings.LOGIN_URL,
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        samesite="Strict",
    )
    return response


def _log_out(request: HttpRequest) -> None:
    user = request.user
    assert isinstance(user, User)
    auth.logout(request)
    signin.record_sign_out(actor=Actor(user))


@page("GET", "POST", public=True)
def sign_in(request: HttpRequest) -> HttpResponse:
    destination = safe_next_url(request.GET.get("next", ""), "/")
    form = SignInForm(post_data(request))
    if form.is_valid():
        username, password = form.cleaned_data["username"], form.cleaned_data["password"]
        with form.refusals_as_errors():
            try:
                user = signin.sign_in_with_password(
                    username, password, address=address_of(request), browser=_known_browser(request, username)
                )
            except signin.CodeRequired as required:
                # A session key that someone else had planted would let them finish this sign-in.
                request.session.cycle_key()
                request.session["awaiting_code"] = (required.challenge, destination)
                return redirect("sign-in-code")
            return log_in(request, user, destination)
    return render(request, "people/sign_in.html", {"form": form}, status=form.status)


def csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    """Signing in replaces the CSRF token, which outdates any other tab that signs in or joins.

    Such a form is not acted on, but its page is offered again. Django has checked the origin by then.
    """
    name = request.resolver_match and request.resolver_match.url_name
    if name not in ("sign-in", "invitation") or reason != "CSRF token from POST incorrect.":
        return stale_form(request)
    user = request.user
    if name == "sign-in" and isinstance(user, User):
        if user.username.lower() == request.POST.get("username", "").strip().lower():
            return redirect(safe_next_url(request.GET.get("next", ""), "/"))
        messages.warning(request, f"Another tab has signed in as {user.name}. Sign in again to switch.")
    elif not user.is_authenticated:
        messages.warning(request, "This page was out of date. Please try again.")
    return redirect(request.get_full_path())


def _is_speculative(request: HttpRequest) -> bool:
    purposes = "".join(
        request.headers.get(name, "") for name in ("Sec-Purpose", "Purpose", "X-Purpose", "X-Moz")
    )
    embedded = request.headers.get("Sec-Fetch-Dest", "document") != "document"
    return embedded or "prefetch" in purposes or "preview" in purposes


@require_safe
def sign_in_by_link(request: HttpRequest, secret: str) -> HttpResponse:
    if request.method == "HEAD":
        return HttpResponse()
    if _is_speculative(request):
        # A browser shows a successful prefetch in place of the real visit, but throws a refused one away.
        return error_response(request, 403, "open_the_link", "Open this link in a browser to sign in.")
    try:
        user = signin.sign_in_with_link(secret, address=address_of(request))
    except Unauthenticated:
        return render(request, "people/link_gone.html", status=410)
    response = log_in(request, user, "/")
    request.session["link_used_at"] = time.time()
    return response


@page("POST")
def sign_out(request: UserRequest) -> HttpResponse:
    _log_out(request)
    return redirect("sign-in")


@page("GET", "POST")
def account(request: UserRequest) -> HttpResponse:
    user = request.user
    used_link_recently = time.time() - request.session.get("link_used_at", 0) < LINK_REAUTH_SECONDS
    must_confirm = user.has_usable_password() and not used_link_recently
    form = (ChangePasswordForm if must_confirm else NewPasswordForm)(post_data(request))
    if not used_link_recently and second_factor.factor_of(user):
        form.fields["code"] = code_field()
    if form.is_valid():
        with form.refusals_as_errors():
            if must_confirm:
                signin.confirm_password(user, form.cleaned_data["current_password"])
            if "code" in form.fields:
                # Checked first, so that a refused password does not spend the code.
                users.check_new_password(form.cleaned_data["password"])
                second_factor.confirm_code(user, form.cleaned_data["code"])
            users.change_user(user, actor=request.actor, password=form.cleaned_data["password"])
            auth.update_session_auth_hash(request, user)
            request.session.pop("link_used_at", None)
            messages.success(request, "Your password is set. Any other browser has been signed out.")
            return redirect("account")
    memberships = access.memberships_of(request.actor).select_related("tenant").order_by("tenant__slug")
    return render_page(
        request,
        "people/account.html",
        status=form.status,
        form=form,
        memberships=memberships,
        is_linked=users.is_linked(user),
    )
