"""Tells every template how people sign in here."""

from typing import Any

from django.conf import settings
from django.http import HttpRequest


def context(request: HttpRequest) -> dict[str, Any]:
    oidc = settings.OIDC and {"issuer": settings.OIDC.issuer, "groups_claim": settings.OIDC.groups_claim}
    return {"sign_in": {"oidc": oidc, "passwords": settings.PASSWORDS}}
