"""People's accounts, and off-boarding."""

from typing import Any

from django import forms
from django.contrib import messages
from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import redirect

from console.admin.lists import listed
from console.pages.base import Form, Visit, back_or, posted, reporting_refusals, show
from sessions.models import Member, User
from sessions.people import offboarding, users


class OffboardingForm(Form):
    revoke_shared = forms.BooleanField(
        label="Also revoke the credentials that they shared",
        required=False,
        help_text="They may know these secrets. Other people's sessions lose them too.",
    )

    def __init__(self, data: Any, session_counts: dict[str, int], heirs: list[Member]) -> None:
        super().__init__(data)
        self._slugs = list(session_counts)
        for slug, count in session_counts.items():
            names = [(heir.user.name, heir.user.name) for heir in heirs if heir.tenant.slug == slug]
            self.fields[f"heir_{slug}"] = forms.ChoiceField(
                label=f"Transfer {count} session{'s' * (count != 1)} in {slug} to",
                required=False,
                choices=[("", "Nobody: suspend, and keep the files"), *names],
            )

    def heir_fields(self) -> list[forms.BoundField]:
        return [self[f"heir_{slug}"] for slug in self._slugs]

    def heirs(self) -> dict[str, str]:
        return {slug: heir for slug in self._slugs if (heir := self.cleaned_data[f"heir_{slug}"])}


def list_users(request: Visit) -> HttpResponse:
    return show(request, "admin/users.html", list=listed(request, User))


def set_active(request: Visit, username: str, active: bool) -> HttpResponse:
    user = users.person_for(request.actor, username)
    with reporting_refusals(request):
        users.change_user(user, actor=request.actor, active=active)
        messages.success(request, f"{user.name} is {'active' if active else 'deactivated'}.")
    return back_or(request, "admin:users")


def offboard(request: Visit, username: str) -> HttpResponse:
    actor = request.actor
    person = users.person_for(actor, username)
    held = offboarding.footprint_of(person, actor=actor)
    counts = dict(held.sessions.order_by("tenant__slug").values_list("tenant__slug").annotate(Count("id")))
    form = OffboardingForm(posted(request), counts, list(offboarding.heirs_of(person, actor=actor)))
    if form.is_valid():
        with form.showing_refusals():
            revoke_shared = form.cleaned_data["revoke_shared"]
            offboarding.offboard(person, actor=actor, transfer_to=form.heirs(), revoke_shared=revoke_shared)
            messages.success(request, f"{person.name} is off-boarded.")
            return redirect("admin:users")
    return show(
        request,
        "admin/offboard.html",
        status=form.status,
        form=form,
        person=person,
        held=held,
        session_count=sum(counts.values()),
        has_shared=any(credential.shared for credential in held.credentials),
    )
