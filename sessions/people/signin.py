"""Signing people in, by a one-time link or by a throttled password."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from django.conf import settings
from django.contrib.auth.hashers import make_password
from django.core import signing
from django.db import transaction
from django.utils import timezone
from django.utils.crypto import salted_hmac

from sessions.core import audit, bearer, hooks, locks
from sessions.core.actors import SYSTEM, Actor
from sessions.core.errors import Conflict, Invalid, NotFound, TooMany, Unauthenticated
from sessions.models import LoginLink, PasswordAttempt, SecondFactor, User
from sessions.people import bootstrap, users

LINK_LIFETIME = timedelta(hours=1)
MAX_LINKS = 20
CHALLENGE_LIFETIME = timedelta(minutes=5)

THROTTLE_WINDOW = timedelta(minutes=15)
MAX_FAILURES_BY_ONE_CALLER = 5
MAX_FAILURES_BY_ADDRESS = 30
# Well above one caller's allowance, so that a stranger at one address cannot use it up.
MAX_FAILURES_BY_NAME = 50


class CodeRequired(Unauthenticated):
    """The password was right. `challenge` proves that to `second_factor.sign_in_with_code`."""

    def __init__(self, user: User) -> None:
        super().__init__("code_required", "This account also needs a code from its authenticator app.")
        self.challenge = signing.dumps([user.pk, user.get_session_auth_hash()], salt="code challenge")


@transaction.atomic
def issue_login_link(username: str) -> str:
    """Return the secret for /login/link/<secret>. Being able to open the database is the authority."""
    bootstrap.ensure_first_run()
    user = users.person_named(username)
    if user is None:
        raise NotFound("not_found", f"There is no user named {username}. Service members cannot sign in.")
    if not user.is_active:
        raise Conflict("user_inactive", f"{user.name} is deactivated. Activate them first.")
    locks.hold(locks.person(user.pk))
    secret = bearer.new_secret()
    user.login_links.create(sha256=bearer.digest(secret), expires_at=timezone.now() + LINK_LIFETIME)
    surplus = list(user.login_links.order_by("-id").values_list("id", flat=True)[MAX_LINKS:])
    LoginLink.objects.filter(id__in=surplus).delete()
    audit.record("login_link_issued", None, actor=SYSTEM, username=user.name)
    return secret


@transaction.atomic
def sign_in_with_link(secret: str, *, address: str) -> User:
    usable = LoginLink.objects.filter(
        sha256=bearer.digest(secret), expires_at__gt=timezone.now(), user__is_active=True
    )
    link = usable.select_related("user").first()
    if link is None or not usable.delete()[0]:
        raise Unauthenticated("link_gone", "This sign-in link has been used or has expired.")
    audit.record("signed_in", None, actor=Actor(link.user), method="link", address=address)
    return link.user


@contextmanager
def attempt(allowances: dict[str, int], *, wrong: str = "passwords") -> Iterator[None]:
    """Count a try against each allowance, and take it back if the block succeeds.

    It is counted first, or parallel guesses would all pass before any had failed. One that is turned away
    is not counted, so trying again never lengthens the wait.
    """
    limits = {
        salted_hmac("password attempt", key, algorithm="sha256").hexdigest(): limit
        for key, limit in allowances.items()
    }
    window_start = timezone.now() - THROTTLE_WINDOW
    PasswordAttempt.objects.filter(at__lte=window_start).delete()
    with transaction.atomic():
        locks.hold(*map(locks.named, limits))
        blocking = [
            earlier.at
            for key, limit in limits.items()
            for earlier in PasswordAttempt.objects.filter(allowance=key).order_by("-at")[limit - 1 : limit]
        ]
        if blocking:
            seconds = math.ceil((max(blocking) - window_start).total_seconds())
            raise TooMany(
                "too_many_attempts",
                f"Too many wrong {wrong}. Try again in {math.ceil(seconds / 60)} min, "
                "or ask the operator for a sign-in link.",
                retry_after_seconds=seconds,
            )
        counted = [PasswordAttempt.objects.create(allowance=key).pk for key in limits]
    yield
    PasswordAttempt.objects.filter(pk__in=counted).delete()


def sign_in_with_password(username: str, password: str, *, address: str, browser: str | None = None) -> User:
    """`browser` identifies one in which this same person has signed in before.

    It has an allowance of its own, so that no amount of guessing by strangers locks the person out of it.
    """
    if not settings.PASSWORDS:
        raise Unauthenticated("passwords_off", "Passwords are turned off.")
    name = username.lower()
    allowances = {
        f"caller {address} {name}": MAX_FAILURES_BY_ONE_CALLER,
        f"address {address}": MAX_FAILURES_BY_ADDRESS,
        f"name {name}": MAX_FAILURES_BY_NAME,
    }
    with attempt({f"browser {browser}": MAX_FAILURES_BY_ONE_CALLER} if browser else allowances):
        user = users.person_named(username)
        if user is None or not user.has_usable_password():
            # Answering sooner would tell a stranger which names exist.
            make_password(password)
        if not (user and user.has_usable_password() and user.check_password(password) and user.is_active):
            if user:
                audit.record("sign_in_failed", None, actor=SYSTEM, username=user.name, address=address)
            raise Unauthenticated("wrong_password", "That name and password do not match an active account.")
    if not users.may_use_password(user):
        raise Unauthenticated("sso_required", "This account uses single sign-on, and takes no password.")
    if SecondFactor.objects.filter(user=user).exists():
        raise CodeRequired(user)
    audit.record("signed_in", None, actor=Actor(user), method="password", address=address)
    return user


def person_challenged(challenge: str) -> User:
    """Whatever ends a person's logins, such as a new password, ends their challenges too."""
    with suppress(signing.BadSignature):
        pk, auth_hash = signing.loads(challenge, salt="code challenge", max_age=CHALLENGE_LIFETIME)
        user = User.objects.filter(pk=pk, is_active=True).first()
        if user and user.get_session_auth_hash() == auth_hash and users.may_use_password(user):
            return user
    raise Unauthenticated("challenge_gone", "This sign-in has expired. Enter your password again.")


def confirm_password(user: User, password: str) -> None:
    """Make someone who is signed in prove that it is still them at the keyboard."""
    with attempt({f"confirm {user.pk}": MAX_FAILURES_BY_ONE_CALLER}):
        if not user.check_password(password):
            raise Invalid("current_password", "That is not your current password.")


@transaction.atomic
def record_sign_out(*, actor: Actor) -> None:
    """Call it once the browser's session is deleted, so that the streams checked again find it gone."""
    event = audit.record("signed_out", None, actor=actor)
    hooks.announce_authority(event)
