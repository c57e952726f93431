"""Header rewriting: drops hop-by-hop headers, and swaps placeholders for secrets and back."""

import base64
from collections.abc import Iterable

from runtimes.protocol.leases import Secret

Header = tuple[bytes, bytes]

_HOP_BY_HOP = {b"connection", b"keep-alive", b"upgrade", b"te", b"trailer", b"http2-settings"}
_HOP_BY_HOP |= {b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"}
# A secret in one of these would change where the request goes, or where it ends.
_FRAMING = {b"host", b"content-length", b"transfer-encoding"}
# A shorter value would be found by chance in headers that have nothing to do with it.
MIN_REDACTED_BYTES = 8


def for_next_hop(headers: Iterable[Header]) -> list[Header]:
    """The headers for the next hop. An upgrade passes only to a websocket: HTTP/2 would go unread."""
    headers = list(headers)
    listed = {
        part.strip().lower()
        for name, value in headers
        if name.lower() == b"connection"
        for part in value.split(b",")
    }
    dropped = (_HOP_BY_HOP | listed) - _FRAMING
    kept = [(name, value) for name, value in headers if name.lower() not in dropped]
    if any((name.lower(), value.lower()) == (b"upgrade", b"websocket") for name, value in headers):
        kept += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return kept


def _basic_login(value: bytes) -> bytes | None:
    scheme, _, encoded = value.partition(b" ")
    try:
        return base64.b64decode(encoded.strip(), validate=True) if scheme.lower() == b"basic" else None
    except ValueError:
        return None


def mentions(headers: list[Header], secret: Secret) -> bool:
    placeholder = secret.placeholder.encode()
    return any(
        placeholder in (_basic_login(value) or value)
        for name, value in headers
        if name.lower() not in _FRAMING
    )


class SecretSwap:
    """Puts secrets into a request's headers, and takes them out of the response's."""

    def __init__(self, secrets: list[Secret]) -> None:
        self._pairs = [(secret.placeholder.encode(), str(secret.value).encode()) for secret in secrets]
        self._redacted = [pair for pair in self._pairs if len(pair[1]) >= MIN_REDACTED_BYTES]

    def inject(self, headers: list[Header]) -> list[Header]:
        return [(name, value if name.lower() in _FRAMING else self._inject(value)) for name, value in headers]

    def _inject(self, value: bytes) -> bytes:
        login = _basic_login(value)
        text = login or value
        for placeholder, secret in self._pairs:
            text = text.replace(placeholder, secret)
        if not login:
            return text
        if text == login:
            return value
        encoded = base64.b64encode(text)
        self._redacted.append((base64.b64encode(login), encoded))
        return b"Basic " + encoded

    def redact(self, headers: list[Header]) -> list[Header]:
        """Servers echo headers such as Origin and X-Request-Id, into which a placeholder can be put."""
        return [
            (name, value if name.lower() in _FRAMING else self.redact_value(value)) for name, value in headers
        ]

    def redact_value(self, value: bytes) -> bytes:
        for placeholder, secret in self._redacted:
            value = value.replace(secret, placeholder)
        return value
