"""Swaps placeholders in a request's path and query, for the credentials whose `swap_in` asks for it."""

import re
from collections.abc import Callable, Iterator
from urllib.parse import quote, unquote_to_bytes

from runtimes.gateway.redaction import MIN_SECRET_BYTES
from runtimes.protocol.leases import Denied, Secret

# Each makes the request longer by a whole secret, and may need a pattern of its own.
MAX_PLACEHOLDERS = 16

# Telegram's tokens have a colon, and a path needs no escape for one.
_UNESCAPED = {"path": ":@", "query": ""}
_DOT_SEGMENT = re.compile(rb"[/\\]\.\.?([/\\;]|\Z)")

# Takes a credential, what was sent of it, and what to show if that comes back.
Hide = Callable[[Secret, bytes, bytes], None]


def _parts(target: bytes) -> Iterator[tuple[str, bytes, bytes]]:
    """Each place, what precedes its text, and that text. Joined, they are the target.

    A parameter's name is no place: a secret such as `_method` would get past the rules that were checked.
    """
    path, mark, query = target.partition(b"?")
    yield "path", b"", path
    for parameter in query.split(b"&"):
        name, equals, value = parameter.partition(b"=")
        yield "query", mark + name + equals, value
        mark = b"&"


def mentions(target: bytes, secret: Secret) -> bool:
    placeholder = secret.placeholder.encode()
    return placeholder in target and any(
        place in secret.swap_in and placeholder in text for place, _, text in _parts(target)
    )


def inject(target: bytes, secrets: list[Secret], hide: Hide) -> bytes:
    """The target for the server. It must reach no log, event or denial."""
    secrets = [secret for secret in secrets if mentions(target, secret)]
    if not secrets:
        return target
    if sum(target.count(secret.placeholder.encode()) for secret in secrets) > MAX_PLACEHOLDERS:
        raise Denied("bad_request", f"A URL may hold at most {MAX_PLACEHOLDERS} placeholders.", status=400)
    sent = []
    for place, before, text in _parts(target):
        used = [each for each in secrets if place in each.swap_in and each.placeholder.encode() in text]
        filled = _fill(place, text, used) if used else text
        if any(len(str(secret.value).encode()) < MIN_SECRET_BYTES for secret in used):
            # Too short to be searched for alone, so it is found by what surrounds it.
            hide(used[0], unquote_to_bytes(before[1:] + filled), before[1:] + text)
        sent += [before, filled]
    return b"".join(sent)


def _fill(place: str, text: bytes, secrets: list[Secret]) -> bytes:
    values = {each.placeholder.encode(): quote(str(each.value), _UNESCAPED[place]) for each in secrets}
    placeholders = b"|".join(map(re.escape, values))
    # The server would decode the secret's first characters, and echo a rest that no pattern matches.
    if re.search(rb"%%(25)*[0-9A-Fa-f]?(%s)" % placeholders, text):
        raise Denied("bad_request", "A placeholder may not follow an unfinished % escape.", status=400)
    filled = re.sub(placeholders, lambda found: values[found[0]].encode(), text)
    # Rules saw the path with its placeholders, so a secret must not lead out of it.
    if place == "path" and _DOT_SEGMENT.search(unquote_to_bytes(unquote_to_bytes(filled))):
        raise Denied("bad_request", "A path that carries a secret may have no . or .. segment.", status=400)
    return filled


def require_unlogged(target: bytes, secrets: list[Secret]) -> None:
    """For a request that the host's own proxy will read. Proxies log each URL."""
    if exposed := next((secret for secret in secrets if mentions(target, secret)), None):
        detail = f"The credential {exposed.name} is not put in a URL that the host's proxy can read."
        raise Denied("plain_http", f"{detail} Use https, or add this host to the operator's NO_PROXY.")
