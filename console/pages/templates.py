"""A tenant's templates: making, following, sharing and deleting them."""

from contextlib import suppress
from typing import Any

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import path

from console.api.jobs import queue_places
from console.pages.base import (
    UserRequest,
    is_fetch,
    once,
    page,
    paginate,
    post_data,
    refusals_as_messages,
    render_page,
)
from console.pages.template_forms import BuildForm, FromCheckpointForm
from sessions.catalog import available
from sessions.catalog import templates as catalog
from sessions.core import access
from sessions.core.access import Can, tenant_for
from sessions.core.errors import Unavailable
from sessions.lifecycle import templates
from sessions.lifecycle.checkpoints import checkpoint_for
from sessions.models import Template, Tenant
from sessions.review import template_builds

State = Template.State


@page("GET")
def list_templates(request: UserRequest, slug: str) -> HttpResponse:
    tenant = tenant_for(request.actor, slug)
    found = catalog.templates_for(request.actor).filter(
        tenant=tenant, name__icontains=request.GET.get("q", "")
    )
    rows = paginate(request, found, order="-created_at")
    rows["items"] = list(zip(rows["items"], templates.why_files_only(rows["items"]), strict=True))
    if is_fetch(request):
        return render(request, "templates/rows.html", {"rows": rows, "tenant": tenant})
    return render_page(request, "templates/list.html", tenant, rows=rows)


@page("GET")
def show_template(request: UserRequest, template_id: str) -> HttpResponse:
    actor = request.actor
    template = catalog.template_by_id(actor, template_id)
    job = template.job
    context: dict[str, Any] = {
        "template": template,
        "job": job,
        "source": template.checkpoint or (job and job.session),
        "steps": template_builds.view_steps(template, actor),
        "place": queue_places([job])[0] if job else None,
        "files_only": templates.why_files_only([template])[0],
        "replacement": catalog.templates_for(actor).filter(replaces=template).first(),
        "may_change": catalog.may_change(actor, template),
        "may_share": template.state == State.READY and access.manages(actor, template.tenant),
    }
    if is_fetch(request):
        return render(request, "templates/parts.html", context)
    return render_page(request, "templates/template.html", template.tenant, **context)


@page("GET", "POST")
def new_template(request: UserRequest, slug: str) -> HttpResponse:
    tenant = tenant_for(request.actor, slug)
    if checkpoint_id := request.GET.get("checkpoint"):
        return _from_checkpoint(request, tenant, checkpoint_id)
    return _from_steps(request, tenant, None)


@page("GET", "POST")
def replace_template(request: UserRequest, template_id: str) -> HttpResponse:
    old = catalog.template_by_id(request.actor, template_id)
    catalog.require_may_change(request.actor, old)
    return _from_steps(request, old.tenant, old)


def _from_checkpoint(request: UserRequest, tenant: Tenant, checkpoint_id: str) -> HttpResponse:
    actor, form = request.actor, FromCheckpointForm(post_data(request))
    if (checkpoint := checkpoint_for(actor, checkpoint_id, need=Can.CONTROL)).tenant != tenant:
        raise access.not_found("checkpoint")
    if form.is_valid():
        with form.refusals_as_errors():
            key = once(request, checkpoint_id)
            made = templates.create_from_checkpoint(
                checkpoint, form.cleaned_data["name"], actor=actor, once=key
            )
            return redirect("template", made.id)
    context: dict[str, Any] = {"form": form, "checkpoint": checkpoint}
    return render_page(request, "templates/from_checkpoint.html", tenant, status=form.status, **context)


def _from_steps(request: UserRequest, tenant: Tenant, old: Template | None) -> HttpResponse:
    form, replaces, has_old_steps = BuildForm(post_data(request), tenant, request.actor), None, True
    if old:
        form.fields["name"].disabled, form.fields["name"].help_text = True, ""
        form.initial.update(name=old.name, labels=old.labels, env=old.env)
        has_old_steps = form.begin_with(old.job, request.actor) if old.job else True
        replaces = old.id if old.state == State.READY else old.replaces_id
    if form.is_valid():
        with form.refusals_as_errors():
            made = template_builds.build_template(
                tenant,
                actor=request.actor,
                replaces=str(replaces) if replaces else None,
                once=once(request),
                wait_seconds=0,
                **form.arguments(),
            )
            return redirect("template", made.id)
    offered = available.Catalog([], [], [])
    with suppress(Unavailable):
        offered = available.current()
    form.set_catalog_choices(offered, tenant)
    context: dict[str, Any] = {"form": form, "old": old, "has_old_steps": has_old_steps}
    return render_page(request, "templates/new.html", tenant, status=form.status, **context)


@page("POST")
def share_template(request: UserRequest, template_id: str, shared: bool) -> HttpResponse:
    template = catalog.template_by_id(request.actor, template_id)
    with refusals_as_messages(request):
        templates.share_template(template, shared, actor=request.actor)
    return redirect("template", template.id)


@page("POST")
def delete_template(request: UserRequest, template_id: str) -> HttpResponse:
    template = catalog.template_by_id(request.actor, template_id)
    with refusals_as_messages(request):
        templates.delete_template(template, actor=request.actor)
        messages.success(request, f"Deleted {template}.")
    return redirect("templates", template.tenant.slug)


urlpatterns = [
    path("tenants/<slug>/templates", list_templates, name="templates"),
    path("tenants/<slug>/templates/new", new_template, name="new-template"),
    # Not under /templates, which is E2B's.
    path("template/<template_id>", show_template, name="template"),
    path("template/<template_id>/replace", replace_template, name="replace-template"),
    path("template/<template_id>/share", share_template, {"shared": True}, name="share-template"),
    path("template/<template_id>/unshare", share_template, {"shared": False}, name="unshare-template"),
    path("template/<template_id>/delete", delete_template, name="delete-template"),
]
