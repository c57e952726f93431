"""What a session can be made from."""

from typing import Any

from ninja import Router, Schema
from pydantic import Field

from console.api.conventions import Body, Page, Request
from sessions import catalog

router = Router(tags=["Images and runtime classes"])


class ImageOut(Schema):
    name: str
    digest: str
    size_bytes: int
    revoked: bool


class BuildOut(Schema):
    digest: str
    version: str
    revoked: bool


class Standing(Body):
    revoked: bool


class StandingOut(Schema):
    digest: str
    revoked: bool


class RuntimeClassOut(Schema):
    name: str
    allows_root: bool
    keeps: str = Field(description="What a suspension keeps: `snapshot` or `files`.")
    unenforced: list[str]
    overhead_mb: int = Field(
        description="What the host is charged beside a session's memory and an eighth of it."
    )


@router.get("/images", response=Page[ImageOut])
def list_images(request: Request) -> dict[str, Any]:
    return {"items": catalog.current().images, "next": None}


@router.get("/runtime-classes", response=Page[RuntimeClassOut])
def list_runtime_classes(request: Request) -> dict[str, Any]:
    return {"items": catalog.current().runtime_classes, "next": None}


@router.get("/runtime-builds", response=Page[BuildOut])
def list_runtime_builds(request: Request) -> dict[str, Any]:
    """The one that new sandboxes get is first."""
    return {"items": catalog.current().builds, "next": None}


@router.patch("/images/{digest}", response=StandingOut)
def revoke_image(request: Request, digest: str, body: Standing) -> dict[str, Any]:
    """For the operator. Its sessions are suspended, and wake from their files once an image replaces it."""
    catalog.revoke("image", digest, revoked=body.revoked, actor=request.auth)
    return {"digest": digest, "revoked": body.revoked}


@router.patch("/runtime-builds/{digest}", response=StandingOut)
def revoke_runtime_build(request: Request, digest: str, body: Standing) -> dict[str, Any]:
    """For the operator. It has the same effect as revoking an image."""
    catalog.revoke("runtime_build", digest, revoked=body.revoked, actor=request.auth)
    return {"digest": digest, "revoked": body.revoked}
