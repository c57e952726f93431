"""User accounts and off-boarding."""

from typing import Any

from django import forms
from django.contrib import messages
from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import redirect

from console.admin.lists import get_changelist
from console.pages.base import Form, UserRequest, post_data, redirect_back, refusals_as_messages, render_page
from sessions.models import Member, Tenant, User
from sessions.people import offboarding, second_factor, users


class OffboardingForm(Form):
    revoke_shared = forms.BooleanField(
        label="Also revoke the credentials that they shared",
        required=False,
        help_text="They may know these secrets. Other people's sessions lose them too.",
    )

    def __init__(self, data: Any, session_counts: dict[str, int], recipients: list[Member]) -> None:
        super().__init__(data)
        self._slugs = list(session_counts)
        for slug, count in session_counts.items():
            names = [
                (recipient.user.name, recipient.user.name)
                for recipient in recipients
                if recipient.tenant.slug == slug
            ]
            self.fields[f"recipient_{slug}"] = forms.ChoiceField(
                label=f"Transfer {count} session{'s' * (count != 1)} in {slug} to",
                required=False,
                choices=[("", "Nobody: suspend, and keep the files"), *names],
            )

    def recipient_fields(self) -> list[forms.BoundField]:
        return [self[f"recipient_{slug}"] for slug in self._slugs]

    def recipients(self) -> dict[str, str]:
        return {
            slug: recipient for slug in self._slugs if (recipient := self.cleaned_data[f"recipient_{slug}"])
        }


def list_users(request: UserRequest) -> HttpResponse:
    return render_page(request, "admin/users.html", list=get_changelist(request, User))


def _warn_of(request: UserRequest, unmanaged: list[Tenant]) -> None:
    for tenant in unmanaged:
        messages.warning(request, f"{tenant} now has no manager. Appoint one on its Members page.")


def set_active(request: UserRequest, username: str, active: bool) -> HttpResponse:
    user = users.person_for(request.actor, username)
    with refusals_as_messages(request):
        unmanaged = users.change_user(user, actor=request.actor, active=active)
        again = " Any password and tokens that they have work again." if active else ""
        messages.success(request, f"{user.name} is {'active' if active else 'deactivated'}.{again}")
        _warn_of(request, unmanaged)
    return redirect_back(request, "admin:users")


def reset_factor(request: UserRequest, username: str) -> HttpResponse:
    user = users.person_for(request.actor, username)
    with refusals_as_messages(request):
        second_factor.reset_factor(user, actor=request.actor)
        messages.success(request, f"{user.name} can sign in with their password alone, and add a new factor.")
    return redirect_back(request, "admin:users")


def offboard(request: UserRequest, username: str) -> HttpResponse:
    actor = request.actor
    person = users.person_for(actor, username)
    held = offboarding.footprint_of(person, actor=actor)
    counts = dict(held.sessions.order_by("tenant__slug").values_list("tenant__slug").annotate(Count("id")))
    form = OffboardingForm(post_data(request), counts, list(offboarding.possible_owners(person, actor=actor)))
    if form.is_valid():
        with form.refusals_as_errors():
            revoke_shared = form.cleaned_data["revoke_shared"]
            unmanaged = offboarding.offboard(
                person, actor=actor, transfer_to=form.recipients(), revoke_shared=revoke_shared
            )
            messages.success(request, f"{person.name} is off-boarded.")
            _warn_of(request, unmanaged)
            return redirect("admin:users")
    return render_page(
        request,
        "admin/offboard.html",
        status=form.status,
        form=form,
        person=person,
        held=held,
        session_count=sum(counts.values()),
        has_shared=any(credential.shared for credential in held.credentials),
    )
