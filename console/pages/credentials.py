"""A tenant's credentials. No page contains a secret."""

from typing import Any

from django.conf import settings
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from console.pages.base import UserRequest, once, page, paginate, post_data, refusals_as_messages, render_page
from console.pages.credential_forms import ChangeCredentialForm, NewCredentialForm
from console.pages.denials import missing_rule
from runtimes.protocol.leases import Rule
from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden
from sessions.egress import credentials, egress_rules, renewal
from sessions.egress.credential_fields import place_of
from sessions.models import Credential


def _row(actor: Actor, credential: Credential, rules: list[Rule]) -> dict[str, Any]:
    unallowed = (place_of(host)[0] for host in credentials.unallowed_hosts(credential, rules))
    return {
        "credential": credential,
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
    form = NewCredentialForm(post_data(request), may_share=access.manages(actor, tenant))
    if form.is_valid():
        with form.refusals_as_errors():
            created = credentials.create_credential(
                tenant, actor=actor, once=once(request), **form.arguments()
            )
            _report(
                request, created, f"Added {created}. Choose it for a new session, or in a session's Settings."
            )
            return redirect("credentials", slug)
    return render_page(request, "credentials/new.html", tenant, status=form.status, form=form)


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
            changed = form.save(lambda changes: credentials.store_changes(credential, actor=actor, **changes))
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
