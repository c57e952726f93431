"""Giving a code at sign-in, and adding or removing the second factor."""

import base64
import textwrap

from django.contrib import auth, messages
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.utils.crypto import salted_hmac
from django.utils.safestring import mark_safe

from console.pages.base import Form, UserRequest, page, post_data, render_page
from console.pages.signin import address_of, code_field, log_in, password_field
from sessions.core import bearer
from sessions.core.errors import Conflict, Unauthenticated
from sessions.people import second_factor, signin, users

FEW_RECOVERY_CODES = 3


class CodeForm(Form):
    code = code_field()


class AddForm(Form):
    code = code_field("The six digits that the app now shows.")
    current_password = password_field("Your password", "current-password")


@page("GET", "POST", public=True)
def ask_for_code(request: HttpRequest) -> HttpResponse:
    challenge, destination = request.session.get("awaiting_code", ("", "/"))
    try:
        signin.person_challenged(challenge)
    except Unauthenticated as refusal:
        # Back, after signing in, comes here too.
        if request.user.is_authenticated and not challenge:
            return redirect("/")
        messages.warning(request, refusal.detail)
        return redirect_to_login(destination)
    form = CodeForm(post_data(request))
    form.fields["code"].widget.attrs["autofocus"] = True
    if form.is_valid():
        with form.refusals_as_errors():
            code = form.cleaned_data["code"]
            user = second_factor.sign_in_with_code(challenge, code, address=address_of(request))
            del request.session["awaiting_code"]
            response = log_in(request, user, destination)
            factor = second_factor.factor_of(user)
            if factor and (left := len(factor.recovery_hashes)) <= FEW_RECOVERY_CODES:
                messages.warning(request, f"Recovery codes left: {left}. Get new ones on the Account page.")
            return response
    return render(request, "people/code.html", {"form": form}, status=form.status)


@page("GET", "POST")
def manage(request: UserRequest) -> HttpResponse:
    if not (users.may_use_password(request.user) and request.user.has_usable_password()):
        raise Conflict("no_password", "A second factor guards a password, and you do not sign in with one.")
    return _change(request) if second_factor.factor_of(request.user) else _add(request)


def _pending_seed(request: UserRequest) -> str:
    """It outlasts a reload, as when a phone switches to the app, yet the login's row does not hold it."""
    nonce = request.session.setdefault("second_factor_nonce", bearer.new_secret())
    return base64.b32encode(salted_hmac("second factor", nonce, algorithm="sha256").digest()[:20]).decode()


def _add(request: UserRequest) -> HttpResponse:
    import segno

    seed, form = _pending_seed(request), AddForm(post_data(request))
    if form.is_valid():
        with form.refusals_as_errors():
            code, password = form.cleaned_data["code"], form.cleaned_data["current_password"]
            codes = second_factor.add_factor(seed, code, password, actor=request.actor)
            del request.session["second_factor_nonce"]
            _stay_signed_in(request)
            return render_page(request, "people/recovery_codes.html", codes=codes, added=True)
    # Inline, since the content security policy refuses a data: image.
    qr_code = segno.make_qr(second_factor.provisioning_uri(request.user, seed)).svg_inline(
        scale=4, light="#fff"
    )
    key = " ".join(textwrap.wrap(seed, 4))
    return render_page(
        request, "people/add_factor.html", status=form.status, form=form, qr_code=mark_safe(qr_code), key=key
    )


def _change(request: UserRequest) -> HttpResponse:
    form = CodeForm(post_data(request))
    if form.is_valid():
        with form.refusals_as_errors():
            if "remove" not in request.POST:
                codes = second_factor.renew_recovery_codes(form.cleaned_data["code"], actor=request.actor)
                return render_page(request, "people/recovery_codes.html", codes=codes)
            second_factor.remove_factor(form.cleaned_data["code"], actor=request.actor)
            _stay_signed_in(request)
            messages.success(request, "Your second factor is removed. Any other browser has been signed out.")
            return redirect("account")
    return render_page(request, "people/change_factor.html", status=form.status, form=form)


def _stay_signed_in(request: UserRequest) -> None:
    auth.update_session_auth_hash(request, request.user)
