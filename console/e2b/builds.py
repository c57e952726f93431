"""Building a template. The SDK asks for a build's id, uploads what COPY needs, starts it, and polls."""

import re
import uuid
from typing import Any

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils import timezone
from pydantic import Field

from console.api.conventions import Request
from console.common.request_bodies import body_chunks
from console.e2b import sandboxes, templates
from console.e2b.build_steps import Instruction, Plan
from console.e2b.callers import DEFAULT_CWD, DEFAULT_USER, tenant_of, with_api_key
from console.e2b.schemas import Schema, parse, unsupported
from sessions.catalog import available
from sessions.catalog import templates as catalog
from sessions.content import uploads
from sessions.core import access
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.core.idempotency import Once
from sessions.models import Template, Tenant, TenantImage, Upload
from sessions.people import tokens
from sessions.review import template_builds

MAX_INSTRUCTIONS = 1000
BASE_IMAGES = ("e2bdev/base", "e2bdev/base:latest")

_BUILD_ID = re.compile(r"[0-9a-f]{32}-(?P<cpus>\d{1,9})-(?P<memory_mb>\d{1,9})", re.ASCII)


class NewBuild(Schema):
    name: str = ""
    alias: str = ""
    tags: list[str] = []
    cpu_count: int = Field(0, ge=0, lt=10**9)
    memory_mb: int = Field(0, alias="memoryMB", ge=0, lt=10**9)


class Recipe(Schema):
    from_image: str | None = None
    from_template: str | None = None
    steps: list[Instruction] = Field([], max_length=MAX_INSTRUCTIONS)
    start_cmd: str | None = None
    ready_cmd: str | None = None
    force: bool | None = None


@with_api_key
def request_build(request: Request) -> JsonResponse:
    """Nothing is stored yet. The id carries the limits, which the SDK does not send again."""
    body = parse(NewBuild, request.body)
    name = templates.new_name(body.name or body.alias)
    if set(body.tags) - {sandboxes.DEFAULT_TAG}:
        raise unsupported("tags of templates")
    build_id = f"{uuid.uuid4().hex}-{body.cpu_count}-{body.memory_mb}"
    names = {"templateID": name, "names": [name], "aliases": [name], "tags": body.tags}
    return JsonResponse(names | {"buildID": build_id, "public": False}, status=202)


def _template_id(actor: Actor, build_id: str) -> uuid.UUID:
    """Derived, so that a caller can neither choose an id nor learn that another's exists."""
    assert actor.user
    return uuid.uuid5(uuid.NAMESPACE_OID, f"{actor.user.pk} {actor.only_tenant_id} {build_id}")


def _archive_name(files_hash: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", files_hash):
        raise Invalid("filesHash", "It must be 64 hexadecimal digits.")
    return f"e2b-{files_hash}.tar"


def _archive(actor: Actor, files_hash: str) -> Upload | None:
    """The actor's own: the hash cannot be checked, so a colleague could have sent anything under it."""
    own = uploads.uploads_for(actor).filter(owner=actor.user, tenant=tenant_of(actor), unpacked=False)
    return own.filter(name=_archive_name(files_hash)).order_by("created_at").last()


@with_api_key
def upload_link(request: Request, name: str, files_hash: str) -> JsonResponse:
    present = _archive(request.auth, files_hash) is not None
    url = request.build_absolute_uri(f"?signature={tokens.sign(request.auth, files_hash)}")
    return JsonResponse({"present": present, "url": url}, status=201)


def upload(request: HttpRequest, name: str, files_hash: str) -> HttpResponse:
    """The SDK sends no key with this."""

    def identify() -> Actor:
        return tokens.authenticate_signature(request.GET.get("signature", ""), files_hash)

    vars(request)["auth"] = actor = tokens.count_request(identify())
    uploads.create(
        tenant_of(actor),
        _archive_name(files_hash),
        body_chunks(request, identify),
        actor=actor,
        length=int(request.headers.get("Content-Length") or 0),
        still_allowed=identify,
    )
    return HttpResponse()


def _image_for(tenant: Tenant, reference: str) -> str:
    """An image of that name, or the one that a manager imported from an address that ends so."""
    if any(reference == image.name for image in available.current().images_of(tenant)):
        return reference
    own = TenantImage.objects.filter(TenantImage.USABLE, tenant=tenant).order_by("created_at")
    # A Dockerfile usually leaves out the registry.
    if imported := own.filter(source__endswith=f"/{reference}").last():
        return imported.name
    raise Invalid(
        "fromImage",
        f"There is no image {reference[:300]!r}, and a build downloads none. "
        "A manager can import it from its registry. Or start from the base image.",
    )


def _base(actor: Actor, body: Recipe) -> tuple[dict[str, Any], dict[str, str]]:
    """The fields that choose it, and its variables."""
    tenant = tenant_of(actor)
    if body.from_template:
        fields = sandboxes.starting_point(actor, tenant, body.from_template)
        base = catalog.to_start(actor, tenant, fields["template"]) if "template" in fields else None
        return fields, base.checkpoint.env if base and base.checkpoint else {}
    if not body.from_image or body.from_image in BASE_IMAGES:
        return {}, {}
    return {"image": _image_for(tenant, body.from_image)}, {}


@with_api_key
def start_build(request: Request, name: str, build_id: str) -> HttpResponse:
    actor, body = request.auth, parse(Recipe, request.body)
    if not (requested := _BUILD_ID.fullmatch(build_id)):
        raise access.not_found("build")
    inputs: dict[str, str] = {}

    def archive_for(files_hash: str) -> str:
        if not (archive := _archive(actor, files_hash)):
            raise Invalid("steps", "The files of a COPY have not been uploaded.")
        inputs[files_hash] = str(archive.id)
        return f"/input/{archive.name}"

    base, env = _base(actor, body)
    plan = Plan(archive_for, env.get(DEFAULT_USER, "user"), env.get(DEFAULT_CWD))
    for instruction in body.steps:
        plan.add(instruction)
    plan.finish(body.start_cmd, body.ready_cmd)
    template_builds.build_template(
        tenant_of(actor),
        templates.new_name(name),
        actor=actor,
        steps=plan.steps,
        template_id=_template_id(actor, build_id),
        once=Once(actor, f"e2b build {build_id}", name),
        wait_seconds=0,
        limits={limit: int(value) for limit, value in requested.groupdict().items() if int(value)},
        env=env | {DEFAULT_USER: plan.user} | ({DEFAULT_CWD: plan.workdir} if plan.workdir else {}),
        inputs=list(inputs.values()),
        **base,
    )
    return HttpResponse(status=202)


@with_api_key
def status(request: Request, name: str, build_id: str) -> JsonResponse:
    actor, offset = request.auth, sandboxes.number(request, "logsOffset", 0)
    template = catalog.template_by_id(actor, catalog.as_id(build_id) or _template_id(actor, build_id))
    lines, now = template_builds.read_log(template, offset, actor=actor), timezone.now()
    reply: dict[str, Any] = {
        "templateID": template.name,
        "buildID": build_id,
        "status": templates.STATUSES[template.state],
        "logs": [],
        "logEntries": [{"timestamp": now, "level": "info", "message": line} for line in lines],
    }
    if template.state == Template.State.FAILED and template.job:
        reply["reason"] = {"message": template.job.reason_detail or template.job.reason}
    return JsonResponse(reply)
