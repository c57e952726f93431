"""One-time links through which people join a tenant."""

from datetime import timedelta

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from sessions.core import access, audit, bearer, locks
from sessions.core.actors import Actor
from sessions.core.errors import Forbidden, Invalid, NotFound, TooMany
from sessions.core.idempotency import Once, without_key
from sessions.models import Invitation, Member, Tenant
from sessions.people import members, users

LIFETIME = timedelta(days=7)
MAX_OPEN_INVITATIONS = 100
MAX_NOTE_LENGTH = 100


def invitations_for(actor: Actor, tenant: Tenant) -> QuerySet[Invitation]:
    access.require_manager(actor, tenant)
    return tenant.invitations.filter(expires_at__gt=timezone.now()).select_related("tenant", "invited_by")


def invitation_for(actor: Actor, tenant: Tenant, invitation_id: str) -> Invitation:
    if (
        found := invitations_for(actor, tenant)
        .filter(id=access.parse_id(invitation_id, "invitation"))
        .first()
    ):
        return found
    raise access.not_found("invitation")


@transaction.atomic
def invite(
    tenant: Tenant, role: str, *, actor: Actor, note: str = "", once: Once | None = None
) -> tuple[Invitation, str | None]:
    """Return the invitation and its secret, which a repeated request does not get."""
    (once := once or without_key(actor)).hold(locks.PEOPLE)
    access.require_manager(actor, tenant)
    members.check_role(role)
    if len(note) > MAX_NOTE_LENGTH:
        raise Invalid("note", f"It may be at most {MAX_NOTE_LENGTH} characters long.")
    secret, now = bearer.new_secret(), timezone.now()

    def create() -> Invitation:
        tenant.invitations.filter(expires_at__lte=now).delete()
        if tenant.invitations.count() >= MAX_OPEN_INVITATIONS:
            raise TooMany(
                "too_many_invitations",
                f"A tenant may have at most {MAX_OPEN_INVITATIONS} open invitations. Revoke one first.",
            )
        invitation = tenant.invitations.create(
            role=role,
            note=note,
            invited_by=actor.user,
            sha256=bearer.digest(secret),
            expires_at=now + LIFETIME,
        )
        audit.record("invitation_created", tenant, actor=actor, invitation=str(invitation.id), role=role)
        return invitation

    invitation, is_new = once.make(Invitation, create)
    return invitation, secret if is_new else None


@transaction.atomic
def revoke_invitation(invitation: Invitation, *, actor: Actor) -> None:
    locks.hold(locks.PEOPLE)
    access.require_manager(actor, invitation.tenant)
    _spend(invitation)
    audit.record("invitation_revoked", invitation.tenant, actor=actor, invitation=str(invitation.id))


def _gone() -> NotFound:
    return NotFound(
        "invitation_gone", "This invitation has been used, has expired or was revoked. Ask for a new one."
    )


def open_invitation(secret: str) -> Invitation:
    """The invitation behind a link. Looking does not spend it."""
    usable = Invitation.objects.filter(expires_at__gt=timezone.now(), tenant__active=True)
    if found := usable.select_related("tenant", "invited_by").filter(sha256=bearer.digest(secret)).first():
        return found
    raise _gone()


def _spend(invitation: Invitation) -> None:
    deleted, _ = Invitation.objects.filter(pk=invitation.pk).delete()
    if not deleted:
        raise _gone()


@transaction.atomic
def accept(secret: str, *, actor: Actor) -> Member:
    """Join as the person who is signed in."""
    if actor.user is None or actor.token is not None:
        raise Forbidden("sign_in_required", "Sign in to accept an invitation.")
    locks.hold(locks.PEOPLE)
    invitation = open_invitation(secret)
    _spend(invitation)
    member = members.create_membership(invitation.tenant, actor.user, invitation.role)
    audit.record(
        "invitation_accepted", member.tenant, actor=actor, invitation=str(invitation.id), role=member.role
    )
    return member


def accept_as_new_person(secret: str, username: str, password: str) -> Member:
    """Make an account and join with it. The link is the only authority, and a refusal leaves it unspent."""
    open_invitation(secret)
    users.check_new_name(username)
    password_hash = users.hash_password(password)
    with transaction.atomic():
        return accept(secret, actor=Actor(users.create_person(username, password_hash)))
