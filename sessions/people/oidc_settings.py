"""The settings for single sign-on."""

from dataclasses import dataclass, field
from datetime import timedelta

from django.conf import settings

from sessions.core.errors import NotFound


@dataclass(frozen=True)
class Oidc:
    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    # Empty asks for the usual ones that the provider offers.
    scopes: str
    groups_claim: str
    check_every: timedelta
    grace: timedelta
    offboard_after: timedelta


def configured() -> Oidc:
    if not settings.OIDC:
        raise NotFound("sso_off", "Single sign-on is not set up.")
    return settings.OIDC
