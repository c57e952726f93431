"""Templates: named starting points for sessions, made from a checkpoint or built from steps."""

import time
from datetime import datetime
from typing import Annotated, Any
from uuid import UUID

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, WaitSeconds, once, page_of
from console.api.jobs import NewStep, StepOut
from console.api.sessions import AskedLimits, LimitsOut
from console.common import revocation
from sessions.catalog import templates as catalog
from sessions.core import slots
from sessions.core.access import Can, not_found, tenant_for
from sessions.core.errors import Invalid
from sessions.lifecycle import templates
from sessions.lifecycle.checkpoints import checkpoint_for
from sessions.models import Template
from sessions.review import jobs, template_builds

router = Router(tags=["Templates"])

LOG_POLL_SECONDS = 0.3

Maker = Annotated[str | None, Query(description="Whose template, if several members have one of that name.")]


class NewBuildStep(NewStep):
    background: bool = Field(
        False, description="Go on to the next step, and leave this running in the template."
    )


class Version(Body):
    name: str = Field(description="If you have one of this name, it is replaced once the new one is ready.")
    labels: dict[str, str] | None = None
    replaces: str | None = Field(None, description="The id of the one to replace, for a manager to choose.")
    checkpoint: str | None = Field(None, description="A checkpoint's id. Give this or `steps`.")
    wait_seconds: WaitSeconds = 30


class NewTemplate(Version):
    steps: list[NewBuildStep] | None = None
    image: str | None = None
    template: str | None = Field(None, description="A template to build on, in place of `image`.")
    runtime_class: str | None = None
    limits: AskedLimits | None = Field(
        None, description="For the build, and the sessions that start from it."
    )
    env: dict[str, str] | None = Field(None, description="Kept in the template. Not for secrets.")
    inputs: list[str] | None = Field(None, description="IDs of uploads. They stay in the template's /input.")
    credentials: list[str] | None = Field(None, description="For the build alone.")
    egress: list[str] | None = Field(None, description="For the build alone.")
    memory: bool | None = Field(None, description="False keeps the files only.")
    timeout_seconds: int | None = Field(
        None, description=f"For all steps. By default, {jobs.DEFAULT_SECONDS}."
    )


class Sharing(Body):
    shared: bool = Field(description="Whether every member of the tenant may start sessions from it.")


class TemplateSummary(Schema):
    id: UUID = Field(description="Of this version. It works wherever the name does.")
    name: str
    tenant: str
    maker: str
    labels: dict[str, str]
    shared: bool
    state: str = Field(description=", ".join(Template.State.values))
    reason: str | None = Field(description="Why it failed.")
    reason_detail: str | None
    replaces: UUID | None = Field(description="The version that serves while this is building or failed.")
    memory: bool | None = Field(description="Once ready: whether sessions get its running programs.")
    notice: str | None = Field(description="Why they get its files only.")
    size_bytes: int
    image: str
    runtime_class: str
    limits: LimitsOut
    created_at: datetime
    finished_at: datetime | None


class BuildStepOut(StepOut):
    background: bool


class TemplateOut(TemplateSummary):
    steps: list[BuildStepOut] = Field(description="With their output so far. For its maker and managers.")


class LogOut(Schema):
    lines: list[str]
    next: int = Field(description="The `offset` for the next call.")
    state: str = Field(description="The template's. Unless it is `building`, the log is complete.")
    reason_detail: str | None


def summarise(found: list[Template]) -> list[dict[str, Any]]:
    return list(map(_summarise, found, templates.why_files_only(found)))


def _summarise(template: Template, notice: str | None) -> dict[str, Any]:
    job, checkpoint = template.job, template.checkpoint
    source = checkpoint or (job and job.session)
    return (
        vars(template)
        | {name: getattr(source, name) for name in ("image", "runtime_class", "limits")}
        | {name: getattr(job, name, None) or None for name in ("reason", "reason_detail")}
        | {
            "tenant": template.tenant.slug,
            "maker": template.maker.name,
            "replaces": template.replaces_id,
            "memory": notice is None if checkpoint else None,
            "notice": notice,
            "size_bytes": checkpoint.size_bytes if checkpoint else 0,
            "finished_at": job.finished_at if job else template.created_at,
        }
    )


def _describe(request: Request, template: Template) -> dict[str, Any]:
    """Check access again: a wait can last for minutes, and the caller may have lost access during it."""
    actor = revocation.identify(request)()
    template = catalog.template_by_id(actor, template.id)
    return summarise([template])[0] | {"steps": template_builds.view_steps(template, actor)}


def _named(request: Request, name: str, tenant: str | None, **choice: Any) -> Template:
    if catalog.as_id(name) and not tenant:
        return catalog.template_by_id(request.auth, name)
    return catalog.template_for(request.auth, tenant_for(request.auth, tenant), name, **choice)


@router.post("/templates", response={201: TemplateOut}, openapi_extra=IDEMPOTENT)
def create_template(request: Request, body: NewTemplate, tenant: str | None = None) -> Status[Any]:
    """It is private to you until a manager shares it. A build that outlasts the wait is `building`."""
    actor, key, fields = request.auth, once(request, body), body.model_dump(exclude_none=True)
    place, checkpoint_id = tenant_for(actor, tenant), fields.pop("checkpoint", None)
    if (checkpoint_id is None) == (body.steps is None):
        raise Invalid("steps", "Give either `checkpoint` or `steps`.")
    if checkpoint_id is None:
        made = template_builds.build_template(place, actor=actor, once=key, **fields)
        return Status(201, _describe(request, made))
    if unused := fields.keys() - Version.model_fields.keys():
        raise Invalid(min(unused), "It is for a build from `steps`. A checkpoint is taken as it is.")
    # A repeat must find its template even if the checkpoint has gone since.
    if earlier := key.earlier(Template):
        return Status(201, _describe(request, earlier))
    if (checkpoint := checkpoint_for(actor, checkpoint_id, need=Can.CONTROL)).tenant != place:
        raise not_found("checkpoint")
    del fields["wait_seconds"]
    return Status(
        201, _describe(request, templates.create_from_checkpoint(checkpoint, actor=actor, once=key, **fields))
    )


@router.get("/templates", response=Page[TemplateSummary])
def list_templates(request: Request, paging: Query[Paging], tenant: str | None = None) -> dict[str, Any]:
    """Your own and the shared ones, newest first. A manager sees all."""
    found = catalog.templates_for(request.auth)
    if tenant:
        found = found.filter(tenant=tenant_for(request.auth, tenant))
    return page_of(found, paging, summarise, order="-created_at")


@router.get("/templates/{template_name}", response=TemplateOut)
def get_template(
    request: Request,
    template_name: str,
    wait_seconds: WaitSeconds = 0,
    maker: Maker = None,
    tenant: str | None = None,
) -> dict[str, Any]:
    """By name, its newest version."""
    template = _named(request, template_name, tenant, maker=maker)
    return _describe(request, template_builds.wait_for(template, wait_seconds))


@router.get("/templates/{template_name}/log", response=LogOut)
def read_template_log(
    request: Request,
    template_name: str,
    offset: Annotated[int, Field(ge=0, description="How many lines you have already read.")] = 0,
    wait_seconds: WaitSeconds = 0,
    maker: Maker = None,
    tenant: str | None = None,
) -> dict[str, Any]:
    """The build's log, as safe text. It waits for a new line, or for the build to end."""
    template, deadline = _named(request, template_name, tenant, maker=maker), time.monotonic() + wait_seconds
    actor = request.auth
    while not (lines := template_builds.read_log(template, offset, actor=actor)):
        if template.state != Template.State.BUILDING or time.monotonic() >= deadline or slots.client_gone():
            break
        template_builds.wait_for(template, LOG_POLL_SECONDS)
        actor = revocation.identify(request)()
        template = catalog.template_by_id(actor, template.id)
    cause = template.job.reason_detail if template.job else ""
    return {
        "lines": lines,
        "next": offset + len(lines),
        "state": template.state,
        "reason_detail": cause or None,
    }


@router.patch("/templates/{template_name}", response=TemplateOut)
def share_template(
    request: Request, template_name: str, body: Sharing, maker: Maker = None, tenant: str | None = None
) -> dict[str, Any]:
    """Managers only. Once a name has had more than one version, give the id of the one that you checked."""
    template = _named(request, template_name, tenant, maker=maker, prefer_ready=True)
    templates.share_template(
        template, body.shared, actor=request.auth, by_name=not catalog.as_id(template_name)
    )
    return _describe(request, template)


@router.delete("/templates/{template_name}", response={204: None})
def delete_template(
    request: Request, template_name: str, maker: Maker = None, tenant: str | None = None
) -> Status[None]:
    """By name, all its versions; by id, that one. It cancels a build, and leaves sessions as they are."""
    template = _named(request, template_name, tenant, maker=maker)
    templates.delete_template(template, actor=request.auth, all_versions=not catalog.as_id(template_name))
    return Status(204, None)
