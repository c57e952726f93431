"""What a session can be made from: images, runtime classes and limits."""

from dataclasses import dataclass, field, replace
from typing import Any

from django.conf import settings
from django.db import transaction

from runtimes.drivers import DRIVERS, gpu_resource, with_defaults
from runtimes.images.builds import release_of
from runtimes.protocol.images import ImageBuildStatus
from runtimes.protocol.node import ImageInfo
from runtimes.protocol.specs import LIMIT_NAMES, Capabilities, Options
from sessions import models
from sessions.catalog import node_offers
from sessions.core import access, audit, hooks, sql
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden, Invalid, Unavailable
from sessions.models import Checkpoint, RevokedDigest, Session, Tenant, TenantImage
from sessions.nodes import node

DEFAULT_IMAGE = "default"
_USUAL_LIMITS = {
    "cpus": 1,
    "memory_mb": 1024,
    "disk_mb": 10240,
    "processes": 512,
    "output_mb": 128,
    "gpus": 0,
}
MIN_LIMITS = {"cpus": 0.1, "memory_mb": 128, "disk_mb": 64, "processes": 16, "output_mb": 4, "gpus": 0}


@dataclass(frozen=True)
class Image:
    name: str
    digest: str
    size_bytes: int
    revoked: bool
    # A tenant imported it.
    imported: bool = False
    # Set while it has no digest, since it is built on first use.
    build: ImageBuildStatus | None = None


@dataclass(frozen=True)
class Build:
    digest: str
    version: str
    driver: str
    revoked: bool
    # Why the operator should replace it, and how.
    warning: str = ""
    # Some node gives it to new sandboxes.
    current: bool = False

    @property
    def title(self) -> str:
        return f"{DRIVERS[self.driver].title} {self.version}"


@dataclass(frozen=True)
class RuntimeClass:
    """What the operator asked for, and what the node makes of it."""

    name: str
    driver: str
    options: Options
    default: bool
    allows_root: bool = False
    # The guest agent is root, and the operator has closed that account to sessions.
    withholds_root: bool = False
    keeps: str = ""
    unenforced: list[str] = field(default_factory=list)
    # What the host is charged beside a session's memory and an eighth of it.
    overhead_mb: int = 0
    boundary: str = ""
    isolates: bool = False
    # Why no session can start in it now.
    unavailable: str | None = None

    @property
    def gives_gpus(self) -> bool:
        return gpu_resource(self.driver, self.options) is not None

    def for_a_session(self) -> dict[str, Any]:
        if self.unavailable:
            raise Unavailable(
                "runtime_class_unavailable", f"The runtime class {self.name} cannot run. {self.unavailable}"
            )
        runtime = {
            "driver": self.driver,
            "options": self.options,
            "allow_root": self.allows_root,
            "overhead_mb": self.overhead_mb,
            "keeps_memory": self.keeps == Session.Kept.SNAPSHOT,
        }
        return {"runtime_class": self.name, "runtime": runtime, "unenforced": self.unenforced}


@dataclass(frozen=True)
class Catalog:
    images: list[Image]
    runtime_classes: list[RuntimeClass]
    # Of each driver's, those that new sandboxes get are first, and the latest first among them.
    builds: list[Build]
    unbuilt: list[Image] = field(default_factory=list)

    def images_of(self, tenant: Tenant | None) -> list[Image]:
        """The installation's come first, so that none is shadowed. The tenant's own are read afresh."""
        own = TenantImage.objects.filter(TenantImage.USABLE, tenant=tenant).order_by("name") if tenant else ()
        revoked = revoked_digests() if own else []
        return (
            self.images
            + self.unbuilt
            + [
                Image(each.name, each.digest, each.size_bytes, each.digest in revoked, imported=True)
                for each in own
            ]
        )

    def image(self, name: str | None, tenant: Tenant | None = None) -> Image:
        # The installation's own need no query.
        for whose in (None, tenant):
            for image in (images := self.images_of(whose)):
                if (name or DEFAULT_IMAGE) in (image.name, image.digest):
                    return image
        names = ", ".join(image.name for image in images)
        raise Invalid("image", f"There is no image {name!r}. Choose from: {names}.")

    def open_to(self, allowed: list[str] | None) -> list[RuntimeClass]:
        return [
            each for name in classes_open_to(allowed) for each in self.runtime_classes if each.name == name
        ]

    def build(self, driver: str) -> Build:
        for build in self.builds:
            if build.driver == driver:
                return build
        raise Unavailable("runtime_class_unavailable", f"No node has a build of {DRIVERS[driver].title}.")

    def runtime_class(self, name: str | None) -> RuntimeClass:
        for runtime_class in self.runtime_classes:
            if name in (None, "", runtime_class.name):
                return runtime_class
        names = ", ".join(runtime_class.name for runtime_class in self.runtime_classes)
        raise Invalid("runtime_class", f"There is no runtime class {name!r}. Choose from: {names}.")


def classes_open_to(allowed: list[str] | None) -> list[str]:
    """From a tenant's `runtime_classes`. Its default is first."""
    return settings.RUNTIMES[:1] if allowed is None else allowed


def require_allowed(name: str, allowed: list[str] | None) -> None:
    if name not in (names := classes_open_to(allowed)):
        choice = f"It may use: {', '.join(names)}." if names else "Ask the operator."
        raise Forbidden(
            "runtime_class_not_allowed", f"The tenant may not use the runtime class {name}. {choice}"
        )


def require_compatible(image: Image, runtime_class: RuntimeClass) -> None:
    """The guest agent loads what an image's /etc/ld.so.preload names, so whoever made the image is root."""
    if image.imported and runtime_class.withholds_root:
        raise Forbidden(
            "image_not_allowed",
            f"The runtime class {runtime_class.name} does not allow root, so it runs only the operator's "
            f"images, and not {image.name}. Choose another class or image.",
        )


def require_gpus(session: Session, gpus: int) -> None:
    if gpus and not gpu_resource(session.spec.driver, session.spec.options):
        raise Invalid(
            "limits.gpus",
            f"The runtime class {session.runtime_class} has no GPUs. "
            "Only a Kubernetes class with a `gpu_resource` has.",
        )


def revoked_digests() -> list[str]:
    return [digest for (digest,) in sql.rows("SELECT digest FROM sandboxes_revokeddigest")]


def stored_classes() -> list[models.RuntimeClass]:
    return list(sql.objects(models.RuntimeClass, "ORDER BY name"))


def defined_classes() -> dict[str, models.RuntimeClass]:
    built_in = {name: models.RuntimeClass(name=name, driver=name) for name in settings.RUNTIMES}
    return built_in | {row.name: row for row in stored_classes()}


def asked_of_nodes(defined: dict[str, models.RuntimeClass]) -> node_offers.Classes:
    return {name: (row.driver, row.options) for name, row in defined.items()}


def current() -> Catalog:
    asked = asked_of_nodes(defined := defined_classes())
    named = _installation_images()
    if len(nodes := node.known_names()) == 1:
        # An only node is asked, so that a change there shows at once.
        offer, found = node_offers.ask(nodes[0], asked)
        offers, named = [offer], named | {each.name: each for each in found.images}
    else:
        offers = node_offers.of_all_nodes(asked)
    revoked = revoked_digests()
    images = [
        Image(name, each.digest, each.size_bytes, each.digest in revoked)
        for name, each in sorted(named.items())
    ]
    classes = [
        _as_offered(row, node_offers.capabilities(offers, name, asked)) for name, row in defined.items()
    ]
    return Catalog(images, classes, _builds(offers, revoked), _unbuilt(offers, taken=set(named)))


def _installation_images() -> dict[str, ImageInfo]:
    if not settings.HAS_BUCKET:
        return {}
    rows = sql.rows("SELECT name, digest, size_bytes FROM sandboxes_imagename WHERE digest != ''")
    return {row[0]: ImageInfo(*row) for row in rows}


def _builds(offers: list[node_offers.Offer], revoked: list[str]) -> list[Build]:
    builds: dict[tuple[str, str], Build] = {}
    for driver, kept in (each for offer in offers for each in offer.builds.items()):
        for each in kept:
            if (is_current := each is kept[0]) or (driver, each.digest) not in builds:
                builds[driver, each.digest] = Build(
                    each.digest, each.version, driver, each.digest in revoked, each.warning, is_current
                )
    drivers = [driver for driver, _ in builds]

    def rank(build: Build) -> tuple[int, bool, bool, int]:
        return drivers.index(build.driver), not build.current, build.revoked, -release_of(build.version)

    return sorted(builds.values(), key=rank)


def _unbuilt(offers: list[node_offers.Offer], taken: set[str]) -> list[Image]:
    def furthest(name: str) -> ImageBuildStatus:
        return min((each.shipped[name] for each in offers if name in each.shipped), key=node_offers.urgency)

    names = {name for offer in offers for name in offer.shipped} - taken
    return [Image(name, "", 0, revoked=False, build=furthest(name)) for name in sorted(names)]


def _as_offered(row: models.RuntimeClass, can: Capabilities | str) -> RuntimeClass:
    requested = RuntimeClass(
        row.name, row.driver, with_defaults(row.driver, row.options), row.name == settings.RUNTIMES[0]
    )
    if isinstance(can, str):
        return replace(requested, unavailable=can)
    return replace(
        requested,
        allows_root=row.allow_root and can.allows_root,
        withholds_root=can.allows_root and not row.allow_root,
        keeps=Session.Kept.SNAPSHOT if can.keeps_memory else Session.Kept.FILES,
        unenforced=sorted(LIMIT_NAMES - can.enforces),
        overhead_mb=can.overhead_mb if row.overhead_mb is None else row.overhead_mb,
        boundary=can.boundary,
        isolates=can.isolates,
    )


def digests_in_use(node_name: str) -> list[str]:
    """What its store must keep. No build is in the bucket, so it keeps those of other nodes' sessions too."""
    digests: set[str] = set()
    for kept in (
        Session.objects.filter(state__in=Session.UNENDED),
        Checkpoint.objects.filter(state__in=Checkpoint.STORED),
    ):
        digests.update(kept.filter(node=node_name).values_list("image_digest", flat=True).distinct())
        digests.update(kept.values_list("runtime_build", flat=True).distinct())
    return list(digests)


def revoke(kind: str, digest: str, *, revoked: bool, actor: Actor) -> None:
    """Bar an `image` or a `runtime_build`, or let it run again. Sessions that run on it are suspended."""
    access.require_operator(actor)
    offered = current()
    known = {"image": offered.images, "runtime_build": offered.builds}[kind]
    in_use = Session.objects.filter(**{"image_digest" if kind == "image" else kind: digest})
    imported = kind == "image" and TenantImage.objects.filter(digest=digest).exists()
    if not (digest in [each.digest for each in known] or imported or in_use.exists()):  # type: ignore[attr-defined]
        raise access.not_found(kind.replace("_", " "))
    with transaction.atomic():
        if revoked:
            RevokedDigest.objects.get_or_create(digest=digest)
        else:
            RevokedDigest.objects.filter(digest=digest).delete()
        event = audit.record(
            f"{kind}_{('revoked' if revoked else 'reinstated')}", None, actor=actor, digest=digest
        )
        hooks.announce_authority(event)


def default_limits() -> dict[str, float]:
    return {name: min(value, settings.MAX_LIMITS[name]) for name, value in _USUAL_LIMITS.items()}


def complete_limits(requested: dict[str, float]) -> dict[str, float]:
    for name, value in requested.items():
        least, most = MIN_LIMITS[name], settings.MAX_LIMITS[name]
        if not least <= value <= most:
            raise Invalid(f"limits.{name}", f"It must be from {least} to {most}, not {value}.")
    return default_limits() | requested
