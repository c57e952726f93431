"""Whether a session may run. Asked when it is made, and afresh before every resume."""

from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from sessions import catalog
from sessions.catalog import Build, Image
from sessions.errors import Forbidden
from sessions.models import Member, RevokedDigest, RuntimeClass, Session, Tenant, User

# The fields that give a session the current image, build and class, and why its memory goes.
Replacement = tuple[dict[str, Any], dict[str, str] | None]


def admit(tenant: Tenant, owner: User) -> None:
    """Reads the database again, since the objects may be older than a revocation."""
    if not Tenant.objects.filter(pk=tenant.pk, active=True).exists():
        raise Forbidden("tenant_inactive", f"The tenant {tenant} has been deactivated. Ask the operator.")
    if not User.objects.filter(pk=owner.pk, is_active=True).exists():
        raise Forbidden("owner_inactive", f"The session's owner, {owner.name}, has been deactivated.")
    if not owner.is_superuser and not Member.objects.filter(tenant=tenant, user=owner).exists():
        raise Forbidden("owner_removed", f"The session's owner, {owner.name}, was removed from {tenant}.")


def readmit(session: Session) -> None:
    admit(session.tenant, session.owner)
    allowed = Tenant.objects.values_list("runtime_classes", flat=True).get(pk=session.tenant_id)
    catalog.require_allowed(session.runtime_class, allowed)
    if session.expires_at and session.expires_at <= timezone.now():
        raise Forbidden("session_expired", "The session has expired.")


def require_unrevoked(image: Image, build: Build) -> None:
    if image.revoked:
        raise Forbidden(
            "image_revoked", f"The operator has revoked the image {image.name}, and none replaces it."
        )
    if build.revoked:
        raise Forbidden("runtime_revoked", f"The operator has revoked {build.title}, and none replaces it.")


def replace_revoked(session: Session) -> Replacement:
    """It changes nothing unless the session's image or build was revoked, or its class was tightened."""
    own = [session.image_digest, session.runtime_build]
    revoked = RevokedDigest.objects.filter(digest__in=own).values_list("digest", flat=True)
    if not revoked and not _outdated(Session.objects.filter(pk=session.pk)).exists():
        return {}, None
    offered = catalog.current()
    chosen = offered.runtime_class(session.runtime_class)
    fields, build = chosen.for_a_session(), offered.build(chosen.driver)
    # Its room was worked out with this.
    fields["runtime"]["overhead_mb"] = session.runtime.get("overhead_mb", chosen.overhead_mb)
    image = Image(session.image, session.image_digest, 0, revoked=False)
    if session.image_digest in revoked:
        image = offered.image(session.image)
    require_unrevoked(image, build)
    kind = "image" if session.image_digest in revoked else "runtime"
    why = {"reason": f"{kind}_revoked", "detail": f"The operator revoked the {kind} that it was running on."}
    if not revoked:
        why = {"reason": "class_changed", "detail": "The operator changed its runtime class."}
    return fields | {"image_digest": image.digest, "runtime_build": build.digest}, why


def _outdated(sessions: QuerySet[Session]) -> QuerySet[Session]:
    """Those whose sandbox has other options than its class now, or root where the class has none."""
    found = Q(pk__in=[])
    for row in RuntimeClass.objects.all():
        differs = Q(pk__in=[]) if row.allow_root else Q(runtime__allow_root=True)
        for name, value in row.options.items():
            differs |= ~Q(**{f"runtime__options__{name}": value})
        found |= Q(runtime_class=row.name) & differs
    return sessions.filter(found)


def no_longer_admitted(sessions: QuerySet[Session]) -> QuerySet[Session]:
    membership = Exists(Member.objects.filter(tenant=OuterRef("tenant"), user=OuterRef("owner")))
    standing = sessions.filter(tenant__active=True, owner__is_active=True)
    revoked = RevokedDigest.objects.values("digest")
    standing = standing.exclude(image_digest__in=revoked).exclude(runtime_build__in=revoked)
    admitted = standing.filter(membership) | standing.filter(owner__is_superuser=True)
    barred = ~Q(pk__in=admitted.values("pk")) | Q(pk__in=_outdated(sessions).values("pk"))
    for tenant, name, allowed in sessions.values_list(
        "tenant", "runtime_class", "tenant__runtime_classes"
    ).distinct():
        if name not in catalog.classes_open_to(allowed):
            barred |= Q(tenant=tenant, runtime_class=name)
    return sessions.filter(barred)
