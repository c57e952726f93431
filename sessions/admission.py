"""Whether a session may run. Asked when it is made, and afresh before every resume."""

from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from sessions.errors import Forbidden
from sessions.models import Member, Session, Tenant, User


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
    if session.expires_at and session.expires_at <= timezone.now():
        raise Forbidden("session_expired", "The session has expired.")


def no_longer_admitted(sessions: QuerySet[Session]) -> QuerySet[Session]:
    membership = Exists(Member.objects.filter(tenant=OuterRef("tenant"), user=OuterRef("owner")))
    standing = sessions.filter(tenant__active=True, owner__is_active=True)
    admitted = standing.filter(membership) | standing.filter(owner__is_superuser=True)
    return sessions.exclude(pk__in=admitted.values("pk"))
