"""The client credentials and refresh token grants of OAuth 2 (RFC 6749, sections 4.4 and 6)."""

from typing import Any

from sessions.core.errors import Invalid
from sessions.egress.credential_fields import header_value, https_url, matching, optional
from sessions.egress.kinds import private_keys, tokens
from sessions.egress.kinds.base import Kind
from sessions.egress.kinds.jwt import ASSERTION_SECONDS
from sessions.models import Credential

# The values of `client_auth` that send the client's secret. The one that worked is stored as `client_style`.
_SECRET_STYLES = {"basic": "client_secret_basic", "body": "client_secret_post"}
_KEY_STYLE = "private_key_jwt"
# No standard names it. These are the names in use.
_REFRESH_LIFETIMES = ("refresh_token_expires_in", "refresh_expires_in", "x_refresh_token_expires_in")


class OAuth2(Kind):
    options = {
        "token_url": https_url,
        "client_id": header_value,
        "client_auth": optional(
            matching("basic|body|private_key_jwt", "Choose basic, body or private_key_jwt.")
        ),
        **dict.fromkeys(("scope", "audience", "resource", "key_id"), optional(header_value)),
    }
    secrets = {
        "client_secret": header_value,
        "refresh_token": header_value,
        "private_key": private_keys.private_key,
    }
    required_options = ("token_url", "client_id")
    destinations = ("hosts", "token_url")

    def require_secrets(self, options: dict[str, Any], secrets: dict[str, str], because: str = "") -> None:
        if style := options.get("client_auth"):
            if (name := "private_key" if style == _KEY_STYLE else "client_secret") not in secrets:
                raise Invalid(name, f"With client_auth {style}, it is required{because}.")
        elif "private_key" in secrets and "client_secret" not in secrets:
            raise Invalid("client_auth", f"It must be {_KEY_STYLE}, for the private key to be used.")
        # A public client has a refresh token and no secret of its own.
        elif not {"client_secret", "refresh_token"} & secrets.keys():
            raise Invalid("client_secret", f"It, or a refresh token, is required{because}.")

    def request_token(self, credential: Credential, secrets: dict[str, str]) -> tokens.Token:
        refreshing = "refresh_token" in secrets
        # Servers must take Basic, but some take only the body. Once one has worked, keep to it.
        known = credential.options.get("client_auth") or secrets.get("client_style")
        for style in [known] if known else _SECRET_STYLES if "client_secret" in secrets else ["body"]:
            status, reply = _post(credential, secrets, style)
            if status == 200 and "access_token" in reply:
                return _token_from(reply, style, refreshing)
            if status not in (200, 400, 401, 403) or reply.get("error") in tokens.BAD_GRANT_CODES:
                break
        advice = "Enter a new refresh token." if refreshing else "Check the client's ID and secret."
        raise tokens.oauth_failure(status, reply, grant_advice=advice, refreshing=refreshing)


def _post(credential: Credential, secrets: dict[str, str], style: str) -> tuple[int, dict[str, Any]]:
    # Imported late: it adds 0.1 s to every start.
    from authlib.oauth2.auth import ClientAuth
    from authlib.oauth2.rfc6749.parameters import prepare_token_request
    from authlib.oauth2.rfc7523 import PrivateKeyJWT

    options, refresh_token = credential.options, secrets.get("refresh_token")
    form = prepare_token_request(
        "refresh_token" if refresh_token else "client_credentials",
        refresh_token=refresh_token,
        **{name: options.get(name) for name in ("scope", "audience", "resource")},
    )
    if style == _KEY_STYLE:
        secret: str | None = secrets["private_key"]
        header = private_keys.header_for(secrets["private_key"], options.get("key_id"))
        method: Any = PrivateKeyJWT(headers=header, alg=header["alg"], expires_in=ASSERTION_SECONDS)
    else:
        secret = secrets.get("client_secret")
        method = _SECRET_STYLES[style] if secret else "none"
    client = ClientAuth(options["client_id"], secret, method)
    url, headers, body = client.prepare("POST", options["token_url"], dict(tokens.FORM), form)
    status, text = tokens.post(credential, url, dict(headers), body)
    return status, tokens.json_object(text)


def _token_from(reply: dict[str, Any], style: str, refreshing: bool) -> tokens.Token:
    secrets = {"access_token": tokens.sendable(reply["access_token"])}
    if style in _SECRET_STYLES:
        secrets["client_style"] = style
    # One that comes with the client credentials grant could expire, and the client's own secret does not.
    if refreshing and reply.get("refresh_token"):
        secrets["refresh_token"] = tokens.sendable(reply["refresh_token"])
    return tokens.Token(
        tokens.seconds(reply.get("expires_in")) or tokens.ASSUMED_LIFETIME_SECONDS,
        secrets,
        min(filter(None, (tokens.seconds(reply.get(name)) for name in _REFRESH_LIFETIMES)), default=None),
    )
