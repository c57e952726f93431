"""What the gateway knows of gRPC: how it frames messages, and how it reports a status."""

import base64
import re
from collections.abc import Collection
from urllib.parse import quote

from runtimes.gateway.headers import Header, listed
from runtimes.gateway.redaction import Pattern, redact
from runtimes.protocol.leases import Denied

MEDIA_TYPE = b"application/grpc"
# A byte of flags, and the message's length.
PREFIX_BYTES = 5
COMPRESSED, WEB_TRAILERS = 0x01, 0x80

_INVALID_ARGUMENT, _PERMISSION_DENIED, _RESOURCE_EXHAUSTED, _INTERNAL, _UNAVAILABLE = 3, 7, 8, 13, 14
_CODES = {400: _INVALID_ARGUMENT, 403: _PERMISSION_DENIED, 413: _RESOURCE_EXHAUSTED, 429: _RESOURCE_EXHAUSTED}


def is_grpc(headers: list[Header], *, or_web: bool = False) -> bool:
    found = re.match(rb"application/grpc(-web)?([+;]|$)", b",".join(listed(headers, b"content-type")))
    return bool(found and (or_web or not found[1]))


def status_of(denial: Denied) -> list[Header]:
    # Clients repeat a call that was UNAVAILABLE, and the server has already carried this one out.
    code = _INTERNAL if denial.reason == "unreadable_response" else _CODES.get(denial.status, _UNAVAILABLE)
    message = quote(f"Stockade: {denial}", safe=" ,.:/`'", errors="replace")
    return [(b"grpc-status", b"%d" % code), (b"grpc-message", message.encode())]


def redact_binary(headers: list[Header], patterns: Collection[Pattern]) -> list[Header]:
    """Metadata whose name ends in `-bin` is base64. A status's details are sent so, with its message."""

    def redacted(encoded: re.Match[bytes]) -> bytes:
        text = encoded[0].rstrip(b"=")
        data = base64.b64decode(text[: len(text) - (len(text) % 4 == 1)] + b"==")
        clean = redact(data, patterns, keep_length=True)
        return encoded[0] if clean == data else base64.b64encode(clean).rstrip(b"=")

    return [
        (name, re.sub(rb"[A-Za-z0-9+/]+=*", redacted, value) if name.lower().endswith(b"-bin") else value)
        for name, value in headers
    ]
