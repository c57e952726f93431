"""Matches a request against the `methods` and `paths` of a rule or a credential. An empty list allows any."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from urllib.parse import quote, unquote, unquote_plus

# Stands for a GET that opens a websocket. It can carry anything outward, so GET does not include it.
WEBSOCKET = "WEBSOCKET"
METHODS = (
    *("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "QUERY", WEBSOCKET),
    *("PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH", "PURGE"),
)
BODILESS = ("GET", "HEAD")
MAX_PATHS = 50
MAX_PATTERN_LENGTH = 500
MAX_PATTERN_SEGMENTS = 32
MAX_PATH_LENGTH = 8192

# Frameworks and front ends obey these instead of the request line.
_OVERRIDE_HEADER = re.compile(
    r"x-(http-method(-override)?|method-override|(original|rewrite|override|forwarded)-(method|ur[il]|host|prefix))"
)
# PHP reads a dot in a name as an underscore, and drops leading spaces.
_OVERRIDE_PARAMETER = re.compile(
    r" *([_.]method|[_$]httpmethod|x-http-method(-override)?|x-method-override)([\[\0].*)?", re.I | re.S
)
_AMBIGUOUS_SEGMENT = (
    (re.compile(r"\A\Z"), "doubled slashes"),
    # Windows drops the dots and spaces that end a name.
    (re.compile(r"\A[. ]+\Z"), "a `.` or `..` segment"),
    (re.compile(r"/"), "an encoded slash"),
    (re.compile(r"\\"), "a backslash"),
    (re.compile(r";"), "a semicolon"),
    (re.compile(r"[?#]"), "a `?` or `#`"),
    (re.compile(r"%([0-9a-f]{2}|u[0-9a-f]{4})", re.I), "double encoding"),
    (re.compile(r"[\x00-\x1f\x7f]"), "a control character"),
)


class Ambiguous(ValueError):
    """Servers differ on what such a path means. The message is a noun phrase."""


def segments_of(path: str) -> list[str]:
    """The decoded segments. A final slash makes no difference."""
    if not path.startswith("/"):
        raise Ambiguous("no slash at its start")
    if len(path) > MAX_PATH_LENGTH:
        raise Ambiguous(f"more than {MAX_PATH_LENGTH} characters")
    if re.search(r"%(?![0-9a-fA-F]{2})", path):
        raise Ambiguous("a `%` that encodes nothing")
    try:
        path.encode()
        segments = [unquote(each, errors="strict") for each in _split(path)]
    except UnicodeError:
        raise Ambiguous("bytes that are not UTF-8") from None
    for segment in segments:
        # Some servers fold full-width dots and slashes into plain ones.
        folded = unicodedata.normalize("NFKC", segment)
        for pattern, what in _AMBIGUOUS_SEGMENT:
            if pattern.search(folded):
                raise Ambiguous(what)
    return segments


def _split(path: str) -> list[str]:
    return path.removesuffix("/").split("/")[1:]


def normal_methods(methods: Iterable[str]) -> list[str]:
    """In upper case and a fixed order. Raises ValueError with the cause."""
    given = {method.strip().upper() for method in methods}
    if unknown := sorted(given.difference(METHODS)):
        raise ValueError(f"{unknown[0][:40]!r} is not one of {', '.join(METHODS)}.")
    return [method for method in METHODS if method in given]


def normal_paths(paths: Sequence[str]) -> list[str]:
    """Raises ValueError with the cause."""
    if len(paths) > MAX_PATHS:
        raise ValueError(f"There may be at most {MAX_PATHS} paths.")
    return list(dict.fromkeys(_normal_pattern(path.strip()) for path in paths))


def _normal_pattern(text: str) -> str:
    shown, parts = repr(text[:100]), _split(text)
    if len(text) > MAX_PATTERN_LENGTH or len(parts) > MAX_PATTERN_SEGMENTS:
        raise ValueError(
            f"A path may have at most {MAX_PATTERN_LENGTH} characters and {MAX_PATTERN_SEGMENTS} segments."
        )
    try:
        segments_of(text)
    except Ambiguous as what:
        raise ValueError(
            f"{shown} has {what}. Give a plain path with no query, such as /repos/*/**."
        ) from None
    if any("*" in part and part not in ("*", "**") for part in parts):
        raise ValueError(f"{shown} has a star within a segment. `*` is a whole segment, and `**` any number.")
    return text


def literal_pattern(path: str) -> str:
    """The pattern for this path alone. Raises ValueError if there is none."""
    return _normal_pattern(path.replace("*", "%2A"))


@lru_cache(8192)
def _parts_of(pattern: str) -> list[tuple[str, str]]:
    """Each segment as written and decoded, since `%2A` is a plain star."""
    return [(part, unquote(part)) for part in _split(pattern)]


def is_override_parameter(name: str) -> bool:
    return bool(_OVERRIDE_PARAMETER.fullmatch(unquote_plus(name)))


@dataclass(frozen=True)
class RequestLine:
    """A request as the sandbox wrote it, with placeholders and without its query."""

    method: str
    path: str
    # What in it could make a server take it for another request.
    override: str = ""

    @classmethod
    def of(cls, method: bytes, target: bytes, headers: Sequence[tuple[bytes, bytes]] = ()) -> "RequestLine":
        path, _, query = quote(target, safe=bytes(range(0x21, 0x7F))).partition("?")
        verb = quote(method)
        # CGI reads an underscore as a hyphen.
        names = [name.decode("latin-1").lower().replace("_", "-") for name, _ in headers]
        overrides = [f"the header {name}" for name in names if _OVERRIDE_HEADER.fullmatch(name)]
        if any(is_override_parameter(each.partition("=")[0]) for each in re.split("[&;]", query)):
            overrides.append("a method override in its query")
        # A server that expects no body may read it as the next request.
        lengths = {value for name, value in headers if name.lower() == b"content-length"}
        if verb in BODILESS and ("transfer-encoding" in names or lengths - {b"0"}):
            overrides.append(f"a body with {verb}")
        if "upgrade" in names and verb == "GET":
            verb = WEBSOCKET
        elif "upgrade" in names or verb == WEBSOCKET:
            overrides.append("an upgrade that is not a GET")
        return cls(verb, path, overrides[0] if overrides else "")

    def ambiguity(self, paths: Sequence[str]) -> str:
        """Why a limit with these paths cannot judge it, as a noun phrase. Empty if it can."""
        if paths and isinstance(self._segments, Ambiguous):
            return f"a path with {self._segments}"
        return self.override

    def within(self, methods: Sequence[str], paths: Sequence[str]) -> bool:
        if not methods and not paths:
            return True
        if self.ambiguity(paths) or (methods and self.method not in methods):
            return False
        return not paths or any(self._match(pattern)[0] for pattern in paths)

    def closeness(self, methods: Sequence[str], paths: Sequence[str]) -> tuple[bool, int, bool]:
        """Greater for a limit that comes nearer to allowing it."""
        matched, depth = max(map(self._match, paths), default=(True, 0))
        return matched, depth, not methods or self.method in methods

    @cached_property
    def _segments(self) -> list[str] | Ambiguous:
        try:
            return segments_of(self.path)
        except Ambiguous as what:
            return what

    @cached_property
    def _places(self) -> tuple[dict[str, int], int]:
        """For each segment, a bit for each place that it has in the path. Then the number of places."""
        segments = _split(self.path[:MAX_PATH_LENGTH])
        places: dict[str, int] = {}
        for place, segment in enumerate(map(unquote, segments)):
            places[segment] = places.get(segment, 0) | 1 << place
        return places, len(segments)

    def _match(self, pattern: str) -> tuple[bool, int]:
        """Whether it matches, and how many of its plain segments did. It never backtracks."""
        places, length = self._places
        # Bit n is set if the pattern so far can match the first n segments.
        reached, every, depth = 1, (2 << length) - 1, 0
        for part, decoded in _parts_of(pattern):
            if part == "**":
                reached = every & -(reached & -reached)
            elif part == "*":
                reached = every & reached << 1
            else:
                reached = (reached & places.get(decoded, 0)) << 1
                depth += bool(reached)
        return bool(reached >> length), depth


def describe(methods: Sequence[str], paths: Sequence[str]) -> str:
    """Such as `GET, HEAD on /a, /b`."""
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return f"{', '.join(methods) or 'any method'} on {', '.join(paths[:3]) or 'any path'}{more}"
