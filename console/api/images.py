"""The installation's images, and those that tenants import."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from ninja import Query, Router, Schema, Status
from pydantic import Field

from console.api.catalog import Standing, StandingOut
from console.api.conventions import IDEMPOTENT, Body, Page, Paging, Request, WaitSeconds, once, page_of
from sessions.catalog import available, tenant_images
from sessions.core import access
from sessions.lifecycle import image_imports
from sessions.models import TenantImage

router = Router(tags=["Images and runtime classes"])


class NewImage(Body):
    name: str = Field(description="It replaces the tenant's image of this name, once it is ready.")
    source: str = Field(description="`docker://HOST/NAME:TAG` or `docker://HOST/NAME@sha256:...`")
    credential: str | None = Field(None, description="Its `username` and secret are the registry's login.")
    wait_seconds: WaitSeconds = 0


class ProgressOut(Schema):
    stage: str = Field(
        description="`downloading`, `waiting`, `unpacking` or `storing`. For a build, its step in words."
    )
    downloaded_bytes: int
    download_bytes: int


class ImportErrorOut(Schema):
    code: str
    detail: str
    host: str | None = Field(description="The `host:port` that a rule, or the credential, must allow.")


class ImageOut(Schema):
    name: str
    digest: str = Field(description="Empty unless it is ready.")
    size_bytes: int
    revoked: bool
    state: Literal["unbuilt", "building", "importing", "ready", "failed"] = "ready"
    id: UUID | None = Field(None, description="Null for the installation's images.")
    tenant: str | None = None
    source: str | None = None
    manifest_digest: str | None = Field(None, description="The registry's digest of what was imported.")
    progress: ProgressOut | None = None
    error: ImportErrorOut | None = None
    created_by: str | None = None
    created_at: datetime | None = None


def _describe(images: list[TenantImage]) -> list[dict[str, Any]]:
    revoked = available.revoked_digests()
    return [
        vars(image)
        | {
            "tenant": str(image.tenant),
            "digest": image.digest if image.state == TenantImage.State.READY else "",
            "revoked": image.digest in revoked,
            "manifest_digest": image.manifest_digest or None,
            "progress": image if image.state == TenantImage.State.IMPORTING else None,
            "error": image.error if image.state == TenantImage.State.FAILED else None,
            "created_by": image.maker and image.maker.name,
        }
        for image in images
    ]


def _describe_shared(image: available.Image) -> dict[str, Any]:
    if image.build is None:
        return vars(image)
    if cause := image.build.error:
        return vars(image) | {
            "state": "failed",
            "error": {"code": "build_failed", "detail": cause, "host": None},
        }
    if stage := image.build.stage:
        progress = {"stage": stage, "downloaded_bytes": 0, "download_bytes": 0}
        return vars(image) | {"state": "building", "progress": progress}
    return vars(image) | {"state": "unbuilt"}


@router.get("/images", response=Page[ImageOut])
def list_images(request: Request, paging: Query[Paging], tenant: str | None = None) -> dict[str, Any]:
    """The first page begins with all of the installation's images. Those of your tenants follow.

    One of the installation's that is `unbuilt` or `failed` is built when a session asks for it.
    """
    page = page_of(tenant_images.images_for(request.auth, tenant), paging, _describe)
    shared = [] if paging.cursor else available.current().images_of(None)
    return page | {"items": [*map(_describe_shared, shared), *page["items"]]}


@router.post("/images", response={201: ImageOut}, openapi_extra=IDEMPOTENT)
def import_image(request: Request, body: NewImage, tenant: str | None = None) -> Status[Any]:
    """Managers only. Imports an image for this tenant alone, through its egress rules."""
    found = access.tenant_for(request.auth, tenant, manage=True)
    fields = body.model_dump(exclude={"wait_seconds"})
    image = image_imports.import_image(found, actor=request.auth, once=once(request, body), **fields)
    return Status(201, _describe([image_imports.wait_for(image, body.wait_seconds)])[0])


@router.get("/images/{image}", response=ImageOut)
def get_image(
    request: Request, image: str, tenant: str | None = None, wait_seconds: WaitSeconds = 0
) -> dict[str, Any]:
    """A tenant's image, by id, name or digest. A name gives its latest import."""
    found = tenant_images.imports_for(request.auth, image, tenant)[0]
    return _describe([image_imports.wait_for(found, wait_seconds)])[0]


@router.delete("/images/{image}", response={204: None})
def delete_image(request: Request, image: str, tenant: str | None = None) -> Status[None]:
    """Managers only. By id, name or digest. It stops an import, and harms no session or checkpoint."""
    for found in tenant_images.imports_for(request.auth, image, tenant):
        image_imports.delete_image(found, actor=request.auth)
    return Status(204, None)


@router.patch("/images/{image}", response=StandingOut)
def revoke_image(request: Request, image: str, body: Standing) -> dict[str, Any]:
    """Operator only, by digest. Suspends its sessions. Once it is replaced, they resume with files only."""
    available.revoke("image", image, revoked=body.revoked, actor=request.auth)
    return {"digest": image, "revoked": body.revoked}
