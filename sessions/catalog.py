"""What a session can be made from: images, runtime classes and limits."""

from dataclasses import dataclass

from django.conf import settings
from django.db import transaction

from sessions import access, audit, node
from sessions.actors import Actor
from sessions.errors import Forbidden, Invalid
from sessions.models import RevokedDigest, Session

DEFAULT_IMAGE = "default"
_USUAL_LIMITS = {"cpus": 1, "memory_mb": 1024, "disk_mb": 10240, "processes": 512, "output_mb": 128}
MIN_LIMITS = {"cpus": 0.1, "memory_mb": 128, "disk_mb": 64, "processes": 16, "output_mb": 4}


@dataclass(frozen=True)
class Image:
    name: str
    digest: str
    size_bytes: int
    revoked: bool


@dataclass(frozen=True)
class Build:
    digest: str
    version: str
    revoked: bool


@dataclass(frozen=True)
class RuntimeClass:
    name: str
    allows_root: bool
    keeps: str
    unenforced: list[str]
    # What the host is charged beside a session's memory and an eighth of it.
    overhead_mb: int


@dataclass(frozen=True)
class Catalog:
    images: list[Image]
    runtime_classes: list[RuntimeClass]
    # The one that new sandboxes get is first.
    builds: list[Build]

    def image(self, name: str | None) -> Image:
        for image in self.images:
            if (name or DEFAULT_IMAGE) in (image.name, image.digest):
                return image
        names = ", ".join(image.name for image in self.images)
        raise Invalid("image", f"There is no image {name!r}. Choose from: {names}.")

    def runtime_class(self, name: str | None) -> RuntimeClass:
        for runtime_class in self.runtime_classes:
            if name in (None, "", runtime_class.name):
                return runtime_class
        names = ", ".join(runtime_class.name for runtime_class in self.runtime_classes)
        raise Invalid("runtime_class", f"There is no runtime class {name!r}. Choose from: {names}.")


def require_allowed(name: str, allowed: list[str] | None) -> None:
    if allowed is not None and name not in allowed:
        choice = f"It may use: {', '.join(allowed)}." if allowed else "Ask the operator."
        raise Forbidden(
            "runtime_class_not_allowed", f"The tenant may not use the runtime class {name}. {choice}"
        )


def current() -> Catalog:
    health = node.ask("health", patience=10)
    runtime_class = RuntimeClass(
        name=health["runtime"],
        allows_root=settings.ALLOW_ROOT,
        keeps="snapshot" if health["keeps_memory"] else "files",
        unenforced=sorted(set(MIN_LIMITS) - set(health["enforces"])),
        overhead_mb=health["overhead_mb"],
    )
    revoked = set(RevokedDigest.objects.values_list("digest", flat=True))
    images = [Image(**image, revoked=image["digest"] in revoked) for image in health["images"]]
    builds = [Build(**build, revoked=build["digest"] in revoked) for build in health["builds"]]
    return Catalog(images, [runtime_class], builds)


def revoke(kind: str, digest: str, *, revoked: bool, actor: Actor) -> None:
    """Bar an `image` or a `runtime_build`, or let it run again. Sessions that run on it are suspended."""
    access.require_operator(actor)
    offered = current()
    known = {"image": offered.images, "runtime_build": offered.builds}[kind]
    in_use = Session.objects.filter(**{"image_digest" if kind == "image" else kind: digest})
    if digest not in [each.digest for each in known] and not in_use.exists():  # type: ignore[attr-defined]
        raise access.not_found(kind.replace("_", " "))
    with transaction.atomic():
        if revoked:
            RevokedDigest.objects.get_or_create(digest=digest)
        else:
            RevokedDigest.objects.filter(digest=digest).delete()
        audit.record(
            f"{kind}_{'revoked' if revoked else 'reinstated'}", None, actor=actor, revokes=True, digest=digest
        )


def default_limits() -> dict[str, float]:
    return {name: min(value, settings.MAX_LIMITS[name]) for name, value in _USUAL_LIMITS.items()}


def complete_limits(asked: dict[str, float]) -> dict[str, float]:
    for name, value in asked.items():
        least, most = MIN_LIMITS[name], settings.MAX_LIMITS[name]
        if not least <= value <= most:
            raise Invalid(f"limits.{name}", f"It must be from {least} to {most}, not {value}.")
    return default_limits() | asked
