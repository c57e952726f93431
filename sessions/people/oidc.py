"""Asking the OpenID Connect provider who someone is. Authlib speaks the protocol and checks the tokens."""

import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from runtimes.gateway import upstream
from sessions.core.errors import Unavailable
from sessions.people.oidc_settings import configured

TIMEOUT_SECONDS = 10
DISCOVERY_KEPT_SECONDS = 300
MAX_GROUPS = 10_000
MAX_SUBJECT_LENGTH = 255
# These are about one person. Any other error, such as `invalid_client`, may be the same for everyone.
_REFUSALS = ("invalid_grant", "access_denied", "interaction_required", "login_required", "consent_required")


class ProviderFailed(Unavailable):
    def __init__(self, cause: str) -> None:
        printable = "".join(filter(str.isprintable, cause))[:300]
        super().__init__("provider_failed", f"The identity provider gave no usable answer: {printable}")


class ProviderRefused(ProviderFailed):
    """It no longer accepts this code or refresh token."""


@dataclass(frozen=True)
class Profile:
    subject: str
    # Only a suggestion for a new account's name.
    name: str
    # None if the provider left them out, or had too many to list.
    groups: frozenset[str] | None
    refresh_token: str | None = field(repr=False)


@contextmanager
def _asking() -> Iterator[None]:
    from authlib.common.errors import AuthlibBaseError
    from joserfc.errors import JoseError

    try:
        yield
    except (AuthlibBaseError, JoseError) as error:
        raise (ProviderRefused if error.error in _REFUSALS else ProviderFailed)(str(error)) from None
    # Authlib raises the last five for a document of the wrong shape.
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ProviderFailed(f"{type(error).__name__}: {error}") from None


@lru_cache(maxsize=1)
def _discover(issuer: str, client_id: str, client_secret: str, _period: float) -> Any:
    # Imported late: they add 0.2 s to every start.
    from authlib.integrations.django_client import OAuth
    from requests.adapters import HTTPAdapter

    app = OAuth().register(
        "provider",
        client_id=client_id,
        client_secret=client_secret,
        issuer=issuer,
        server_metadata_url=f"{issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={"code_challenge_method": "S256", "default_timeout": TIMEOUT_SECONDS},
    )

    trust = ssl.create_default_context(cadata=upstream.trusted_certificates() or None)

    class Adapter(HTTPAdapter):
        def build_connection_pool_key_attributes(self, *arguments: Any) -> Any:
            host, _ = super().build_connection_pool_key_attributes(*arguments)
            return host, {"cert_reqs": "CERT_REQUIRED", "ssl_context": trust}

        def cert_verify(self, *_: Any) -> None:
            """`trust` verifies. This would add requests' own bundle to it, anew for each connection."""

    class Session(app.client_cls):  # type: ignore[name-defined]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            if issuer.startswith("https:"):
                self.mount("https://", Adapter())
                # The discovery document must not send a secret over plain HTTP.
                del self.adapters["http://"]

    app.client_cls = Session
    methods = app.load_server_metadata().get("token_endpoint_auth_methods_supported")
    if methods and "client_secret_basic" not in methods:
        app.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
    return app


def _app() -> Any:
    oidc = configured()
    with _asking():
        period = time.monotonic() // DISCOVERY_KEPT_SECONDS
        return _discover(oidc.issuer, oidc.client_id, oidc.client_secret, period)


def scopes() -> list[str]:
    """Some providers refuse the whole request for one scope that they do not know."""
    offered = _app().server_metadata.get("scopes_supported") or ["profile", "email"]
    usual = [scope for scope in ("profile", "email", "groups", "offline_access") if scope in offered]
    return configured().scopes.split() or ["openid", *usual]


def offers_refresh_tokens() -> bool:
    grants = _app().server_metadata.get("grant_types_supported") or []
    return "offline_access" in scopes() or ("refresh_token" in grants and not configured().scopes)


def authorization(redirect_uri: str, prompt: str | None) -> dict[str, str]:
    """The `url` for the browser, with the `state`, `nonce` and `code_verifier` that `redeem` needs."""
    app, scope = _app(), " ".join(scopes())
    with _asking():
        # `access_type` is Google's word for `offline_access`, and others ignore it.
        return app.create_authorization_url(redirect_uri, scope=scope, prompt=prompt, access_type="offline")


def redeem(code: str, *, redirect_uri: str, nonce: str, code_verifier: str) -> Profile:
    app = _app()
    with _asking():
        tokens = app.fetch_access_token(redirect_uri, code=code, code_verifier=code_verifier)
    if "id_token" not in tokens:
        raise ProviderFailed("it sent no ID token.")
    return profile_from(tokens, nonce=nonce)


def refresh(refresh_token: str) -> Mapping[str, Any]:
    """Store the reply's `refresh_token` before anything else can fail, since the old one may be spent."""
    app = _app()
    with _asking():
        return app.fetch_access_token(grant_type="refresh_token", refresh_token=refresh_token)


def profile_from(tokens: Mapping[str, Any], *, nonce: str | None = None, subject: str = "") -> Profile:
    """Give the `nonce` of a sign-in, or the `subject` whose token was refreshed."""
    app, groups_claim = _app(), configured().groups_claim
    with _asking():
        options = {"aud": {"essential": True, "value": configured().client_id}}
        claims = dict(app.parse_id_token(tokens, nonce, options) or {"sub": subject})
        is_partial = groups_claim not in claims or (nonce and "preferred_username" not in claims)
        if is_partial and app.server_metadata.get("userinfo_endpoint"):
            claims = app.userinfo(token={**tokens, "userinfo": claims}) | claims
    found = claims["sub"]
    is_valid = isinstance(found, str) and found.isprintable() and 0 < len(found) <= MAX_SUBJECT_LENGTH
    if not is_valid or subject not in ("", found):
        raise ProviderFailed("its ID token has the wrong subject.")
    address = claims.get("email") if claims.get("email_verified") is True else None
    name = str(claims.get("preferred_username") or address or "")
    return Profile(found, name, _groups_in(claims.get(groups_claim)), tokens.get("refresh_token"))


def _groups_in(claim: object) -> frozenset[str] | None:
    # Some providers give a single group as text.
    listed = [claim] if isinstance(claim, str) else claim
    if isinstance(listed, list) and len(listed) <= MAX_GROUPS and all(isinstance(g, str) for g in listed):
        return frozenset(listed)
    return None
