"""People's accounts, which span tenants: names, passwords, and whether they are active."""

import re

from django.conf import settings
from django.contrib.auth.hashers import make_password
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import F, QuerySet
from django.utils import timezone

from sessions.core import access, audit, hooks, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Forbidden, Invalid
from sessions.models import Identity, Tenant, User
from sessions.people import managers, withdrawal

OPERATOR_NAME = "operator"
MAX_NAME_LENGTH = 63
MAX_PASSWORD_LENGTH = 256

_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._@+-]{{0,{MAX_NAME_LENGTH - 1}}}")


def people() -> QuerySet[User]:
    return User.objects.exclude(username__contains="/")


def person_named(username: str) -> User | None:
    return people().filter(username__iexact=username).first()


def people_for(actor: Actor) -> QuerySet[User]:
    access.require_operator(actor)
    return people()


def person_for(actor: Actor, username: str) -> User:
    if user := people_for(actor).filter(username__iexact=username).first():
        return user
    raise access.not_found("user")


def check_new_name(username: str) -> None:
    if not _NAME.fullmatch(username):
        raise Invalid(
            "username",
            f"Use 1 to {MAX_NAME_LENGTH} letters, digits and . _ @ + -, starting with a letter or a digit.",
        )
    # The audit trail shows names alone, so these would let a member pass for Stockade or its operator.
    if username.lower() in (SYSTEM.name, OPERATOR_NAME):
        raise Invalid("username", f"The name {username} is reserved. Choose another.", code="name_reserved")


def is_linked(user: User) -> bool:
    oidc = settings.OIDC
    return oidc is not None and Identity.objects.filter(user=user, issuer=oidc.issuer).exists()


def may_use_password(user: User) -> bool:
    """A linked person's password would be a way around the provider's own second factor."""
    return settings.PASSWORDS and not is_linked(user)


def check_new_password(password: str) -> None:
    if not settings.PASSWORDS:
        raise Invalid("password", "Passwords are turned off.", code="passwords_off")
    if len(password) > MAX_PASSWORD_LENGTH:
        raise Invalid("password", f"It may be at most {MAX_PASSWORD_LENGTH} characters long.")
    try:
        validate_password(password)
    except ValidationError as error:
        raise Invalid("password", " ".join(error.messages), code="weak_password") from None


def hash_password(password: str) -> str:
    """Check a new password and hash it. That is slow, so call it before taking a lock."""
    check_new_password(password)
    return make_password(password)


def create_person(username: str, password_hash: str | None) -> User:
    """For the transaction that also makes them a member, and records it."""
    check_new_name(username)
    locks.hold(locks.PEOPLE)
    if person_named(username):
        raise Invalid("username", f"The name {username} is taken. Choose another.", code="name_taken")
    return User.objects.create(username=username, password=password_hash or make_password(None))


def lock_account(user: User) -> None:
    """For a change that can end their access, in any of their tenants."""
    locks.hold(locks.PEOPLE, locks.person(user.pk))
    locks.hold(*map(locks.tenant, user.memberships.values_list("tenant", flat=True)))


def change_user(
    user: User, *, actor: Actor, active: bool | None = None, password: str | None = None
) -> list[Tenant]:
    """A new password or a deactivation ends their browser logins and sign-in links for good.

    Returns the tenants that are left with no manager.
    """
    # A token reaches one tenant and a password reaches them all, so no member's token may set one.
    own_password_only = actor.user == user and actor.token is None and active is None
    if not (actor.is_operator or own_password_only):
        raise Forbidden("operator_required", "Only the operator may change an account in this way.")
    if user.is_service:
        raise Invalid("password", "A service member cannot sign in, so it has no password.")
    if password is not None and is_linked(user):
        raise Invalid("password", f"{user.name} uses single sign-on, and so takes no password.")
    if active is False and user.is_superuser:
        raise Conflict("operator_needed", "The operator cannot be deactivated: nobody could undo it.")
    password_hash = None if password is None else hash_password(password)
    with transaction.atomic():
        lock_account(user)
        if password_hash:
            user.password = password_hash
            user.save(update_fields=["password"])
            user.login_links.all().delete()
            event = audit.record("password_changed", None, actor=actor, username=user.name)
            hooks.announce_authority(event)
        user.refresh_from_db(fields=["is_active"])
        if active is not None and not user.is_active:
            _end_lockout(user, actor, active)
        if active is False and user.is_active:
            return _deactivate(user, actor)
        if active and not user.is_active:
            user.is_active = True
            user.save(update_fields=["is_active"])
            audit.record("user_activated", None, actor=actor, username=user.name)
    return []


def _end_lockout(user: User, actor: Actor, active: bool) -> None:
    """The identity provider must not undo this change, either at once or when it next vouches for them."""
    identity = Identity.objects.filter(user=user)
    was_locked_out = identity.exclude(lockout="").update(lockout="", locked_at=None)
    if active:
        identity.update(confirmed_at=timezone.now())
    elif was_locked_out:
        audit.record("user_deactivated", None, actor=actor, username=user.name)


def _deactivate(user: User, actor: Actor) -> list[Tenant]:
    unmanaged = managers.step_down(user, actor=actor)
    User.objects.filter(pk=user.pk).update(is_active=False, login_generation=F("login_generation") + 1)
    user.refresh_from_db(fields=["is_active", "login_generation"])
    user.login_links.all().delete()
    withdrawal.revoke_invitations(user.invitations.all(), actor=actor)
    hooks.announce_authority(audit.record("user_deactivated", None, actor=actor, username=user.name))
    return unmanaged
