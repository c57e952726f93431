"""Whether a session may run. Asked when it is made, and afresh before every resume."""

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from sessions import catalog
from sessions.catalog import Build, Image
from sessions.errors import Forbidden
from sessions.models import Member, RevokedDigest, Session, Tenant, User

# The fields that give a session the current image and build, and why its memory goes.
Replacement = tuple[dict[str, str], dict[str, str] | None]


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
        raise Forbidden(
            "runtime_revoked", f"The operator has revoked gVisor {build.version}, and none replaces it."
        )


def replace_revoked(session: Session) -> Replacement:
    """It changes nothing unless the session's image or build was revoked."""
    own = [session.image_digest, session.runtime_build]
    revoked = RevokedDigest.objects.filter(digest__in=own).values_list("digest", flat=True)
    if not revoked:
        return {}, None
    offered = catalog.current()
    image, build = offered.image(session.image), offered.builds[0]
    require_unrevoked(image, build)
    kind = "image" if session.image_digest in revoked else "runtime"
    why = {"reason": f"{kind}_revoked", "detail": f"The operator revoked the {kind} that it was running on."}
    return {"image_digest": image.digest, "runtime_build": build.digest}, why


def no_longer_admitted(sessions: QuerySet[Session]) -> QuerySet[Session]:
    membership = Exists(Member.objects.filter(tenant=OuterRef("tenant"), user=OuterRef("owner")))
    standing = sessions.filter(tenant__active=True, owner__is_active=True)
    revoked = RevokedDigest.objects.values("digest")
    standing = standing.exclude(image_digest__in=revoked).exclude(runtime_build__in=revoked)
    admitted = standing.filter(membership) | standing.filter(owner__is_superuser=True)
    barred = ~Q(pk__in=admitted.values("pk"))
    for tenant, name, allowed in sessions.values_list(
        "tenant", "runtime_class", "tenant__runtime_classes"
    ).distinct():
        if allowed is not None and name not in allowed:
            barred |= Q(tenant=tenant, runtime_class=name)
    return sessions.filter(barred)
