"""Whether a session may run. Asked when it is made, and afresh before every resume."""

from typing import Any
from uuid import UUID

from django.db.models import BooleanField, Exists, ExpressionWrapper, OuterRef, Q
from django.utils import timezone

from runtimes.drivers import DRIVERS, with_defaults
from runtimes.guest.root_layer import PREVIOUS
from runtimes.protocol.records import Cause
from sessions.catalog import available
from sessions.catalog.available import Build, Image
from sessions.core.errors import Forbidden
from sessions.models import Member, RuntimeClass, Session, Tenant, User
from sessions.nodes import node

# The fields that give a session the current image, build and class, and why its memory goes.
Replacement = tuple[dict[str, Any], Cause | None]


def admit(tenant: Tenant, owner: User, runtime_class: str | None = None) -> None:
    """Reads the database again, since the objects may be older than a revocation."""
    found = Tenant.objects.filter(pk=tenant.pk, active=True).values_list(
        Exists(User.objects.filter(pk=owner.pk, is_active=True)),
        _membership(tenant.pk, owner.pk),
        "runtime_classes",
    )
    if not found:
        raise Forbidden("tenant_inactive", f"The tenant {tenant} has been deactivated. Ask the operator.")
    is_active, is_member, classes = found[0]
    if not is_active:
        raise Forbidden("owner_inactive", f"The session's owner, {owner.name}, has been deactivated.")
    if not (owner.is_superuser or is_member):
        raise Forbidden("owner_removed", f"The session's owner, {owner.name}, was removed from {tenant}.")
    if runtime_class:
        available.require_allowed(runtime_class, classes)


def readmit(session: Session) -> None:
    admit(session.tenant, session.owner, session.runtime_class)
    if session.expires_at and session.expires_at <= timezone.now():
        raise Forbidden("session_expired", "The session has expired.")


def require_unrevoked(image: Image, build: Build) -> None:
    if image.revoked:
        raise Forbidden(
            "image_revoked", f"The operator has revoked the image {image.name}, and there is no replacement."
        )
    if build.revoked:
        raise Forbidden(
            "runtime_revoked", f"The operator has revoked {build.title}, and there is no replacement."
        )


def replace_revoked(session: Session) -> Replacement:
    """It changes nothing unless the session's image or build was revoked, or its class was tightened."""
    revoked = {session.image_digest, session.runtime_build}.intersection(available.revoked_digests())
    if not revoked and not _is_outdated(
        session.runtime_class, session.runtime, list(RuntimeClass.objects.all())
    ):
        return {}, None
    offered = available.current()
    chosen = offered.runtime_class(session.runtime_class)
    fields, build = chosen.for_a_session(), offered.build(chosen.driver)
    # Its charge was worked out with this.
    fields["runtime"]["overhead_mb"] = session.runtime.get("overhead_mb", chosen.overhead_mb)
    image = Image(session.image, session.image_digest, 0, revoked=False)
    if session.image_digest in revoked:
        image = offered.image(session.image)
    require_unrevoked(image, build)
    kind = "image" if session.image_digest in revoked else "runtime"
    reason, detail = f"{kind}_revoked", f"The operator revoked the {kind} that it was running on."
    if kind == "image" and DRIVERS[chosen.driver].writable_root:
        detail += f" What it had written outside its own folders is in /{PREVIOUS}."
    if revoked and root_is_in_snapshot(session):
        raise Forbidden(
            f"{kind}_revoked",
            f"The operator has revoked its {kind}, and what it has installed is only in its snapshot. "
            "To keep that, have the operator reinstate it, and suspend with `memory: false`. "
            "To give it up, add `force`.",
        )
    if not revoked:
        reason, detail = "class_changed", "The operator changed its runtime class."
    return fields | {"image_digest": image.digest, "runtime_build": build.digest}, Cause(reason, detail)


def root_is_in_snapshot(session: Session) -> bool:
    """True of one that has not started afresh since it had a version 1 volume."""
    if session.kept != Session.Kept.SNAPSHOT:
        return False
    return node.status_of(session).root_is_in_memory


def _is_outdated(name: str, runtime: dict[str, Any], classes: list[RuntimeClass]) -> bool:
    """Whether a sandbox has other options than its class now, or root where the class has none."""
    for row in classes:
        if row.name == name:
            options = with_defaults(row.driver, runtime.get("options", {}))
            return options != with_defaults(row.driver, row.options) or (
                runtime.get("allow_root", True) and not row.allow_root
            )
    return False


def _membership(tenant: object, user: object) -> Exists:
    return Exists(Member.objects.filter(tenant=tenant, user=user))  # type: ignore[misc]


def no_longer_admitted(states: tuple[str, ...], only: Session | None = None) -> set[UUID]:
    """The ids of the sessions in these states that may not run as they are."""
    belongs = Q(_membership(OuterRef("tenant"), OuterRef("owner"))) | Q(owner__is_superuser=True)
    in_good_standing = ExpressionWrapper(
        belongs & Q(tenant__active=True, owner__is_active=True), BooleanField()
    )
    sessions = Session.objects.filter(Q(pk=only.pk) if only else Q(), state__in=states)
    standings = sessions.values_list(
        "pk",
        in_good_standing,
        "tenant__runtime_classes",
        "runtime_class",
        "runtime",
        "image_digest",
        "runtime_build",
    )
    revoked, classes = set(available.revoked_digests()), list(RuntimeClass.objects.all())
    return {
        key
        for key, stands, allowed, name, runtime, *digests in standings
        if not (stands and name in available.classes_open_to(allowed) and revoked.isdisjoint(digests))
        or _is_outdated(name, runtime, classes)
    }
