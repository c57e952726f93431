"""What a session can be made from: images, runtime classes and limits."""

from dataclasses import dataclass

from django.conf import settings

from sessions import node
from sessions.errors import Invalid

DEFAULT_IMAGE = "default"
_USUAL_LIMITS = {"cpus": 1, "memory_mb": 1024, "disk_mb": 10240, "processes": 512, "output_mb": 128}
MIN_LIMITS = {"cpus": 0.1, "memory_mb": 128, "disk_mb": 64, "processes": 16, "output_mb": 4}


@dataclass(frozen=True)
class Image:
    name: str
    digest: str
    size_bytes: int


@dataclass(frozen=True)
class RuntimeClass:
    name: str
    allows_root: bool
    keeps: str
    unenforced: list[str]


@dataclass(frozen=True)
class Catalog:
    images: list[Image]
    runtime_classes: list[RuntimeClass]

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


def current() -> Catalog:
    health = node.ask("health", patience=10)
    runtime_class = RuntimeClass(
        name=health["runtime"],
        allows_root=settings.ALLOW_ROOT,
        keeps="snapshot" if health["keeps_memory"] else "files",
        unenforced=sorted(set(MIN_LIMITS) - set(health["enforces"])),
    )
    return Catalog([Image(**image) for image in health["images"]], [runtime_class])


def default_limits() -> dict[str, float]:
    return {name: min(value, settings.MAX_LIMITS[name]) for name, value in _USUAL_LIMITS.items()}


def complete_limits(asked: dict[str, float]) -> dict[str, float]:
    for name, value in asked.items():
        least, most = MIN_LIMITS[name], settings.MAX_LIMITS[name]
        if not least <= value <= most:
            raise Invalid(f"limits.{name}", f"It must be from {least} to {most}, not {value}.")
    return default_limits() | asked
