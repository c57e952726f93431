"""Single sign-on: the provider's state, the groups' roles, and the people who are linked."""

from typing import Any

from django import forms
from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect

from console.pages.base import (
    NO_AUTOCORRECT,
    Form,
    UserRequest,
    paginate,
    post_data,
    refusals_as_messages,
    render_page,
)
from console.pages.sso import redirect_uri
from sessions.core import access
from sessions.models import Role
from sessions.people import groups, identities, identity_checks, oidc, users


class MappingForm(Form):
    group = forms.CharField(
        max_length=groups.MAX_GROUP_LENGTH,
        widget=forms.TextInput(NO_AUTOCORRECT),
        help_text="Exactly as the provider sends it, which may be an id.",
    )
    tenant = forms.ChoiceField()
    role = forms.ChoiceField(choices=Role.choices)


def _provider() -> dict[str, Any]:
    try:
        return {"scopes": " ".join(oidc.scopes())} if settings.OIDC else {}
    except oidc.ProviderFailed as error:
        return {"provider_error": error.detail}


def show_sso(request: UserRequest) -> HttpResponse:
    actor, form = request.actor, MappingForm(post_data(request))
    slugs = access.tenants_for(actor).order_by("slug").values_list("slug", flat=True)
    form.set_choices("tenant", [(slug, slug) for slug in slugs])
    if form.is_valid():
        with form.refusals_as_errors():
            typed = form.cleaned_data
            tenant = access.tenant_for(actor, typed["tenant"])
            groups.map_group(typed["group"], tenant, typed["role"], actor=actor)
            messages.success(request, "The mapping is saved. It reaches each person at their next check.")
            return redirect("admin:sso")
    return render_page(
        request,
        "admin/sso.html",
        status=form.status,
        form=form,
        redirect_uri=redirect_uri(),
        unchecked_count=identity_checks.count_unchecked(),
        mappings=groups.mappings_for(actor),
        rows=paginate(request, users.people_for(actor).select_related("identity"), order="username"),
        **_provider(),
    )


def unmap_group(request: UserRequest, mapping_id: str) -> HttpResponse:
    groups.unmap_group(groups.mapping_for(request.actor, mapping_id), actor=request.actor)
    messages.success(request, "The mapping is removed. Each person loses its role at their next check.")
    return redirect("admin:sso")


def unlink(request: UserRequest, username: str) -> HttpResponse:
    user = users.person_for(request.actor, username)
    with refusals_as_messages(request):
        identities.unlink(user, actor=request.actor)
        messages.success(request, f"{user.name} is unlinked and deactivated.")
    return redirect("admin:users")
