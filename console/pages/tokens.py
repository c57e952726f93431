"""API tokens."""

from datetime import timedelta
from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from console.pages.base import Form, UserRequest, once, page, paginate, post_data, render_page
from sessions.core import access
from sessions.people import tokens


class TokenForm(Form):
    name = forms.CharField(label="Purpose", required=False, max_length=tokens.MAX_NAME_LENGTH)
    username = forms.ChoiceField(label="Acts as")
    days = forms.TypedChoiceField(
        label="Expires",
        choices=[(7, "In 7 days"), (30, "In 30 days"), (90, "In 90 days"), (365, "In a year"), (0, "Never")],
        coerce=int,
        initial=90,
    )

    def __init__(self, data: Any, holders: list[str], own_name: str) -> None:
        super().__init__(data, initial={"username": own_name})
        self.set_choices("username", [(name, name) for name in holders])


@page("GET", "POST")
def list_tokens(request: UserRequest, slug: str) -> HttpResponse:
    actor = request.actor
    tenant = access.tenant_for(actor, slug)
    holders = sorted(member.user.name for member in tokens.holders_for(actor, tenant))
    form, secret = TokenForm(post_data(request), holders, actor.name), None
    if form.is_valid():
        days = form.cleaned_data["days"]
        with form.refusals_as_errors():
            _, secret = tokens.issue_token(
                access.member_for(tenant, form.cleaned_data["username"]),
                actor=actor,
                name=form.cleaned_data["name"],
                expires_at=timezone.now() + timedelta(days=days) if days else None,
                once=once(request),
            )
            if secret is None:
                messages.info(
                    request, "That token was shown once already. If it is lost, revoke it and issue another."
                )
                return redirect("tokens", slug)
            form = TokenForm(None, holders, actor.name)
    return render_page(
        request,
        "people/tokens.html",
        tenant,
        status=form.status,
        form=form,
        has_holders=bool(holders),
        secret=secret,
        public_url=settings.PUBLIC_URL,
        now=timezone.now(),
        rows=paginate(request, tokens.tokens_for(actor, tenant), order="-created_at"),
    )


@page("POST")
def revoke_token(request: UserRequest, token_id: str, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug)
    tokens.revoke_token(tokens.token_for(request.actor, tenant, token_id), actor=request.actor)
    messages.success(request, "Revoked the token.")
    return redirect("tokens", slug)
