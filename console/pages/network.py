"""A tenant's egress rules, and denied connections."""

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from console.pages.base import (
    NO_AUTOCORRECT,
    Form,
    UserRequest,
    page,
    paginate,
    post_data,
    refusals_as_messages,
    render_page,
    safe_next_url,
)
from console.pages.denials import denial_rows
from sessions.core import access
from sessions.core.errors import Invalid
from sessions.egress import egress_rules, packages
from sessions.models import EgressRule


class RuleForm(Form):
    host = forms.CharField(
        widget=forms.TextInput({"placeholder": "api.example.com or *.example.com", **NO_AUTOCORRECT})
    )
    port = forms.IntegerField(required=False, widget=forms.NumberInput({"placeholder": "80 and 443"}))
    private = forms.BooleanField(label="Allow private addresses", required=False)


def _report(request: UserRequest, rule: EgressRule) -> None:
    messages.success(request, f"Sessions of {rule.tenant} can now reach {', '.join(rule.hosts)}.")


@page("GET", "POST")
def show_network(request: UserRequest, slug: str) -> HttpResponse:
    actor = request.actor
    tenant = access.tenant_for(actor, slug, manage=request.method == "POST")
    form = RuleForm(post_data(request))
    if form.is_valid():
        with form.refusals_as_errors():
            _report(request, egress_rules.add_rule(tenant, actor=actor, **form.cleaned_data))
            return redirect("network", slug)
    rows = paginate(request, egress_rules.denials_for(actor).filter(session__tenant=tenant), order="-last_at")
    return render_page(
        request,
        "network/network.html",
        tenant,
        status=form.status,
        form=form,
        rules=sorted(egress_rules.rules_of(tenant), key=lambda rule: (not rule.preset, str(rule))),
        rows=rows | {"items": denial_rows(actor, tenant, rows["items"])},
    )


@page("POST")
def allow(request: UserRequest, slug: str) -> HttpResponse:
    """Handle an Allow button on any page. The rule is in the query string."""
    tenant = access.tenant_for(request.actor, slug, manage=True)
    form = RuleForm(request.GET)
    if not form.is_valid():
        raise Invalid("host", "Say which host and port to allow.")
    with refusals_as_messages(request):
        _report(request, egress_rules.add_rule(tenant, actor=request.actor, **form.cleaned_data))
    return redirect(safe_next_url(request.POST.get("next", ""), reverse("network", args=[slug])))


@page("GET", "POST")
def allow_packages(request: UserRequest, slug: str) -> HttpResponse:
    tenant = access.tenant_for(request.actor, slug, manage=True)
    back = safe_next_url(request.GET.get("next", ""), reverse("network", args=[slug]))
    if request.method != "POST":
        offer = packages.offer()
        unreachable = egress_rules.unreachable_mirrors(tenant, offer)
        return render_page(
            request, "network/packages.html", tenant, offer=offer, unreachable=unreachable, back=back
        )
    with refusals_as_messages(request):
        private = request.POST.get("private") == "true"
        _report(
            request, egress_rules.add_rule(tenant, actor=request.actor, preset="packages", private=private)
        )
    return redirect(back)


@page("POST")
def remove_rule(request: UserRequest, rule_id: str) -> HttpResponse:
    rule = access.rule_for(request.actor, rule_id)
    with refusals_as_messages(request):
        egress_rules.remove_rule(rule, actor=request.actor)
        messages.success(request, f"Removed the rule for {rule}.")
    return redirect("network", rule.tenant.slug)
