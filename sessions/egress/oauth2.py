"""The client credentials and refresh token grants of OAuth 2 (RFC 6749, sections 4.4 and 6).

Authlib builds each request, and `fetch` sends it, so that it gets the gateway's address checks.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

from runtimes.gateway import fetch
from runtimes.protocol.leases import Denied
from sessions.core.errors import Invalid
from sessions.egress import credential_fields
from sessions.models import Credential

# For a reply without `expires_in`.
ASSUMED_LIFETIME_SECONDS = 3600
MAX_LIFETIME_SECONDS = 366 * 24 * 3600
# The keys are stored with a credential's secrets.
_AUTH_METHODS = {"basic": "client_secret_basic", "body": "client_secret_post"}
_ERROR_CODES = {
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope", "unauthorized_client"),
    *("unsupported_grant_type", "access_denied", "temporarily_unavailable", "server_error"),
}


class RenewalFailed(Exception):
    """The message is for the credential's page, and holds nothing that the server chose."""


@dataclass(frozen=True)
class Token:
    lifetime_seconds: float
    # What to store: the access token, a rotated refresh token, and how the server took the client's secret.
    secrets: dict[str, str] = field(repr=False)


def request_token(credential: Credential, secrets: dict[str, str], *, private: bool) -> Token:
    # Servers must take Basic, but some take only the body. Once one has worked, keep to it.
    styles = [secrets["client_style"]] if "client_style" in secrets else list(_AUTH_METHODS)
    for style in styles if "client_secret" in secrets else ["body"]:
        status, reply = _post(credential, secrets, style, private)
        if status == 200 and "access_token" in reply:
            return _token_from(reply, style)
        if status not in (200, 400, 401, 403) or reply.get("error") == "invalid_grant":
            break
    code = reply.get("error")
    cause = f" with {code}" if isinstance(code, str) and code in _ERROR_CODES else ""
    advice = " Enter a new refresh token." if code == "invalid_grant" else ""
    raise RenewalFailed(f"The token server answered {status}{cause}, and gave no token.{advice}")


def _post(credential: Credential, secrets: dict[str, str], style: str, private: bool) -> tuple[int, dict]:
    # Imported late: it adds 0.1 s to every start.
    from authlib.oauth2.auth import ClientAuth
    from authlib.oauth2.client import DEFAULT_HEADERS
    from authlib.oauth2.rfc6749.parameters import prepare_token_request

    refresh_token, client_secret = secrets.get("refresh_token"), secrets.get("client_secret")
    grant = "refresh_token" if refresh_token else "client_credentials"
    form = prepare_token_request(grant, scope=credential.scope, refresh_token=refresh_token)
    client = ClientAuth(
        credential.client_id, client_secret, _AUTH_METHODS[style] if client_secret else "none"
    )
    url, headers, body = client.prepare(
        "POST", credential.token_url, DEFAULT_HEADERS | {"User-Agent": "Stockade"}, form
    )
    try:
        status, text = fetch.post(url, dict(headers), body.encode(), private=private)
    except Denied as denial:
        raise RenewalFailed(str(denial)) from None
    with suppress(ValueError, RecursionError):
        if isinstance(reply := json.loads(text), dict):
            return status, reply
    return status, {}


def _token_from(reply: dict, style: str) -> Token:
    secrets = {"client_style": style}
    try:
        for name in ("access_token", "refresh_token"):
            if reply.get(name) or name == "access_token":
                secrets[name] = credential_fields.header_value(name, reply[name])
    except (Invalid, AttributeError, UnicodeError):
        raise RenewalFailed(
            "The token server returned a token that is not valid in an HTTP header."
        ) from None
    # Some servers give the number as text.
    stated = str(reply.get("expires_in"))
    lifetime = float(stated) if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", stated) else 0
    return Token(min(lifetime or ASSUMED_LIFETIME_SECONDS, MAX_LIFETIME_SECONDS), secrets)
