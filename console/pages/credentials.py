"""A tenant's credentials. No page contains a secret."""

from typing import Any
from urllib.parse import urlencode

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from console.pages.base import UserRequest, once, page, paginate, post_data, refusals_as_messages, render_page
from console.pages.credential_forms import (
    KIND_TITLES,
    ChangeCredentialForm,
    NewCredentialForm,
    PresetForm,
    ProbeForm,
)
from console.pages.denials import missing_rule
from runtimes.base import request_rules
from runtimes.protocol.leases import Rule
from sessions.core import access, locks
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden
from sessions.egress import credentials, egress_rules, preset_credentials, presets, probes, renewal
from sessions.egress.credential_fields import place_of
from sessions.models import Credential, EgressRule, Tenant


def _limits(credential: Credential) -> str:
    methods, paths = credential.methods, credential.paths
    return request_rules.describe(methods, paths) if methods or paths else ""


def _limits_query(credential: Credential) -> str:
    """For the Allow button, whose rule is no wider than the credential."""
    limits = {"methods": ",".join(credential.methods), "paths": "\n".join(credential.paths)}
    return urlencode({name: value for name, value in limits.items() if value})


def _row(actor: Actor, credential: Credential, rules: list[Rule]) -> dict[str, Any]:
    unallowed = (place_of(host)[0] for host in credentials.unallowed_hosts(credential, rules))
    return {
        "credential": credential,
        "kind": KIND_TITLES[credential.kind],
        "limits": _limits(credential),
        "limits_query": _limits_query(credential),
        "may_test": probes.may_test(actor, credential),
        "has_own_test": probes.has_own_test(credential),
        "unallowed": [missing_rule(actor, credential.tenant, to, rules) for to in unallowed],
        "insecure": credentials.insecure_hosts(credential, rules),
        "may_change": credentials.may_change(actor, credential),
        "may_revoke": credentials.may_revoke(actor, credential),
    }


def _get_credential(request: UserRequest, slug: str, username: str, name: str) -> Credential:
    tenant = access.tenant_for(request.actor, slug)
    return credentials.credential_for(request.actor, tenant, name, owner=username)


def _report(request: UserRequest, credential: Credential, done: str) -> None:
    if credential.renewal_error:
        messages.warning(request, f"{done} But no token could be fetched for it.")
    else:
        messages.success(request, done)


def _report_added(request: UserRequest, credential: Credential) -> None:
    _report(
        request, credential, f"Added {credential}. Choose it for a new session, or in a session's Settings."
    )


def _report_rules(request: UserRequest, credential: Credential, added: list[EgressRule]) -> None:
    if added:
        messages.success(request, f"Added network rules for {', '.join(map(str, added))}.")
    rules, wanted = egress_rules.in_force(credential.tenant), (credential.methods, sorted(credential.paths))
    for to, _ in map(place_of, credential.hosts):
        here = [(rule.methods, rule.paths) for rule in rules if rule.allows(to)]
        if here and wanted not in here and ([], []) not in here:
            messages.info(request, f"The rules for {to} have limits of their own, which still apply.")


@page("GET")
def list_credentials(request: UserRequest, slug: str) -> HttpResponse:
    actor = request.actor
    tenant = access.tenant_for(actor, slug)
    rows, rules = (
        paginate(request, credentials.credentials_for(actor, tenant), order="name"),
        egress_rules.in_force(tenant),
    )
    rows["items"] = [_row(actor, credential, rules) for credential in rows["items"]]
    return render_page(
        request,
        "credentials/list.html",
        tenant,
        rows=rows,
        now=timezone.now(),
        public_url=settings.PUBLIC_URL,
    )


@page("GET", "POST")
def new_credential(request: UserRequest, slug: str) -> HttpResponse:
    actor = request.actor
    tenant = access.tenant_for(actor, slug)
    if "preset" in request.GET:
        return _new_from_preset(request, tenant, presets.preset_named(request.GET["preset"]))
    form = NewCredentialForm(post_data(request), may_share=access.manages(actor, tenant))
    if form.is_valid():
        with form.refusals_as_errors():
            created = credentials.create_credential(
                tenant, actor=actor, once=once(request), **form.arguments()
            )
            _report_added(request, created)
            return redirect("credentials", slug)
    return render_page(
        request,
        "credentials/new.html",
        tenant,
        status=form.status,
        form=form,
        presets=presets.PRESETS.values(),
    )


def _new_from_preset(request: UserRequest, tenant: Tenant, preset: presets.Preset) -> HttpResponse:
    actor, began = request.actor, timezone.now()
    form = PresetForm(post_data(request), preset, manages=access.manages(actor, tenant))
    if form.is_valid():
        with form.refusals_as_errors():
            created = preset_credentials.create_from_preset(
                tenant, preset.name, actor=actor, once=once(request, preset.name), **form.arguments()
            )
            _report_added(request, created)
            _report_rules(request, created, added=list(tenant.egress_rules.filter(created_at__gte=began)))
            return redirect("credentials", tenant.slug)
    return render_page(
        request, "credentials/preset.html", tenant, status=form.status, form=form, preset=preset
    )


@page("GET", "POST")
def probe_credential(request: UserRequest, slug: str, username: str, name: str) -> HttpResponse:
    credential = _get_credential(request, slug, username, name)
    probes.require_may_test(request.actor, credential)
    form, outcome = ProbeForm(post_data(request), credential), None
    if form.is_valid():
        with form.refusals_as_errors():
            outcome = probes.run_test(credential, actor=request.actor, **form.cleaned_data)
    return render_page(
        request,
        "credentials/test.html",
        credential.tenant,
        status=form.status,
        form=form,
        credential=credential,
        outcome=outcome,
        has_own_test=probes.has_own_test(credential),
    )


@page("GET", "POST")
def change_credential(request: UserRequest, slug: str, username: str, name: str) -> HttpResponse:
    actor, credential = request.actor, _get_credential(request, slug, username, name)
    if not credentials.may_change(actor, credential):
        who = "a manager" if credential.shared else "its owner"
        raise Forbidden("owner_required", f"Only {who} may change this credential.")
    tenant = credential.tenant
    form = ChangeCredentialForm(post_data(request), credential, may_share=access.manages(actor, tenant))
    if form.is_valid():
        with form.refusals_as_errors():
            changed = form.save(
                lambda changes: credentials.store_changes(credential, actor=actor, **changes),
                locks.tenant(tenant.pk),
            )
            _report(request, renewal.renew_if_due(changed), f"Saved {changed}.")
            return redirect("credentials", slug)
    return render_page(
        request, "credentials/change.html", tenant, status=form.status, form=form, credential=credential
    )


@page("POST")
def revoke_credential(request: UserRequest, slug: str, username: str, name: str) -> HttpResponse:
    credential = _get_credential(request, slug, username, name)
    with refusals_as_messages(request):
        credentials.revoke_credential(credential, actor=request.actor)
        messages.success(request, f"Revoked {credential}. No session can use it any more.")
    return redirect("credentials", slug)
