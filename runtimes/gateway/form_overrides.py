"""Finds a `_method` field in a streamed body, before the server has received its value."""

import re
from collections.abc import AsyncIterator

from runtimes.gateway.headers import Header, listed
from runtimes.protocol.leases import Denied

# More than the longest spelling of the field, once runs of spaces are shortened.
OVERLAP_BYTES = 256


def _spelt(escape: bytes) -> bytes:
    """`_method`, with each character plain or escaped. PHP reads a leading dot as an underscore."""
    choices = (b"_.", *(bytes([letter, letter ^ 0x20]) for letter in b"method"))
    return b"".join(b"(?:[%s]|%s(?:%02x|%02x))" % (pair, escape, pair[0], pair[1]) for pair in choices)


_FORM = re.compile(rb"(?:[&;+ ]|%20)" + _spelt(b"%") + rb"(?:[=\[\0]|%5b|%00)", re.I)
_MULTIPART = re.compile(rb"""[;:]\s*name\*?\s*=\s*(?:[\w-]*'\w*')?["']?\s*[_.]method\b""", re.I)
_JSON = re.compile(rb'[{,]\s*"' + _spelt(rb"\\u00") + rb'"\s*:', re.I)


def guard(headers: list[Header], body: AsyncIterator[bytes], denial: Denied) -> AsyncIterator[bytes]:
    # Rack reads a POST with no type as a form.
    types = listed(headers, b"content-type") or [b"urlencoded"]
    kinds = {b"urlencoded": _FORM, b"multipart/": _MULTIPART, b"json": _JSON}
    patterns = [pattern for word, pattern in kinds.items() if any(word in each for each in types)]
    return _searched(body, patterns, denial) if patterns else body


async def _searched(
    body: AsyncIterator[bytes], patterns: list[re.Pattern[bytes]], denial: Denied
) -> AsyncIterator[bytes]:
    before = b"&"
    async for data in body:
        # Padding must not push the field's start out of the overlap.
        text = b" ".join((before + data + b"$").split())[:-1]
        if any(pattern.search(text) for pattern in patterns):
            raise denial
        before = text[-OVERLAP_BYTES:]
        yield data
