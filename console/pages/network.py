"""A tenant's egress rules, and denied connections."""

from typing import Any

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
from console.pages.denials import ALLOWED_MINUTES, denial_rows, missing_rule
from console.pages.fields import MethodsField, PathsField, parsed
from runtimes.base.hosts import Destination
from sessions.core import access
from sessions.core.errors import Invalid
from sessions.egress import allowances, egress_rules, packages
from sessions.models import Tenant


class RuleForm(Form):
    host = forms.CharField(widget=forms.TextInput({"placeholder": "*.example.com", **NO_AUTOCORRECT}))
    port = forms.IntegerField(required=False, widget=forms.NumberInput({"placeholder": "80 and 443"}))
    methods = MethodsField()
    paths = PathsField()
    private = forms.BooleanField(label="Allow private addresses", required=False)

    def arguments(self) -> dict[str, Any]:
        return parsed(self, self.cleaned_data)


def _is_open(tenant: Tenant, to: Destination, *, private: bool) -> bool:
    unlimited = [rule for rule in egress_rules.in_force(tenant) if not rule.limited]
    return egress_rules.allows(unlimited, to, private=private)


def _add_rule(request: UserRequest, tenant: Tenant, **fields: Any) -> None:
    """Add it, and say what that changed."""
    stored = egress_rules.rules_of(tenant).values_list("id", "private", "sealed")
    before = set(stored.all())
    rule = egress_rules.add_rule(tenant, actor=request.actor, **fields)
    places, (host, port) = ", ".join(rule.hosts), rule.destinations[0]
    to = Destination(host, port or 443)
    if not rule.preset and missing_rule(request.actor, tenant, to, egress_rules.in_force(tenant)):
        advice = egress_rules.REASONS["private_address"]
        messages.warning(request, f"There is a rule for {places}, but sessions cannot reach it. {advice}")
    elif set(stored.all()) == before:
        messages.info(request, f"There is already a rule for {places}. Nothing was changed.")
    else:
        also = ", with private addresses" if rule.private else ""
        only = f", for {rule.limits}" if rule.limits else ""
        messages.success(request, f"A rule now allows {places}{only}{also}.")
        if not rule.preset and rule.limits and _is_open(tenant, to, private=rule.private):
            messages.warning(
                request, f"Another rule allows any request to {to}, so these limits do nothing yet."
            )


@page("GET", "POST")
def show_network(request: UserRequest, slug: str) -> HttpResponse:
    actor = request.actor
    tenant = access.tenant_for(actor, slug, manage=request.method == "POST")
    form = RuleForm(post_data(request))
    if form.is_valid():
        with form.refusals_as_errors():
            _add_rule(request, tenant, **form.arguments())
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
    if not form.is_valid() or not form.cleaned_data["port"]:
        raise Invalid("host", "Say which host and port to allow.")
    to = Destination(form.cleaned_data["host"], form.cleaned_data["port"])
    # The button may be older than a rule, or than the discovery that the host is private.
    missing = missing_rule(request.actor, tenant, to, egress_rules.in_force(tenant))
    if missing is None:
        messages.info(request, f"A rule already allows {to}. Nothing was changed.")
    elif missing.private and not form.cleaned_data["private"]:
        messages.error(request, f"{to} was not allowed. {missing.advice}")
    else:
        with refusals_as_messages(request):
            _add_rule(request, tenant, **form.arguments())
    return redirect(safe_next_url(request.POST.get("next", ""), reverse("network", args=[slug])))


@page("POST")
def allow_denial(request: UserRequest, denial_id: str) -> HttpResponse:
    actor, private = request.actor, request.GET.get("private") == "true"
    denial = allowances.denial_for(actor, denial_id)
    tenant = access.tenant_for(actor, denial.session.tenant.slug, manage=True)
    if (scope := request.GET.get("scope")) not in ("once", "always"):
        raise Invalid("scope", "Choose once or always.")
    with refusals_as_messages(request):
        if scope == "once":
            allowances.allow_once(denial, actor=actor, private=private)
            messages.success(
                request, f"Allowed once. The session can try again within {ALLOWED_MINUTES} minutes."
            )
        else:
            rule = allowances.allow_always(denial, actor=actor, private=private)
            messages.success(request, f"A rule now allows {rule}, for {rule.limits or 'any request'}.")
    return redirect(safe_next_url(request.POST.get("next", ""), reverse("network", args=[tenant.slug])))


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
        _add_rule(request, tenant, preset="packages", private=request.POST.get("private") == "true")
    return redirect(back)


@page("POST")
def remove_rule(request: UserRequest, rule_id: str) -> HttpResponse:
    rule = access.rule_for(request.actor, rule_id)
    with refusals_as_messages(request):
        egress_rules.remove_rule(rule, actor=request.actor)
        messages.success(request, f"Removed the rule for {rule}.")
    return redirect("network", rule.tenant.slug)
