"""Accounts that are tied to the identity provider: signing in, linking and unlinking."""

import hashlib
import re

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from sessions.core import access, audit, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Forbidden, Invalid
from sessions.models import Identity, User
from sessions.people import groups, identity_checks, invitations, users
from sessions.people.oidc import Profile
from sessions.people.oidc_settings import configured


def identities_for(actor: Actor) -> QuerySet[Identity]:
    access.require_operator(actor)
    return Identity.objects.select_related("user")


def _identity_of(profile: Profile) -> Identity | None:
    return identities_for(SYSTEM).filter(issuer=configured().issuer, subject=profile.subject).first()


def _no_groups() -> str:
    return (
        f"The provider did not list your groups in the claim “{configured().groups_claim}”. "
        "You may be in none, or in too many to list."
    )


def sign_in(profile: Profile, *, address: str, invitation: str = "", rename: bool = False) -> Identity:
    """Someone new needs a mapped group, or an `invitation`'s secret. `rename` lets their name be changed."""
    with transaction.atomic():
        locks.hold(locks.PEOPLE)
        identity = _identity_of(profile) or _create_account(profile, invitation, rename)
        if not (identity.user.is_active or identity.lockout):
            raise Forbidden("user_inactive", "The operator has deactivated your account.")
        _note_sign_in(identity, profile)
        if not identity.lockout:
            audit.record("signed_in", None, actor=Actor(identity.user), method="oidc", address=address)
            return identity
    # After the commit, which the lockout needs.
    raise Forbidden(
        "groups_unknown", f"{_no_groups()} Your account is locked until it does. Nothing has been deleted."
    )


def _note_sign_in(identity: Identity, profile: Profile) -> None:
    identity.generation += 1
    identity_checks.keep_refresh_token(identity, profile.refresh_token)
    identity_checks.confirm(identity, profile)


def _create_account(profile: Profile, invitation: str, rename: bool) -> Identity:
    if not (invitation or groups.best_mappings(profile.groups or frozenset())):
        cause = _no_groups() if profile.groups is None else "None of your groups has access to Stockade."
        raise Forbidden(
            "no_access",
            f"{cause} Ask a manager for an invitation. If you have an account, sign in to it and link it.",
        )
    name = re.sub(r"[^A-Za-z0-9._@+-]+", "-", profile.name).lstrip("._@+-")[: users.MAX_NAME_LENGTH]
    if rename or not name:
        suffix = hashlib.sha256(f"{configured().issuer} {profile.subject}".encode()).hexdigest()[:8]
        name = f"{name[: users.MAX_NAME_LENGTH - len(suffix) - 1] or 'user'}-{suffix}"
    try:
        user = users.create_person(name, None)
    except Invalid:
        raise Conflict("name_taken", f"There is already an account named {name}.") from None
    if invitation:
        invitations.accept(invitation, actor=Actor(user))
    return _tie(user, profile)


def _tie(user: User, profile: Profile) -> Identity:
    issuer, now = configured().issuer, timezone.now()
    audit.record(
        "identity_linked", None, actor=Actor(user), username=user.name, issuer=issuer, subject=profile.subject
    )
    return Identity.objects.create(
        user=user, issuer=issuer, subject=profile.subject, confirmed_at=now, check_at=now
    )


def may_link(user: User) -> bool:
    """The operator cannot be off-boarded, and must be able to sign in while the provider is down."""
    return bool(settings.OIDC) and not user.is_superuser and not users.is_linked(user)


@transaction.atomic
def link(profile: Profile, *, actor: Actor) -> Identity:
    """Tie the actor's own account, once they have just signed in both to it and to the provider."""
    locks.hold(locks.PEOPLE)
    user = users.person_named(actor.name)
    if user is None or not user.is_active or not may_link(user):
        raise Conflict("cannot_link", "This account is already linked, or cannot be.")
    if other := _identity_of(profile):
        raise Conflict(
            "identity_taken",
            f"That identity is linked to the account {other.user.name}. Ask the operator to unlink it.",
        )
    # One from an earlier provider.
    Identity.objects.filter(user=user).delete()
    identity = _tie(user, profile)
    _note_sign_in(identity, profile)
    return identity


@transaction.atomic
def unlink(user: User, *, actor: Actor) -> None:
    """It deactivates them too, since nothing would notice any more if they left the company."""
    users.lock_account(user)
    if not identities_for(actor).filter(user=user).delete()[0]:
        raise Conflict("not_linked", f"{user.name} is not linked to the identity provider.")
    groups.apply_groups(user, frozenset())
    users.change_user(user, actor=actor, active=False)
    audit.record("identity_unlinked", None, actor=actor, username=user.name)
