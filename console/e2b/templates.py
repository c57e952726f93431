"""Templates and snapshots. To E2B, a template's name is its id, and a snapshot is a template."""

import math
import uuid
from functools import partial
from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpResponse, JsonResponse

from console.api.conventions import Request
from console.e2b import sandboxes
from console.e2b.callers import tenant_of, with_api_key
from console.e2b.schemas import Schema, parse
from sessions.catalog import templates as catalog
from sessions.core import access
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.core.errors import Invalid
from sessions.lifecycle import session_templates, templates
from sessions.models import Template

# The label of a snapshot, which holds its sandbox's id.
SNAPSHOT_OF = "e2b.snapshot_of"
STATUSES = {"building": "building", "ready": "ready", "failed": "error"}


class NewSnapshot(Schema):
    name: str | None = None
    memory: bool = True


def new_name(reference: str) -> str:
    if (name := sandboxes.untagged(reference)) == sandboxes.BASE_TEMPLATE:
        raise Invalid("name", f"{name} is the name of the default image. Choose another.")
    return catalog.checked_name(name)


def _usable(request: Request) -> QuerySet[Template]:
    """Not all that a manager may see, or a harness that deletes what it lists would take members' own."""
    actor = request.auth
    return catalog.templates_for(actor).filter(Q(maker=actor.user) | Q(shared=True), tenant=tenant_of(actor))


def _find(request: Request, reference: str) -> Template:
    name = sandboxes.untagged(reference)
    found = catalog.template_for(request.auth, tenant_of(request.auth), name, prefer_ready=True)
    if not _usable(request).filter(pk=found.pk).exists():
        raise access.not_found("template")
    return found


def _snapshot(template: Template) -> dict[str, Any]:
    return {"snapshotID": template.name, "names": [template.name]}


@with_api_key
def create_snapshot(request: Request, session_id: str) -> JsonResponse:
    session = sandboxes.find(request, session_id, Can.CONTROL).session
    body = parse(NewSnapshot, request.body)
    made = session_templates.save_as_template(
        session,
        new_name(body.name or f"snapshot-{uuid.uuid4().hex}"),
        actor=request.auth,
        memory=body.memory,
        labels={SNAPSHOT_OF: session.id.hex},
    )
    return JsonResponse(_snapshot(made), status=201)


@with_api_key
def list_snapshots(request: Request) -> JsonResponse:
    found = _usable(request).filter(maker=request.auth.user, labels__has_key=SNAPSHOT_OF)
    if source := request.GET.get("sandboxID"):
        found = found.filter(checkpoint__session=access.parse_id(source, "session"))
    if name := request.GET.get("name", "").replace("\0", ""):
        found = found.filter(name=sandboxes.untagged(name))
    return sandboxes.paged(request, found, _snapshot)


def _describe(actor: Actor, template: Template) -> dict[str, Any]:
    source = template.checkpoint or (template.job and template.job.session)
    assert source
    build = {
        "buildID": template.id,
        "status": STATUSES[template.state],
        "cpuCount": math.ceil(source.limits["cpus"]),
        "memoryMB": source.limits["memory_mb"],
        "diskSizeMB": source.limits["disk_mb"],
        "envdVersion": sandboxes.ENVD_VERSION,
        "createdAt": template.created_at,
        "updatedAt": template.created_at,
    }
    sessions = access.sessions_for(actor).filter(parent__templates=template)
    return build | {
        "templateID": template.name,
        "names": [template.name],
        "aliases": [template.name],
        "public": False,
        "isDefault": False,
        "createdBy": None,
        "buildStatus": build["status"],
        "buildCount": 1,
        "spawnCount": sessions.count(),
        "lastSpawnedAt": sessions.order_by("created_at").values_list("created_at", flat=True).last(),
        **({"defaultBuild": build} if template.checkpoint else {}),
    }


@with_api_key
def list_templates(request: Request) -> JsonResponse:
    ready = _usable(request).filter(state=Template.State.READY).exclude(labels__has_key=SNAPSHOT_OF)
    return sandboxes.paged(request, ready, partial(_describe, request.auth))


@with_api_key
def show(request: Request, name: str) -> JsonResponse:
    return JsonResponse(_describe(request.auth, _find(request, name)))


@with_api_key
def exists(request: Request, name: str) -> JsonResponse:
    """Only if a sandbox can start from it: harnesses build whatever does not exist."""
    name = sandboxes.untagged(name)
    if name != sandboxes.BASE_TEMPLATE and not catalog.serving(request.auth, tenant_of(request.auth), name):
        raise access.not_found("template")
    return JsonResponse({"templateID": name, "public": False})


@with_api_key
def delete(request: Request, name: str) -> HttpResponse:
    templates.delete_template(_find(request, name), actor=request.auth, all_versions=True)
    return HttpResponse(status=204)
