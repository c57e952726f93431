"""Asking the provider again about each person, and locking out those whom it no longer vouches for.

A provider answers alike for someone who has left and for a refresh token that has merely expired. So a
refusal first deactivates the account, which a sign-in undoes, and the rest of off-boarding follows later.
"""

import logging
import time
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from sessions.core import audit, locks, vault
from sessions.core.actors import SYSTEM
from sessions.models import Identity
from sessions.people import groups, offboarding, oidc, users
from sessions.people.oidc_settings import configured

Lockout = Identity.Lockout

# Longer than a check can take. A provider revokes a rotating token that two workers present.
CLAIMED_FOR = timedelta(minutes=3)
PASS_SECONDS = 30
RETRY_AFTER = timedelta(minutes=1)

logger = logging.getLogger(__name__)


def keep_refresh_token(identity: Identity, refresh_token: str | None) -> None:
    """For a transaction. A provider that sends none means the last one to be used again."""
    if refresh_token:
        secrets = {"refresh_token": refresh_token, "client_id": configured().client_id}
        identity.sealed = vault.seal(identity, secrets)
        identity.save()


def refresh_token_of(identity: Identity) -> str | None:
    """One from another provider or client would be refused, as if everyone had left."""
    if identity.sealed and identity.issuer == configured().issuer:
        with transaction.atomic(), suppress(vault.Unreadable):
            locks.hold(locks.VAULT)
            identity.refresh_from_db(fields=["sealed"])
            secrets = vault.unseal(identity)
            if secrets["client_id"] == configured().client_id:
                return secrets["refresh_token"]
    return None


def confirm(identity: Identity, profile: oidc.Profile) -> None:
    """For a transaction, once the provider has vouched for them."""
    user, now = identity.user, timezone.now()
    identity.confirmed_at, identity.check_at, identity.failure = now, now + configured().check_every, ""
    if profile.groups is None and groups.has_group_roles(user):
        # Keeping their roles could outlast a lost group, and removing them would delete their credentials.
        _lock_out(identity, Lockout.GROUPS_UNKNOWN)
        return
    if identity.lockout:
        users.change_user(user, actor=SYSTEM, active=True)
        identity.lockout, identity.locked_at = "", None
    identity.save()
    groups.apply_groups(user, profile.groups or frozenset())


def _lock_out(identity: Identity, reason: str) -> None:
    if identity.user.is_active:
        users.change_user(identity.user, actor=SYSTEM, active=False)
    if identity.lockout != reason:
        identity.lockout, identity.locked_at = reason, timezone.now()
        audit.record("user_locked_out", None, actor=SYSTEM, username=identity.user.name, reason=reason)
    identity.save()


def _watched() -> QuerySet[Identity]:
    """All but those whom the operator has deactivated."""
    return Identity.objects.filter(Q(user__is_active=True) | ~Q(lockout="")).select_related("user")


def count_unchecked() -> int:
    """Those with a refresh token whose check failed, or is late, as when the worker lacks the settings."""
    is_late = Q(check_at__lt=timezone.now() - CLAIMED_FOR)
    return _watched().exclude(sealed="").filter(~Q(failure="") | is_late).count() if settings.OIDC else 0


def check_due() -> None:
    if not settings.OIDC:
        return
    _enforce_deadlines()
    due = _watched().exclude(lockout__in=(Lockout.REFUSED, Lockout.OFFBOARDED)).order_by("check_at")
    deadline = time.monotonic() + PASS_SECONDS
    for identity in list(due.filter(check_at__lte=timezone.now())):
        if time.monotonic() > deadline:
            break
        unclaimed = Identity.objects.filter(pk=identity.pk, check_at=identity.check_at)
        if unclaimed.update(check_at=timezone.now() + CLAIMED_FOR):
            _check(identity)


def _check(identity: Identity) -> None:
    # It is empty after a sign-in or the operator's deactivation, either of which outranks this answer.
    unchanged = _watched().filter(pk=identity.pk, generation=identity.generation)
    if not (refresh_token := refresh_token_of(identity)):
        failure = "There is no refresh token, so only a sign-in confirms them."
        unchanged.update(failure=failure, check_at=timezone.now() + configured().check_every)
        return
    try:
        tokens = oidc.refresh(refresh_token)
        with transaction.atomic():
            locks.hold(locks.PEOPLE)
            current = Identity.objects.filter(pk=identity.pk).first()
            if current and refresh_token_of(current) == refresh_token:
                keep_refresh_token(current, tokens.get("refresh_token"))
        profile = oidc.profile_from(tokens, subject=identity.subject)
        if profile.groups is None and "id_token" not in tokens and groups.has_group_roles(identity.user):
            # It may list groups only at sign-in. A lockout would then follow each one within minutes.
            raise oidc.ProviderFailed("it sent neither an ID token nor their groups.")
    except oidc.ProviderRefused:
        with transaction.atomic():
            locks.hold(locks.PEOPLE)
            if current := unchanged.first():
                current.sealed = current.failure = ""
                _lock_out(current, Lockout.REFUSED)
    except oidc.ProviderFailed as error:
        if not identity.failure:
            logger.warning("%s could not be checked. %s", identity.user.name, error.detail)
        retry_at = timezone.now() + min(RETRY_AFTER, configured().check_every)
        unchanged.update(failure=error.detail, check_at=retry_at)
    else:
        with transaction.atomic():
            locks.hold(locks.PEOPLE)
            if current := unchanged.first():
                confirm(current, profile)


def _enforce_deadlines() -> None:
    now = timezone.now()
    # Only after a check has failed, or everyone would be locked out when Stockade itself had been down.
    overdue = _watched().filter(lockout="", confirmed_at__lte=now - configured().grace).exclude(failure="")
    gone = _watched().filter(lockout=Lockout.REFUSED, locked_at__lte=now - configured().offboard_after)
    while overdue.exists():
        with transaction.atomic():
            locks.hold(locks.PEOPLE)
            if identity := overdue.first():
                _lock_out(identity, Lockout.UNCONFIRMED)
    while gone.exists():
        with transaction.atomic():
            locks.hold(locks.EVERYTHING)
            if identity := gone.first():
                offboarding.offboard(identity.user, actor=SYSTEM)
                identity.lockout = Lockout.OFFBOARDED
                identity.save()
