"""A GitHub App's installation tokens, narrowed to some repositories and permissions."""

import json
import time
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

from sessions.core.errors import Invalid
from sessions.egress.credential_fields import https_url, matching, optional
from sessions.egress.kinds import private_keys, tokens
from sessions.egress.kinds.base import Kind
from sessions.models import Credential

API_URL = "https://api.github.com"
# The first is GitHub's own limit.
MAX_REPOSITORIES, MAX_PERMISSIONS = 500, 200
TOKEN_SECONDS = 3600
# GitHub refuses a JWT from the future, or one that expires in over ten minutes.
BACKDATED_SECONDS, JWT_SECONDS = 60, 300

_GH_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")
_ADVICE = {
    401: "Check the app's ID, its private key and this host's clock.",
    403: "The installation may be suspended, or over its rate limit.",
    404: "Check the installation's ID and the API URL. The app may have been uninstalled.",
    422: "The installation lacks one of the repositories or permissions.",
}
_repository = matching(r"([\w.-]{1,100}/)?[\w.-]{1,100}", "Each must be a repository's name, such as docs.")
_permission = matching(
    r"[a-z_]{1,100}=(read|write|admin)", "Each must be a name, such as contents, with read, write or admin."
)


def _repositories(field: str, names: list[str]) -> list[str]:
    if len(names) > MAX_REPOSITORIES:
        raise Invalid(field, f"Name at most {MAX_REPOSITORIES} repositories.")
    # An installation has one owner, and GitHub takes only the name.
    return list(dict.fromkeys(_repository(field, name).rpartition("/")[2] for name in names))


def _permissions(field: str, levels: dict[str, str]) -> dict[str, str]:
    if len(levels) > MAX_PERMISSIONS:
        raise Invalid(field, f"Name at most {MAX_PERMISSIONS} permissions.")
    return dict(_permission(field, f"{name}={level}").split("=") for name, level in levels.items())


def _api_url(field: str, value: str) -> str:
    parts = urlsplit(url := https_url(field, value).rstrip("/"))
    if "?" in url or not (parts.path or parts.netloc.lower().startswith("api.")):
        raise Invalid(field, f"It must be the API's root, such as {API_URL} or https://example.com/api/v3.")
    return url


def _rsa_key(field: str, text: str) -> str:
    if private_keys.algorithm_of(key := private_keys.private_key(field, text)) != "RS256":
        raise Invalid(field, "A GitHub App's key is an RSA key. Generate one on the app's settings page.")
    return key


def _site(options: dict[str, Any]) -> tuple[str, bool]:
    """The host that git and gh name, and whether it is an Enterprise Server, whose API is a path on it."""
    parts = urlsplit(options.get("api_url", API_URL))
    host = parts.netloc.lower().removesuffix(":443")
    return (host, True) if parts.path else (host.removeprefix("api."), False)


class GitHubApp(Kind):
    options = {
        "app_id": matching(r"[\w.]{1,100}", "It must be the app's ID or its client ID."),
        "installation_id": matching(
            r"[0-9]{1,20}", "It must be the number that ends the installation's URL."
        ),
        "api_url": optional(_api_url),
        "repositories": _repositories,
        "permissions": _permissions,
    }
    secrets = {"private_key": _rsa_key}
    required_options = ("app_id", "installation_id")
    destinations = ("hosts", "api_url")

    def defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        site, is_server = _site(options)
        if is_server:
            return {"env": "GH_ENTERPRISE_TOKEN", "hosts": [site]}
        return {"env": "GH_TOKEN", "hosts": [site, f"api.{site}", f"uploads.{site}"]}

    def variables(self, credential: Credential, placeholder: str) -> dict[str, str]:
        if credential.env not in _GH_VARIABLES:
            return {}
        # gh reads one variable for Enterprise Server and another for the rest, and must be told of a host.
        site, _ = _site(credential.options)
        host = {} if site == "github.com" else {"GH_HOST": site}
        return {self.defaults(credential.options)["env"]: placeholder, **host}

    def request_token(self, credential: Credential, secrets: dict[str, str]) -> tokens.Token:
        # Imported late, to keep starts quick.
        from joserfc import jwk, jwt

        options, now = credential.options, time.time()
        claims = {
            "iss": options["app_id"],
            "iat": int(now) - BACKDATED_SECONDS,
            "exp": int(now) + JWT_SECONDS,
        }
        signed = jwt.encode({"alg": "RS256"}, claims, jwk.RSAKey.import_key(secrets["private_key"]))
        status, text = tokens.post(
            credential,
            f"{options.get('api_url', API_URL)}/app/installations/{options['installation_id']}/access_tokens",
            {
                "Authorization": f"Bearer {signed}",
                "Accept": "application/vnd.github+json",
                "Content-Type": "application/json",
            },
            json.dumps({name: options[name] for name in ("repositories", "permissions") if name in options}),
        )
        reply = tokens.json_object(text)
        if status != 201 or "token" not in reply:
            detail = f"GitHub answered {status}, and gave no token. {_ADVICE.get(status, '')}"
            raise tokens.RenewalFailed(detail.strip(), refused=status in (401, 404, 422))
        return tokens.Token(_lifetime(reply, now), {"access_token": tokens.sendable(reply["token"])})


def _lifetime(reply: dict[str, Any], now: float) -> float:
    with suppress(ValueError, OverflowError):
        # A time in the past means that the clocks differ, and renewing without pause would not help.
        if (left := datetime.fromisoformat(str(reply.get("expires_at"))).timestamp() - now) > 0:
            return min(left, TOKEN_SECONDS)
    return TOKEN_SECONDS
