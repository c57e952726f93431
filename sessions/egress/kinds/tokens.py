"""Asking a server for a token. `fetch` sends each request, so that it gets the gateway's address checks."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from runtimes.gateway import fetch
from runtimes.protocol.leases import Denied
from sessions.core.errors import Invalid
from sessions.egress import credential_fields, egress_rules
from sessions.models import Credential

# For a reply that states none.
ASSUMED_LIFETIME_SECONDS = 3600
MAX_LIFETIME_SECONDS = 366 * 24 * 3600
FORM = {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"}

# RFC 6749, section 5.2, and GitHub's and Slack's names for the first.
BAD_GRANT_CODES = ("invalid_grant", "bad_refresh_token", "invalid_refresh_token")
_REFUSAL_CODES = {
    *BAD_GRANT_CODES,
    *("invalid_client", "invalid_scope", "invalid_target", "unauthorized_client", "unsupported_grant_type"),
}
_OTHER_CODES = {"invalid_request", "access_denied", "temporarily_unavailable", "server_error"}


class RenewalFailed(Exception):
    """The message is for the credential's page, and holds nothing that the server chose.

    `refused` says that the server rejects the credential itself, so that waiting is unlikely to help.
    `final` says that it cannot help.
    """

    def __init__(self, detail: str, *, refused: bool = False, final: bool = False) -> None:
        super().__init__(detail)
        self.refused, self.final = refused, final


@dataclass(frozen=True)
class Token:
    lifetime_seconds: float
    # What to store beside the credential's own secrets, such as `access_token`.
    secrets: dict[str, str] = field(repr=False)
    # How long the refresh token lasts, if the server says.
    refresh_lifetime_seconds: float | None = None


def post(credential: Credential, url: str, headers: dict[str, str], body: str) -> tuple[int, bytes]:
    private = egress_rules.allows_private(credential.tenant, "POST", url)
    try:
        return fetch.post(url, {"User-Agent": "Stockade", **headers}, body.encode(), private=private)
    except Denied as denial:
        raise RenewalFailed(str(denial)) from None


def json_object(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(reply := json.loads(text), dict):
            return reply
    return {}


def sendable(token: Any) -> str:
    try:
        return credential_fields.header_value("token", token)
    except (Invalid, AttributeError, UnicodeError):
        raise RenewalFailed(
            "The token server returned a token that is not valid in an HTTP header."
        ) from None


def seconds(stated: Any) -> float | None:
    """A lifetime in a reply. Some servers give the number as text, and zero for none."""
    number = float(stated) if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", str(stated)) else 0
    return min(number, MAX_LIFETIME_SECONDS) or None


def oauth_failure(
    status: int, reply: dict[str, Any], *, grant_advice: str, refreshing: bool = False
) -> RenewalFailed:
    code = str(reply.get("error"))
    cause = f" with {code}" if code in _REFUSAL_CODES | _OTHER_CODES else ""
    advice = f" {grant_advice}" if code in BAD_GRANT_CODES else ""
    refused = status == 401 or (code in _REFUSAL_CODES and status in (200, 400, 403))
    return RenewalFailed(
        f"The token server answered {status}{cause}, and gave no token.{advice}",
        refused=refused,
        # A key may be refused only because it is new, or a clock is wrong. A refresh token never comes back.
        final=refused and refreshing and code in BAD_GRANT_CODES,
    )
