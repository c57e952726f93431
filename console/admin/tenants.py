"""Tenants: their quotas, edited in the list, and their settings."""

from contextlib import suppress
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from console.admin.limit_forms import QuotaForm
from console.admin.lists import get_changelist
from console.pages import gauges
from console.pages.base import Form, UserRequest, post_data, refusals_as_messages, render_page
from console.pages.edit_forms import EditForm, Values
from sessions.capacity import quotas, usage
from sessions.catalog import available
from sessions.core import access, locks
from sessions.core.errors import Unavailable
from sessions.models import Installation, Role, Tenant
from sessions.people import managers, members, tenants

_EXPORTS = [
    (Tenant.Exports.REVIEWED, "Reviewed: files leave only once approved"),
    (Tenant.Exports.OPEN, "Open: files can be downloaded"),
]


class NewTenantForm(Form):
    slug = forms.CharField(label="Slug", widget=forms.TextInput({"placeholder": "research"}))
    exports = forms.ChoiceField(choices=_EXPORTS)
    join = forms.BooleanField(label="Join it as a manager", required=False, initial=True)


class TenantForm(EditForm[Tenant]):
    exports = forms.ChoiceField(choices=_EXPORTS)
    self_review = forms.BooleanField(
        label="Allow self review",
        required=False,
        help_text="A session's owner may preview and approve its artifacts, with no second person.",
    )
    auto_approve = forms.BooleanField(
        label="Approve files without findings automatically",
        required=False,
        help_text="No person reviews these files, and the automatic checks can miss things.",
    )
    active = forms.BooleanField(
        required=False,
        help_text="If inactive, its members and tokens lose access and its sessions are suspended.",
    )
    classes = forms.ChoiceField(
        label="Runtime classes",
        required=False,
        widget=forms.RadioSelect,
        choices=[("default", "The installation's default"), ("listed", "Only those chosen")],
    )
    runtime_classes = forms.MultipleChoiceField(
        label="Allowed classes",
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="A session of any other class is suspended and cannot resume. With none, nothing runs.",
    )

    def __init__(self, data: Any, tenant: Tenant) -> None:
        super().__init__(data, tenant)
        # Start from the tenant's list: its first is the default, and the node may be down during a Save.
        names = list(tenant.runtime_classes or [])
        with suppress(Unavailable):
            names += [each.name for each in available.current().runtime_classes]
        self.set_choices("runtime_classes", [(name, name) for name in dict.fromkeys(names)])

    def stored(self) -> Values:
        names = ("exports", "self_review", "auto_approve", "active", "runtime_classes")
        return {name: getattr(self.instance, name) for name in names}

    def typed(self) -> Values:
        typed = dict(self.cleaned_data)
        chosen, listed = typed.pop("classes"), typed.pop("runtime_classes")
        return typed | ({"runtime_classes": listed if chosen == "listed" else None} if chosen else {})

    def field_values(self, values: Values) -> Values:
        return values | {"classes": "default" if values["runtime_classes"] is None else "listed"}

    def describe(self, name: str, value: Any) -> str:
        return super().describe("classes", "default") if value is None else super().describe(name, value)


def _show_list(request: UserRequest, status: int, **context: Any) -> HttpResponse:
    found, installation = get_changelist(request, Tenant), Installation.current()
    shown = list(found.result_list)
    # A row that is being edited must be there, wherever the list would have put it.
    if (edited := context.get("edited")) and edited not in shown:
        shown.insert(0, edited)
    used, default = usage.usage_by_tenant(shown), quotas.default_quota(installation)
    rows = []
    for tenant in shown:
        quota = quotas.quota_of(tenant, installation)
        rows.append((tenant, gauges.quota_bars(used[tenant.pk], quota, every=True), quota.weight))
    context.setdefault("form", NewTenantForm())
    return render_page(
        request,
        "admin/tenants.html",
        status=status,
        list=found,
        rows=rows,
        managed=managers.managed_among(shown),
        default=default,
        default_bars=gauges.quota_bars(usage.Usage(), default, every=True),
        **context,
    )


def _back_to_list(request: UserRequest) -> HttpResponse:
    return redirect(f"{reverse('admin:tenants')}?{request.GET.urlencode()}".removesuffix("?"))


def list_tenants(request: UserRequest) -> HttpResponse:
    actor, form = request.actor, NewTenantForm(post_data(request))
    if form.is_valid():
        with form.refusals_as_errors():
            tenant = tenants.create_tenant(
                form.cleaned_data["slug"], actor=actor, exports=form.cleaned_data["exports"]
            )
            if form.cleaned_data["join"]:
                members.add_person(tenant, actor.name, Role.MANAGER, actor=actor)
            messages.success(request, f"Created {tenant}. Invite its people here.")
            return redirect("members", tenant.slug)
    return _show_list(request, form.status, form=form)


def change_quota(request: UserRequest, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug)
    form = QuotaForm(post_data(request), tenant, "quota", quotas.default_quota())
    if form.is_valid():
        with form.refusals_as_errors():
            form.save(
                lambda changes: tenants.change_tenant(tenant, actor=request.actor, quota=changes),
                locks.PEOPLE,
            )
            messages.success(request, f"Saved the quota of {tenant}.")
            return _back_to_list(request)
    return _show_list(request, form.status, quota_form=form, edited=tenant)


def change_default_quota(request: UserRequest) -> HttpResponse:
    form = QuotaForm(post_data(request), Installation.current(), "default_quota", quotas.Quota())
    if form.is_valid():
        with form.refusals_as_errors():
            form.save(
                lambda changes: quotas.change_default_quota(changes, actor=request.actor), locks.ADMISSION
            )
            messages.success(request, "Saved the default quota.")
            return _back_to_list(request)
    return _show_list(request, form.status, quota_form=form, edits_default=True)


def tenant_settings(request: UserRequest, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug)
    form = TenantForm(post_data(request), tenant)
    if form.is_valid():
        with form.refusals_as_errors():
            form.save(
                lambda changes: tenants.change_tenant(tenant, actor=request.actor, **changes), locks.PEOPLE
            )
            messages.success(request, f"Saved the settings of {tenant}.")
            return redirect("admin:tenant", slug)
    used = usage.usage_of(tenant)
    bars = gauges.quota_bars(used, quotas.quota_of(tenant))
    return render_page(
        request, "admin/tenant.html", tenant, status=form.status, form=form, bars=bars, used=used
    )


def delete_tenant(request: UserRequest, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug)
    with refusals_as_messages(request):
        tenants.delete_tenant(tenant, actor=request.actor)
        messages.success(request, f"Deleted {slug}.")
        return redirect("admin:tenants")
    return redirect("admin:tenant", slug)
