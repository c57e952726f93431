"""A tenant's credentials. No page holds a secret."""

from typing import Any

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from console.pages.base import Visit, once, page, paged, posted, reporting_refusals, show
from console.pages.credential_forms import ChangeCredentialForm, NewCredentialForm
from runtimes.protocol.leases import Rule
from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden
from sessions.egress import credentials, egress_rules
from sessions.egress.credential_fields import place_of
from sessions.models import Credential


def _row(actor: Actor, credential: Credential, rules: list[Rule]) -> dict[str, Any]:
    return {
        "credential": credential,
        "unallowed": [place_of(host)[0] for host in credentials.unallowed_hosts(credential, rules)],
        "may_change": credentials.may_change(actor, credential),
        "may_revoke": credentials.may_revoke(actor, credential),
    }


def _look_up(request: Visit, slug: str, username: str, name: str) -> Credential:
    tenant = access.tenant_for(request.actor, slug)
    return credentials.credential_for(request.actor, tenant, name, owner=username)


def _report(request: Visit, credential: Credential, done: str) -> None:
    if credential.renewal_error:
        messages.warning(request, f"{done} But no token could be fetched for it.")
    else:
        messages.success(request, done)


@page("GET")
def list_credentials(request: Visit, slug: str) -> HttpResponse:
    actor = request.actor
    tenant = access.tenant_for(actor, slug)
    rows, rules = (
        paged(request, credentials.credentials_for(actor, tenant), order="name"),
        egress_rules.in_force(tenant),
    )
    rows["items"] = [_row(actor, credential, rules) for credential in rows["items"]]
    return show(
        request,
        "credentials/list.html",
        tenant,
        rows=rows,
        now=timezone.now(),
        public_url=settings.PUBLIC_URL,
    )


@page("GET", "POST")
def new_credential(request: Visit, slug: str) -> HttpResponse:
    actor = request.actor
    tenant = access.tenant_for(actor, slug)
    form = NewCredentialForm(posted(request), may_share=access.manages(actor, tenant))
    if form.is_valid():
        with form.showing_refusals():
            made = credentials.create_credential(tenant, actor=actor, once=once(request), **form.arguments())
            _report(request, made, f"Added {made}. Choose it for a new session, or in a session's Settings.")
            return redirect("credentials", slug)
    return show(request, "credentials/new.html", tenant, status=form.status, form=form)


@page("GET", "POST")
def change_credential(request: Visit, slug: str, username: str, name: str) -> HttpResponse:
    actor, credential = request.actor, _look_up(request, slug, username, name)
    if not credentials.may_change(actor, credential):
        who = "a manager" if credential.shared else "its owner"
        raise Forbidden("owner_required", f"Only {who} may change this credential.")
    tenant = credential.tenant
    form = ChangeCredentialForm(posted(request), credential, may_share=access.manages(actor, tenant))
    if form.is_valid():
        with form.showing_refusals():
            changed = credentials.change_credential(credential, actor=actor, **form.changes())
            _report(request, changed, f"Saved {changed}.")
            return redirect("credentials", slug)
    return show(
        request, "credentials/change.html", tenant, status=form.status, form=form, credential=credential
    )


@page("POST")
def revoke_credential(request: Visit, slug: str, username: str, name: str) -> HttpResponse:
    credential = _look_up(request, slug, username, name)
    with reporting_refusals(request):
        credentials.revoke_credential(credential, actor=request.actor)
        messages.success(request, f"Revoked {credential}. No session can use it any more.")
    return redirect("credentials", slug)
