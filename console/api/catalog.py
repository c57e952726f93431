"""What a session can be made from."""

from typing import Any

from ninja import Router, Schema
from pydantic import Field

from console.api.conventions import Page, Request
from sessions import catalog

router = Router(tags=["Images and runtime classes"])


class ImageOut(Schema):
    name: str
    digest: str
    size_bytes: int


class RuntimeClassOut(Schema):
    name: str
    allows_root: bool
    keeps: str = Field(description="What a suspension keeps: `snapshot` or `files`.")
    unenforced: list[str]


@router.get("/images", response=Page[ImageOut])
def list_images(request: Request) -> dict[str, Any]:
    return {"items": catalog.current().images, "next": None}


@router.get("/runtime-classes", response=Page[RuntimeClassOut])
def list_runtime_classes(request: Request) -> dict[str, Any]:
    return {"items": catalog.current().runtime_classes, "next": None}
