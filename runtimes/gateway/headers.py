"""Header rewriting: drops hop-by-hop headers, and swaps placeholders for secrets and back."""

import base64
from collections.abc import Callable, Iterable

from runtimes.gateway import targets
from runtimes.gateway.known_secrets import KnownSecrets
from runtimes.gateway.redaction import MIN_SECRET_BYTES, Pattern, redact
from runtimes.protocol.leases import Denied, Secret

Header = tuple[bytes, bytes]

_HOP_BY_HOP = {b"connection", b"keep-alive", b"upgrade", b"te", b"trailer", b"http2-settings"}
_HOP_BY_HOP |= {b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"}
# A secret in one of these would change where the request goes, or where it ends.
_FRAMING = {b"host", b"content-length", b"transfer-encoding"}
# Each may need a pattern of its own, and so one more pass over the response.
MAX_HEADERS_WITH_SECRETS = 64


def listed(headers: Iterable[Header], name: bytes) -> list[bytes]:
    """The comma-separated items of every header with this name, in lower case."""
    parts = (part for each, value in headers if each.lower() == name for part in value.split(b","))
    return [item for part in parts if (item := part.strip().lower())]


def for_next_hop(headers: Iterable[Header]) -> list[Header]:
    """The headers for the next hop. An upgrade passes only to a websocket: HTTP/2 would go unread."""
    headers = list(headers)
    dropped = (_HOP_BY_HOP | set(listed(headers, b"connection"))) - _FRAMING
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
    return "header" in secret.swap_in and any(
        placeholder in (_basic_login(value) or value)
        for name, value in headers
        if name.lower() not in _FRAMING
    )


class SecretSwap:
    """Puts secrets into one request, and knows what to take out of its response.

    `current` gives all the credentials for the host, which can echo more than this request carries.
    """

    def __init__(
        self, secrets: list[Secret], known: KnownSecrets, current: Callable[[], list[Secret]]
    ) -> None:
        self._secrets, self._known, self._current = secrets, known, current
        # Kept here too, since a response can outlast any number of renewals.
        self._own = known.patterns(current())
        self._has_credentials = bool(current())
        # For a mirror's secrets. The relay sets them once it knows the kind of response.
        self.extra: list[Pattern] = []
        self._for_errors: Callable[[], list[Pattern]] = list

    @property
    def redacts(self) -> bool:
        return self._has_credentials or bool(self.extra)

    def patterns(self) -> list[Pattern]:
        return list(dict.fromkeys(self._own + self.extra + self._known.patterns(self._current())))

    def hide_too(self, always: Pattern, for_errors: Callable[[], list[Pattern]]) -> None:
        self._own.append(always)
        self._for_errors = for_errors

    def note_status(self, status: int) -> None:
        if status >= 300:
            self._own += self._for_errors()

    def inject(self, headers: list[Header]) -> list[Header]:
        carriers = [h for h in headers if any(mentions([h], secret) for secret in self._secrets)]
        if len(carriers) > MAX_HEADERS_WITH_SECRETS:
            detail = f"At most {MAX_HEADERS_WITH_SECRETS} headers may hold a placeholder."
            raise Denied("bad_request", detail, status=400)
        return [(name, value if name.lower() in _FRAMING else self._inject(value)) for name, value in headers]

    def inject_target(self, target: bytes) -> bytes:
        return targets.inject(target, self._secrets, self._hide)

    def _inject(self, value: bytes) -> bytes:
        login = _basic_login(value)
        text = login or value
        used = [s for s in self._secrets if "header" in s.swap_in and s.placeholder.encode() in text]
        for secret in used:
            text = text.replace(secret.placeholder.encode(), str(secret.value).encode())
        if not used:
            return value
        if login:
            encoded = base64.b64encode(text)
            self._hide(used[0], encoded, base64.b64encode(login))
            return b"Basic " + encoded
        if any(len(str(secret.value).encode()) < MIN_SECRET_BYTES for secret in used):
            self._hide(used[0], text, value)
        return text

    def _hide(self, secret: Secret, sent: bytes, shown: bytes) -> None:
        if len(sent) >= MIN_SECRET_BYTES:
            self._own.append(self._known.remember(secret, sent, shown))

    def redact(self, headers: list[Header]) -> list[Header]:
        """Servers echo headers such as Origin and X-Request-Id, into which a placeholder can be put."""
        patterns = self.patterns()
        return [
            (name, value if name.lower() in _FRAMING else redact(value, patterns)) for name, value in headers
        ]
