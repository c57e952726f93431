"""The operator's pages: tenants, and people's accounts."""

from django import forms
from django.contrib import messages
from django.db.models import Count, OuterRef, Subquery
from django.http import HttpResponse
from django.shortcuts import redirect

from console.pages.base import Form, Visit, page, paged, posted, reporting_refusals, show
from sessions import access, members, tenants, users
from sessions.models import Role, Session, Tenant

_EXPORTS = [
    (Tenant.Exports.REVIEWED, "Reviewed: files leave only once approved"),
    (Tenant.Exports.OPEN, "Open: files can be downloaded"),
]


class NewTenantForm(Form):
    slug = forms.CharField(label="Slug", widget=forms.TextInput({"placeholder": "research"}))
    exports = forms.ChoiceField(choices=_EXPORTS)
    join = forms.BooleanField(label="Join it as a manager", required=False, initial=True)


class TenantForm(Form):
    exports = forms.ChoiceField(choices=_EXPORTS)
    self_review = forms.BooleanField(
        label="Allow self review",
        required=False,
        help_text="A session's owner may preview and approve its artifacts, with no second person.",
    )
    auto_approve = forms.BooleanField(
        label="Approve files without findings automatically",
        required=False,
        help_text="Nobody looks at them first, and the checks for findings can miss things.",
    )
    active = forms.BooleanField(
        required=False,
        help_text="An inactive tenant refuses its members and tokens, and its sessions are suspended.",
    )


@page("GET", "POST")
def list_tenants(request: Visit) -> HttpResponse:
    actor = request.actor
    access.require_operator(actor)
    form = NewTenantForm(posted(request))
    if form.is_valid():
        with form.showing_refusals():
            tenant = tenants.create_tenant(
                form.cleaned_data["slug"], actor=actor, exports=form.cleaned_data["exports"]
            )
            if form.cleaned_data["join"]:
                members.add_person(tenant, actor.name, Role.MANAGER, actor=actor)
            messages.success(request, f"Created {tenant}. Invite its people here.")
            return redirect("members", tenant.slug)
    live = access.sessions_for(actor).filter(tenant=OuterRef("pk")).exclude(state=Session.State.ENDED)
    counted = access.tenants_for(actor).annotate(
        member_count=Count("members"),
        session_count=Subquery(live.values("tenant").annotate(count=Count("id")).values("count")),
    )
    rows = paged(request, counted, order="slug")
    return show(request, "operator/tenants.html", status=form.status, form=form, rows=rows)


@page("GET", "POST")
def tenant_settings(request: Visit, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug)
    access.require_operator(request.actor)
    form = TenantForm(posted(request), initial=vars(tenant))
    if form.is_valid():
        with form.showing_refusals():
            tenants.change_tenant(tenant, actor=request.actor, **form.cleaned_data)
            messages.success(request, f"Saved the settings of {tenant}.")
            return redirect("tenant-settings", slug)
    return show(request, "operator/tenant.html", tenant, status=form.status, form=form)


@page("POST")
def delete_tenant(request: Visit, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug)
    access.require_operator(request.actor)
    with reporting_refusals(request):
        tenants.delete_tenant(tenant, actor=request.actor)
        messages.success(request, f"Deleted {slug}.")
        return redirect("tenants")
    return redirect("tenant-settings", slug)


@page("GET")
def list_people(request: Visit) -> HttpResponse:
    people = users.people_for(request.actor).prefetch_related("memberships__tenant")
    return show(request, "operator/people.html", rows=paged(request, people, order="username"))


@page("POST")
def set_active(request: Visit, username: str, active: bool) -> HttpResponse:
    user = users.person_for(request.actor, username)
    with reporting_refusals(request):
        users.change_user(user, actor=request.actor, active=active)
        messages.success(request, f"{user.name} is {'active' if active else 'deactivated'}.")
    return redirect("people")
