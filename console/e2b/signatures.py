"""The URLs that the SDK signs with a sandbox's access token, to download or upload one file."""

import base64
import hashlib
import re
import time
from typing import Literal

from django.http import QueryDict
from django.utils.crypto import constant_time_compare

from sessions.core.errors import Unauthenticated
from sessions.people import tokens

Operation = Literal["read", "write"]

_SIGNATURE = re.compile(r"v1_([A-Za-z0-9+/]{43})")
# The parts are joined by colons, which only the path may hold. Anything but digits at the end would let
# the holder of one signature extend its hash to another.
_USER, _EXPIRY = re.compile(r"[^:]*"), re.compile(r"[0-9]{1,18}")


def signer_of(query: QueryDict, operation: Operation) -> tuple[str, str]:
    """The access token that signed it, and its sandbox's id."""
    user, expiry = query.get("username", ""), query.get("signature_expiration")
    signature = _SIGNATURE.fullmatch(query.get("signature", ""))
    if not (signature and _USER.fullmatch(user) and (expiry is None or _EXPIRY.fullmatch(expiry))):
        raise Unauthenticated("invalid_token", "This signed URL is malformed. Use it as the SDK gave it.")
    if expiry and int(expiry) < int(time.time()):
        raise Unauthenticated("token_expired", "The signature is already expired. Ask for another URL.")
    expected = base64.b64decode(signature[1] + "=")
    start = hashlib.sha256(f"{query.get('path', '')}:{operation}:{user}:".encode())
    for secret, sandbox_id in tokens.live_sandbox_tokens():
        (digest := start.copy()).update((f"{secret}:{expiry}" if expiry else secret).encode())
        if constant_time_compare(digest.digest(), expected):
            return secret, sandbox_id
    raise Unauthenticated(
        "invalid_token",
        "Invalid signature: the URL was changed, its sandbox is paused or gone, or its token was revoked.",
    )
