"""Runtime classes and runtime builds."""

from typing import Any
from uuid import UUID

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, once, page_of
from console.api.sessions import SessionOut, describe
from sessions.catalog import available, runtime_classes
from sessions.core import access
from sessions.lifecycle import build_moves

router = Router(tags=["Images and runtime classes"])


class BuildOut(Schema):
    digest: str
    version: str
    driver: str
    revoked: bool
    current: bool = Field(description="Some node gives it to new sandboxes.")
    warning: str = Field(description="Why the operator should replace it, and how. Normally empty.")


class Move(Body):
    sessions: list[UUID] = Field(max_length=build_moves.MAX_AT_ONCE, description="Each loses its memory.")


class MoveOut(Schema):
    sessions: list[UUID] = Field(description="The sessions being moved. The others needed no move.")


class Standing(Body):
    revoked: bool


class StandingOut(Schema):
    digest: str
    revoked: bool


class RuntimeClassOut(Schema):
    name: str
    driver: str
    options: dict[str, str]
    default: bool = Field(description="Used by tenants that have no `runtime_classes`.")
    boundary: str
    isolates: bool = Field(description="False if the class is not a security boundary.")
    unavailable: str | None = Field(description="Why no session can start in it now.")
    allows_root: bool
    keeps: str = Field(description="What a suspension keeps: `snapshot` or `files`.")
    unenforced: list[str]
    gives_gpus: bool = Field(description="Whether its sessions may have `limits.gpus`.")
    overhead_mb: int = Field(
        description="Host memory reserved per session, on top of 1.125 times its memory limit."
    )


_OVERHEAD = "Null uses the driver's default."


class RuntimeClassIn(Body):
    name: str = Field(max_length=63)
    driver: str = Field(max_length=63)
    options: dict[str, str] = Field({}, max_length=20)
    allow_root: bool = True
    overhead_mb: int | None = Field(None, description=_OVERHEAD)


class RuntimeClassChange(Body):
    options: dict[str, str] = Field({}, max_length=20)
    allow_root: bool | None = None
    overhead_mb: int | None = Field(None, description=_OVERHEAD)
    force: bool = Field(False, description="Go ahead even if its sessions lose their processes.")


@router.get("/runtime-classes", response=Page[RuntimeClassOut])
def list_runtime_classes(request: Request) -> dict[str, Any]:
    """Lists the classes that the caller's tenant may use. The operator sees all of them."""
    if request.auth.is_operator:
        return {"items": available.current().runtime_classes, "next": None}
    allowed = access.tenant_for(request.auth, None).runtime_classes
    return {"items": available.current().open_to(allowed), "next": None}


@router.post("/runtime-classes", response={201: RuntimeClassOut}, openapi_extra=IDEMPOTENT)
def create_runtime_class(request: Request, body: RuntimeClassIn) -> Status[available.RuntimeClass]:
    """Operator only. A tenant may use it once its `runtime_classes` names it."""
    created = runtime_classes.create_class(**body.model_dump(), actor=request.auth, once=once(request, body))
    return Status(201, available.current().runtime_class(created.name))


@router.patch("/runtime-classes/{class_name}", response=RuntimeClassOut)
def change_runtime_class(
    request: Request, class_name: str, body: RuntimeClassChange
) -> available.RuntimeClass:
    """Operator only."""
    found = runtime_classes.class_for(request.auth, class_name)
    runtime_classes.change_class(found, **body.model_dump(exclude_unset=True), actor=request.auth)
    return available.current().runtime_class(found.name)


@router.delete("/runtime-classes/{class_name}", response={204: None})
def delete_runtime_class(request: Request, class_name: str) -> Status[None]:
    """Operator only. No session or tenant may be using it."""
    runtime_classes.delete_class(runtime_classes.class_for(request.auth, class_name), actor=request.auth)
    return Status(204, None)


@router.get("/runtime-builds", response=Page[BuildOut])
def list_runtime_builds(request: Request) -> dict[str, Any]:
    """Each driver's current build, which new sandboxes use, comes first."""
    return {"items": available.current().builds, "next": None}


@router.get("/outdated-sessions", response=Page[SessionOut])
def list_outdated_sessions(request: Request, paging: Query[Paging]) -> dict[str, Any]:
    """Operator only. Lists the sessions that would lose their memory by moving to the current build."""
    return page_of(build_moves.outdated(request.auth), paging, describe)


@router.post("/outdated-sessions/move", response={202: MoveOut})
def move_outdated_sessions(request: Request, body: Move) -> Status[dict[str, Any]]:
    """Operator only. Each session loses its memory, and next resumes on the current build."""
    return Status(
        202, {"sessions": [each.pk for each in build_moves.move(body.sessions, actor=request.auth)]}
    )


@router.patch("/runtime-builds/{digest}", response=StandingOut)
def revoke_runtime_build(request: Request, digest: str, body: Standing) -> dict[str, Any]:
    """Operator only. It has the same effect as revoking an image."""
    available.revoke("runtime_build", digest, revoked=body.revoked, actor=request.auth)
    return {"digest": digest, "revoked": body.revoked}
