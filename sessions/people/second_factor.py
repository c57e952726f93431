"""A second factor for passwords: codes from an authenticator app (TOTP), and one-time recovery codes."""

import re
from contextlib import AbstractContextManager
from urllib.parse import urlsplit

import pyotp
from django.conf import settings
from django.db import transaction
from django.db.models import F
from django.utils.crypto import get_random_string
from pyotp.exceptions import OTPVerificationError

from sessions.core import access, audit, bearer, hooks, locks, vault
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Forbidden, Invalid
from sessions.models import SecondFactor, User
from sessions.people import signin

RECOVERY_CODES = 10
# Either way, for a phone whose clock is a little off and a person who types slowly.
DRIFT_STEPS = 1

# Without the characters that look alike. Twenty of them hold 99 bits, so a fast hash will do.
_RECOVERY_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"


def factor_of(user: User) -> SecondFactor | None:
    return SecondFactor.objects.filter(user=user).first()


def provisioning_uri(user: User, seed: str) -> str:
    """What an app reads from the QR code. The host tells two installations apart."""
    host = str(urlsplit(settings.PUBLIC_URL).hostname).replace(":", "-")
    return pyotp.TOTP(seed).provisioning_uri(f"{user.name}@{host}", issuer_name="Stockade")


def add_factor(seed: str, code: str, password: str, *, actor: Actor) -> list[str]:
    """Return the recovery codes, which cannot be read again. Ends the person's browser logins."""
    user = _person(actor)
    signin.confirm_password(user, password)
    if (step := _step_of(seed, _typed(code))) is None:
        raise Invalid("code", "That is not the app's code. Check that the phone's clock is right.")
    with transaction.atomic():
        locks.hold(locks.person(user.pk))
        if factor_of(user):
            raise Conflict("second_factor_exists", "You already have a second factor. Remove it first.")
        factor = SecondFactor(user=user, last_step=step)
        factor.sealed = vault.seal(factor, {"seed": seed})
        codes = _save_with_new_codes(factor)
        _end_logins("second_factor_added", user, actor)
    return codes


def renew_recovery_codes(code: str, *, actor: Actor) -> list[str]:
    user = _person(actor)
    with _throttled(user), transaction.atomic():
        codes = _save_with_new_codes(_spend(user, code))
        audit.record("recovery_codes_renewed", None, actor=actor, username=user.name)
    return codes


def remove_factor(code: str, *, actor: Actor) -> None:
    user = _person(actor)
    with _throttled(user), transaction.atomic():
        _spend(user, code).delete()
        _end_logins("second_factor_removed", user, actor)


@transaction.atomic
def reset_factor(user: User, *, actor: Actor) -> None:
    """The operator's remedy for a lost phone."""
    access.require_operator(actor)
    # Or whoever found the operator's browser open could take the factor off with one click.
    if actor.user == user:
        raise Forbidden("code_required", "Remove your own on the Account page, or run stockade reset-factor.")
    locks.hold(locks.person(user.pk))
    if not SecondFactor.objects.filter(user=user).delete()[0]:
        raise _no_factor(user)
    _end_logins("second_factor_reset", user, actor)


def confirm_code(user: User, code: str) -> None:
    with _throttled(user), transaction.atomic():
        _spend(user, code)


def sign_in_with_code(challenge: str, code: str, *, address: str) -> User:
    """`challenge` is from the CodeRequired that the right password raised."""
    user = signin.person_challenged(challenge)
    try:
        with _throttled(user), transaction.atomic():
            _spend(user, code)
            audit.record("signed_in", None, actor=Actor(user), method="password and code", address=address)
    except Invalid:
        audit.record("sign_in_failed", None, actor=SYSTEM, username=user.name, address=address, reason="code")
        raise
    return user


def _person(actor: Actor) -> User:
    if actor.user is None or actor.token is not None:
        raise Forbidden("sign_in_required", "Sign in to change your second factor.")
    return actor.user


def _no_factor(user: User) -> Conflict:
    return Conflict("no_second_factor", f"{user.name} has no second factor.")


def _throttled(user: User) -> AbstractContextManager[None]:
    """One allowance for all addresses: only someone who has the password or a login can use it up."""
    return signin.attempt({f"code {user.pk}": signin.MAX_FAILURES_BY_ONE_CALLER}, wrong="codes")


def _typed(code: str) -> str:
    return re.sub(r"[\s-]", "", code).lower()


def _step_of(seed: str, typed: str) -> int | None:
    try:
        return pyotp.TOTP(seed).verify_and_get_timecode(typed, valid_window=DRIFT_STEPS)
    except OTPVerificationError:
        return None


def _spend(user: User, code: str) -> SecondFactor:
    """Call it in a transaction. The lock keeps two requests from both using one code."""
    locks.hold(locks.person(user.pk))
    if (factor := factor_of(user)) is None:
        raise _no_factor(user)
    typed = _typed(code)
    # Tried first, since these must work when the vault's key is lost.
    if (digest := bearer.digest(typed)) in factor.recovery_hashes:
        factor.recovery_hashes.remove(digest)
        left = len(factor.recovery_hashes)
        audit.record("recovery_code_used", None, actor=Actor(user), username=user.name, left=left)
    elif (step := _step_of(vault.unseal(factor)["seed"], typed)) is None:
        raise Invalid("code", "That is neither the app's code nor an unused recovery code.")
    elif step <= factor.last_step:
        raise Invalid("code", "That code has been used. Wait for the app's next one.")
    else:
        factor.last_step = step
    factor.save(update_fields=["last_step", "recovery_hashes"])
    return factor


def _save_with_new_codes(factor: SecondFactor) -> list[str]:
    codes = [
        "-".join(get_random_string(5, _RECOVERY_ALPHABET) for _ in range(4)) for _ in range(RECOVERY_CODES)
    ]
    factor.recovery_hashes = [bearer.digest(_typed(code)) for code in codes]
    factor.save()
    return codes


def _end_logins(kind: str, user: User, actor: Actor) -> None:
    User.objects.filter(pk=user.pk).update(login_generation=F("login_generation") + 1)
    user.refresh_from_db(fields=["login_generation"])
    user.login_links.all().delete()
    hooks.announce_authority(audit.record(kind, None, actor=actor, username=user.name))
