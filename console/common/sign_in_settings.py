"""Reading the settings for single sign-on and passwords."""

import os
from datetime import timedelta
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from console.common import environment
from sessions.people.oidc_settings import Oidc

MAX_ISSUER_LENGTH = 500
_REQUIRED = ("ISSUER", "CLIENT_ID", "CLIENT_SECRET")


def _text(name: str) -> str:
    return os.environ.get(f"STOCKADE_OIDC_{name}", "").strip()


def _is_issuer(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    is_local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
    has_extras = parts.query or parts.fragment or parts.username or "/.well-known/" in parts.path
    is_secure = is_local or (parts.scheme == "https" and bool(parts.hostname))
    return is_secure and not has_extras and len(url) <= MAX_ISSUER_LENGTH


def _period(name: str, unit: str, default: int, *, least: int = 1) -> timedelta:
    count = environment.number(variable := f"STOCKADE_OIDC_{name}_{unit.upper()}", default, least=least)
    if count > timedelta(days=3650) / timedelta(**{unit: 1}):
        raise ImproperlyConfigured(f"{variable} may be at most ten years.")
    return timedelta(**{unit: count})


def oidc() -> Oidc | None:
    missing = [f"STOCKADE_OIDC_{name}" for name in _REQUIRED if not _text(name)]
    if len(missing) == len(_REQUIRED):
        return None
    if missing:
        raise ImproperlyConfigured(f"Single sign-on also needs {' and '.join(missing)}.")
    if not _is_issuer(_text("ISSUER")):
        raise ImproperlyConfigured(
            "STOCKADE_OIDC_ISSUER must look like https://login.example.com/realm, without /.well-known/. "
            "Only a provider on loopback may use http."
        )
    if _text("SCOPES") and "openid" not in _text("SCOPES").split():
        raise ImproperlyConfigured("STOCKADE_OIDC_SCOPES must include openid, with spaces between scopes.")
    found = Oidc(
        issuer=_text("ISSUER"),
        client_id=_text("CLIENT_ID"),
        client_secret=_text("CLIENT_SECRET"),
        scopes=_text("SCOPES"),
        groups_claim=_text("GROUPS_CLAIM") or "groups",
        check_every=_period("CHECK", "seconds", 300),
        grace=_period("GRACE", "hours", 24),
        offboard_after=_period("OFFBOARD", "days", 30, least=0),
    )
    if found.check_every >= found.grace:
        raise ImproperlyConfigured("STOCKADE_OIDC_CHECK_SECONDS must be under STOCKADE_OIDC_GRACE_HOURS.")
    return found


def passwords() -> bool:
    text = os.environ.get("STOCKADE_PASSWORDS", "").strip().lower() or "on"
    if text not in ("on", "off", "1", "0"):
        raise ImproperlyConfigured(f"STOCKADE_PASSWORDS must be on or off, not {text!r}.")
    return text in ("on", "1")
