"""Helpers for every page: authentication, navigation, forms and error handling."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import PurePosixPath
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.views import redirect_to_login
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseNotAllowed
from django.shortcuts import redirect, render
from django.urls import is_valid_path, reverse
from django.utils.encoding import escape_uri_path
from django.utils.http import url_has_allowed_host_and_scheme

from console.api.conventions import Paging, page_of
from console.common import problems
from console.pages import submissions
from console.pages.errors import error_response
from console.pages.review_queue import pending_in
from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Invalid, Refusal, Unauthenticated
from sessions.core.idempotency import Once
from sessions.egress import credentials
from sessions.egress.kinds import SECRETS
from sessions.models import Tenant, User

ROWS_PER_PAGE = 50
# Widget attributes that stop a phone from correcting the text.
NO_AUTOCORRECT = {"autocapitalize": "none", "autocomplete": "off", "spellcheck": "false"}

View = Callable[..., HttpResponseBase]


class UserRequest(HttpRequest):
    """A request from a signed-in user."""

    user: User
    actor: Actor


def is_fetch(request: HttpRequest) -> bool:
    return request.headers.get("X-Requested-With") == "fetch"


def _wrong_method(request: HttpRequest, allowed: list[str]) -> HttpResponse:
    """Back or reload can take a browser to a form's action. It goes on to the nearest page above that."""
    if request.method != "GET" or "text/html" not in request.headers.get("Accept", ""):
        return HttpResponseNotAllowed(allowed)
    above = next(filter(is_valid_path, map(str, PurePosixPath(request.path).parents)))
    return redirect(escape_uri_path(above))


def _signed_out(request: HttpRequest) -> HttpResponse:
    if is_fetch(request):
        raise Unauthenticated("signed_out", "Sign in again.")
    destination = request.get_full_path() if request.method == "GET" else "/"
    return submissions.replay_to_ended_login(request) or redirect_to_login(destination)


def page(*methods: str, public: bool = False) -> Callable[[View], View]:
    """Require sign-in, unless it is `public`, and run the view once for a form that is sent twice.

    A refusal becomes an error page, or a problem document for a fetch.
    """
    allowed = [*methods, "HEAD"] if "GET" in methods else list(methods)

    def decorate(view: View) -> View:
        @wraps(view)
        def guarded(request: UserRequest, **arguments: Any) -> HttpResponseBase:
            if request.method not in allowed:
                return _wrong_method(request, allowed)
            try:
                if not public:
                    if not request.user.is_authenticated:
                        return _signed_out(request)
                    request.actor = Actor(request.user)
                    access.take_slot(request.actor)
                    if any("\x00" in value for value in request.GET.values()):
                        raise Invalid("address", "A URL may not contain a NUL character.")
                return submissions.replay_or_claim(request) or view(request, **arguments)
            except Refusal as refusal:
                if is_fetch(request):
                    return problems.problem_for(refusal)
                return error_response(request, problems.status_of(refusal), refusal.code, refusal.detail)

        return guarded

    return decorate


def safe_next_url(requested: str, otherwise: str) -> str:
    """Return `requested` only if it is a local path, which prevents open redirects."""
    is_local = requested.startswith("/") and url_has_allowed_host_and_scheme(requested, allowed_hosts=None)
    return requested if is_local and requested.isprintable() else otherwise


def redirect_back(request: HttpRequest, name: str) -> HttpResponse:
    """Redirect to the page that the button was on, with its filters, or else to the named route."""
    return redirect(safe_next_url(request.POST.get("next", ""), reverse(name)))


def current_tenant(request: UserRequest) -> Tenant | None:
    """The tenant named in the query, else the one last visited, else the user's first."""
    if slug := request.GET.get("tenant"):
        return access.tenant_for(request.actor, slug)
    tenants = access.tenants_for(request.actor).order_by("id")
    return tenants.filter(slug=request.session.get("tenant", "")).first() or tenants.first()


def render_page(
    request: UserRequest, template: str, tenant: Tenant | None = None, /, *, status: int = 200, **context: Any
) -> HttpResponse:
    """Render a whole page, with the navigation of `tenant`."""
    tenant = tenant or current_tenant(request)
    if tenant and request.session.get("tenant") != tenant.slug:
        request.session["tenant"] = tenant.slug
    navigation = {
        "tenant": tenant,
        "tenants": access.tenants_for(request.actor).order_by("slug"),
        "manages": tenant is not None and access.manages(request.actor, tenant),
        "pending_count": pending_in(request.actor, tenant).count() if tenant else 0,
        "stopped_credentials": credentials.stopped_for(request.actor, tenant) if tenant else [],
        "is_operator": request.actor.is_operator,
    }
    return render(request, template, navigation | context, status=status)


def paginate(request: HttpRequest, rows: QuerySet[Any], *, order: str) -> dict[str, Any]:
    paging = Paging.model_construct(cursor=request.GET.get("cursor"), limit=ROWS_PER_PAGE)
    return page_of(rows, paging, order=order)


def once(request: UserRequest, purpose: str = "") -> Once:
    """The idempotency key of a form with a `once_field`. Different values make a different request."""
    # Secrets stay out, or the fingerprint would be a fast hash of one in the database.
    left_out = ("csrfmiddlewaretoken", *SECRETS)
    values = sorted(item for item in request.POST.lists() if item[0] not in left_out)
    digest = hashlib.sha256(json.dumps([request.path, purpose, values]).encode()).hexdigest()
    return Once(request.actor, f"form {digest}" if request.POST.get("once") else None, digest)


class Form(forms.Form):
    status = 200

    def __init__(self, data: Any = None, **options: Any) -> None:
        super().__init__(data, label_suffix="", **options)

    def is_valid(self) -> bool:
        valid = super().is_valid()
        if self.is_bound and not valid:
            self.status = 422
        return valid

    def set_choices(self, name: str, choices: list[tuple[str, str]]) -> None:
        field = self.fields[name]
        assert isinstance(field, forms.ChoiceField)
        field.choices = choices

    @contextmanager
    def refusals_as_errors(self) -> Iterator[None]:
        """Turn a refusal into an error on the field that it names, so that the input is kept."""
        try:
            yield
        except Refusal as refusal:
            self.status = problems.status_of(refusal)
            field = refusal.field if isinstance(refusal, Invalid) else ""
            name = next((part for part in field.split(".") if part in self.fields), None)
            self.add_error(name, f"{field}: {refusal.detail}" if field and not name else refusal.detail)


class HostsField(forms.Field):
    """A list of hosts, separated by newlines or commas."""

    def __init__(self, *, example: str, **options: Any) -> None:
        super().__init__(
            widget=forms.Textarea({"rows": 2, "placeholder": example, **NO_AUTOCORRECT}), **options
        )

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value

    def to_python(self, value: Any) -> list[str]:
        return (value or "").replace(",", " ").split()


def post_data(request: HttpRequest) -> Any:
    """A form's data. Unlike `request.POST or None`, an empty POST still counts as sent."""
    return request.POST if request.method == "POST" else None


@contextmanager
def refusals_as_messages(request: HttpRequest) -> Iterator[None]:
    """Turn a refusal into a message at the top of the next page."""
    try:
        yield
    except Refusal as refusal:
        messages.error(request, refusal.detail)
