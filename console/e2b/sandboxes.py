"""The control plane: creating, forking, finding, pausing and killing sandboxes."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qsl, unquote

from django.db.models import Q, QuerySet
from django.http import HttpResponse, JsonResponse
from django.utils import timezone
from pydantic import Field

from console.api.conventions import Paging, Request, page_of
from console.e2b.callers import error_of, tenant_of, with_api_key
from console.e2b.network import Network, NewNetwork
from console.e2b.schemas import Schema, parse, unsupported
from runtimes.base.sizes import MIB
from sessions.catalog import available, templates
from sessions.core import access, validation
from sessions.core.access import Can
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Invalid, Refusal
from sessions.core.idempotency import Once
from sessions.lifecycle import lifetimes, managing, operations
from sessions.models import Lifetime, Session, Tenant
from sessions.people import tokens
from sessions.work import previews

BASE_TEMPLATE = "base"
# The default template of the code interpreter's SDK, and the image that stands in for it.
INTERPRETER_TEMPLATE, INTERPRETER_IMAGE = "code-interpreter-v1", "dev"
DEFAULT_TAG = "default"
# The SDK turns features on by this number.
ENVD_VERSION = "0.6.4"
# Without previews, `get_host` gives a name that says why it leads nowhere.
NO_DOMAIN = "use-stockade-forward.invalid"
MAX_PAGE = 100


class AutoResume(Schema):
    enabled: bool = False


class NewSandbox(Schema):
    template: str = Field(BASE_TEMPLATE, alias="templateID")
    timeout: int = 300
    metadata: dict[str, str] = {}
    env_vars: dict[str, str] = {}
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume = AutoResume()
    paused_retention_seconds: int | None = None
    allow_internet_access: bool | None = None
    network: NewNetwork = NewNetwork()
    cpu_count: int | None = None
    memory_mb: int | None = Field(None, alias="memoryMB")
    # Every call needs the access token, whatever this says.
    secure: bool | None = None


class Connection(Schema):
    timeout: int | None = None
    memory: bool = True


class Pause(Schema):
    memory: bool = True
    # No snapshot is ever taken of a sandbox whose agent does not answer.
    require_healthy_guest: bool | None = None


class Fork(Schema):
    count: int = 1
    timeout: int | None = None


class Timeout(Schema):
    timeout: int


class Retention(Schema):
    paused_retention_seconds: int | None


def _is_copy_of_files(session: Session) -> bool:
    return bool(session.parent_id and session.last_resume and not session.last_resume["memory"])


def _describe(lifetime: Lifetime) -> dict[str, Any]:
    session = lifetime.session
    template = session.template or (
        BASE_TEMPLATE if session.image == available.DEFAULT_IMAGE else session.image
    )
    return {
        "sandboxID": session.id.hex,
        "templateID": template,
        "alias": template,
        "clientID": "stockade",
        "envdVersion": ENVD_VERSION,
        "domain": previews.domain() or NO_DOMAIN,
        "startedAt": session.created_at,
        "endAt": lifetimes.deadline_of(lifetime) or datetime(9998, 1, 1, tzinfo=UTC),
        "cpuCount": math.ceil(session.cpus),
        "memoryMB": session.memory_mb,
        "diskSizeMB": session.limits["disk_mb"],
        "state": "paused" if lifetime.paused else "running",
        "metadata": lifetime.metadata | ({"stockade.kept": "files"} if _is_copy_of_files(session) else {}),
        "allowInternetAccess": session.egress != [],
        "lifecycle": {
            "onTimeout": "kill" if lifetime.then == Lifetime.Then.END else "pause",
            "autoResume": lifetime.auto_resume,
        },
        "pausedRetentionSeconds": lifetime.retention_seconds,
        "expiresAt": session.expires_at if lifetime.paused else None,
    }


def _with_access(request: Request, lifetime: Lifetime) -> dict[str, Any]:
    return _describe(lifetime) | {
        "envdAccessToken": tokens.sandbox_token_for(request.auth, lifetime),
        "trafficAccessToken": tokens.traffic_token_for(request.auth, lifetime.session),
    }


def untagged(reference: str) -> str:
    name, _, tag = reference.partition(":")
    if tag not in ("", DEFAULT_TAG):
        raise unsupported("tags of templates")
    return name


def starting_point(actor: Actor, tenant: Tenant, reference: str) -> dict[str, str]:
    """The session's field for what E2B calls a template: a template of that name, or else an image."""
    if (name := reference.removesuffix(f":{DEFAULT_TAG}")) == BASE_TEMPLATE:
        return {}
    if templates.serving(actor, tenant, name):
        return {"template": name}
    images = available.current().images_of(tenant)
    if any(name in (image.name, image.digest) for image in images):
        return {"image": name}
    if name == INTERPRETER_TEMPLATE:
        return {"image": INTERPRETER_IMAGE}
    name = untagged(name)
    with suppress(Invalid):
        # It says so if the template is still being built, or failed.
        return {"template": templates.to_start(actor, tenant, name).name}
    names = ", ".join(image.name for image in images)
    raise Invalid(
        "template",
        f"There is no image {name[:100]!r}, and you have no template of that name. Images: {names}.",
    )


def _labels(metadata: dict[str, str]) -> dict[str, str]:
    """The metadata entries that are valid labels, so that the console can search by them."""
    labels: dict[str, str] = {}
    for key, value in metadata.items():
        with suppress(Invalid):
            labels = validation.labels(labels | {key: value})
    return labels


@with_api_key
def create(request: Request) -> JsonResponse:
    body, actor = parse(NewSandbox, request.body), request.auth
    if body.auto_resume.enabled and not (body.auto_pause and body.auto_pause_memory):
        raise Invalid("autoResume", "It needs a timeout that pauses the sandbox with its memory.")
    own = {
        key.removeprefix("stockade."): value
        for key, value in body.metadata.items()
        if key.startswith("stockade.")
    }
    if unknown := set(own) - {"name", "credentials", "runtime_class", "tenant"}:
        raise unsupported(f"the metadata stockade.{min(unknown)[:100]}")
    pause_mode = Lifetime.Then.SUSPEND if body.auto_pause_memory else Lifetime.Then.KEEP_FILES
    requested = Lifetime(
        seconds=body.timeout,
        then=pause_mode if body.auto_pause else Lifetime.Then.END,
        auto_resume=body.auto_resume.enabled,
        retention_seconds=body.paused_retention_seconds,
        metadata=body.metadata,
    )
    limits = {"cpus": body.cpu_count, "memory_mb": body.memory_mb}
    tenant = tenant_of(actor, own.get("tenant"))

    def on_created(session: Session) -> None:
        if body.network.allow_public_traffic:
            previews.create_preview(session, None, actor=actor, kind=previews.Access.LINK)

    created = lifetimes.create(
        tenant,
        requested,
        actor=actor,
        on_created=on_created,
        once=Once(actor, request.headers.get("Idempotency-Key"), hashlib.sha256(request.body).hexdigest()),
        name=own.get("name"),
        runtime_class=own.get("runtime_class"),
        credentials=own.get("credentials", "").replace(",", " ").split(),
        limits={name: value for name, value in limits.items() if value is not None},
        env=body.env_vars,
        labels=_labels(body.metadata),
        egress=body.network.egress(body.allow_internet_access),
        **starting_point(actor, tenant, body.template),
    )
    return JsonResponse(_with_access(request, created), status=201)


@with_api_key
def fork(request: Request, session_id: str) -> JsonResponse:
    source, body = find(request, session_id, Can.CONTROL), parse(Fork, request.body)
    actor = request.auth
    once = Once(actor, request.headers.get("Idempotency-Key"), f"{session_id} {body.count} {body.timeout}")
    results = [
        {"error": error_of(each)} if isinstance(each, Refusal) else {"sandbox": _with_access(request, each)}
        for each in lifetimes.fork(source, actor=actor, count=body.count, seconds=body.timeout, once=once)
    ]
    return JsonResponse(results, safe=False, status=201)


def number(request: Request, name: str, default: int) -> int:
    text = request.GET.get(name, str(default))
    if not (text.isascii() and text.isdecimal() and len(text) < 16):
        raise Invalid(name, "It must be a whole number.")
    return int(text)


@with_api_key
def search(request: Request) -> JsonResponse:
    query, now = request.GET, timezone.now()
    found = lifetimes.lifetimes_for(request.auth)
    states = {state for text in query.getlist("state") for state in text.split(",")}
    if states == {"paused"}:
        found = found.filter(pauses_at__lte=now)
    elif states == {"running"}:
        found = found.exclude(pauses_at__lte=now)
    if template := query.get("template", "").replace("\0", ""):
        image = available.DEFAULT_IMAGE if template == BASE_TEMPLATE else template
        found = found.filter(Q(session__template=template) | Q(session__template="", session__image=image))
    if after := query.get("startedAfter"):
        try:
            found = found.filter(session__created_at__gte=datetime.fromisoformat(after).astimezone(UTC))
        except (ValueError, OverflowError):
            raise Invalid("startedAfter", "It must be an RFC 3339 time.") from None
    # Each part is quoted once more than the query needs.
    if wanted := {
        unquote(key): unquote(value)
        for key, value in parse_qsl(query.get("metadata", ""), keep_blank_values=True)
    }:
        pairs = found.values_list("pk", "metadata")
        found = found.filter(pk__in=[key for key, metadata in pairs if wanted.items() <= metadata.items()])
    visible = access.sessions_for(request.auth).filter(lifetime__in=found).select_related("lifetime")
    return paged(request, visible, lambda session: _describe(session.lifetime))


def paged(request: Request, rows: QuerySet[Any], describe: Callable[[Any], dict[str, Any]]) -> JsonResponse:
    query = request.GET
    paging = Paging.model_construct(
        cursor=query.get("nextToken"), limit=min(number(request, "limit", 0) or MAX_PAGE, MAX_PAGE)
    )
    page = page_of(rows, paging, order="created_at" if query.get("order") == "asc" else "-created_at")
    headers = {"X-Next-Token": page["next"]} if page["next"] else {}
    return JsonResponse(list(map(describe, page["items"])), safe=False, headers=headers)


def find(request: Request, sandbox_id: str, need: Can) -> Lifetime:
    return lifetimes.lifetime_for(request.auth, sandbox_id, need=need)


@with_api_key
def show(request: Request, session_id: str) -> JsonResponse:
    return JsonResponse(_describe(find(request, session_id, Can.WATCH)))


@with_api_key
def kill(request: Request, session_id: str) -> HttpResponse:
    operations.end_session(find(request, session_id, Can.OWN).session, actor=request.auth)
    return HttpResponse(status=204)


@with_api_key
def connect(request: Request, session_id: str) -> JsonResponse:
    lifetime, body = find(request, session_id, Can.OWN), parse(Connection, request.body)
    lifetimes.connect(lifetime, actor=request.auth, seconds=body.timeout, memory=body.memory)
    return JsonResponse(_with_access(request, lifetime))


@with_api_key
def pause(request: Request, session_id: str) -> HttpResponse:
    lifetime, body = find(request, session_id, Can.OWN), parse(Pause, request.body)
    if lifetime.paused:
        raise Conflict("already_paused", "The sandbox is paused already.")
    lifetimes.pause(lifetime, actor=request.auth, memory=body.memory)
    return HttpResponse(status=204)


@with_api_key
def set_timeout(request: Request, session_id: str) -> HttpResponse:
    lifetime = find(request, session_id, Can.OWN)
    lifetimes.require_unpaused(lifetime)
    lifetimes.set_timeout(lifetime, parse(Timeout, request.body).timeout, actor=request.auth)
    return HttpResponse(status=204)


@with_api_key
def set_retention(request: Request, session_id: str) -> HttpResponse:
    lifetime = find(request, session_id, Can.OWN)
    lifetimes.set_retention(
        lifetime, parse(Retention, request.body).paused_retention_seconds, actor=request.auth
    )
    return HttpResponse(status=204)


@with_api_key
def set_network(request: Request, session_id: str) -> HttpResponse:
    session = find(request, session_id, Can.OWN).session
    managing.change_session(session, actor=request.auth, egress=parse(Network, request.body).egress())
    return HttpResponse(status=204)


@with_api_key
def metrics(request: Request, session_id: str) -> JsonResponse:
    session = find(request, session_id, Can.WATCH).session
    start, end = number(request, "start", 0), number(request, "end", 2**40)
    return JsonResponse(
        [
            {
                "timestamp": datetime.fromtimestamp(at, UTC),
                "timestampUnix": int(at),
                "cpuCount": math.ceil(session.cpus),
                "cpuUsedPct": round(min(100, 100 * cores / session.cpus), 2),
                "memUsed": memory,
                "memTotal": session.memory_mb * MIB,
                "memCache": 0,
                "diskUsed": session.volume_bytes,
                "diskTotal": session.limits["disk_mb"] * MIB,
            }
            for at, cores, memory in lifetimes.samples(session)
            if start <= int(at) <= end
        ],
        safe=False,
    )


@with_api_key
def refuse(request: Request, what: str) -> HttpResponse:
    raise unsupported(what)
