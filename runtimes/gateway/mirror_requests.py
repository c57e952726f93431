"""Puts a package mirror's secrets into a request, and says how to find them in its response."""

import base64
import re
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import unquote, unquote_to_bytes

from runtimes.base.mirror_urls import PLACEHOLDER, Mirror
from runtimes.gateway.headers import Header, listed
from runtimes.gateway.redaction import MIN_SECRET_BYTES, Pattern, Unredactable
from runtimes.gateway.route import Route
from runtimes.protocol.leases import Denied, Lease

# A shorter part may be a word, such as `internal`, that is also in the names of packages.
UNMISTAKABLE_BYTES = 16

_PACKAGE_FILE = re.compile(r".*\.(whl|egg|zip|tgz|tar(\.\w+)?|metadata|u?deb)")
_APT_INDEX = re.compile(r".*/dists/.*[^/]")
# Servers differ on where such a path leads, so it cannot be said to stay within the mirror.
_AMBIGUOUS = re.compile(r"\.\.|[\\;?#%]")


@dataclass(frozen=True)
class MirrorRequest:
    target: bytes
    headers: list[Header]
    # Those whose secrets it carries.
    mirrors: tuple[Mirror, ...] = ()
    for_file: bool = False

    def patterns(self, status: int) -> list[Pattern]:
        return [pattern for mirror in self.mirrors for pattern in _patterns(mirror, status // 100)]

    def body_patterns(self, status: int, headers: list[Header]) -> list[Pattern]:
        """None for a package or apt's index, since its checksum must still match."""
        is_page = re.search(rb"html|json", b"".join(listed(headers, b"content-type")))
        if not self.mirrors or (self.for_file and status < 300 and not is_page):
            return []
        if status == HTTPStatus.PARTIAL_CONTENT:
            raise Unredactable("It is a range of a mirror's page.")
        return self.patterns(status)


def prepare(lease: Lease, route: Route, method: bytes, target: bytes, headers: list[Header]) -> MirrorRequest:
    """The request as the server should get it. It is unchanged unless it is for a mirror with secrets."""
    assert route.to
    mirrors = lease.mirrors_at(route.to, tls=route.tls)
    path, mark, query = target.decode("latin-1").partition("?")
    segments, reads = path.split("/"), method in (b"GET", b"HEAD")
    known = {name: (mirror, value) for mirror in mirrors for name, value in mirror.secrets.items()}
    if len(segments) > 1 and any(PLACEHOLDER.fullmatch(each) and each not in known for each in segments):
        raise Denied(
            "no_preset",
            "This mirror's path needs the preset `packages`. A manager can add it, or add it again.",
        )
    if not mirrors or method in (b"TRACE", b"TRACK"):
        return MirrorRequest(target, headers)
    clear, used = not _AMBIGUOUS.search(unquote(path)), []
    is_package = clear and bool(_PACKAGE_FILE.fullmatch(path))

    def filled(text: str, depth: int | None = None) -> str:
        if text not in known:
            return text
        mirror, value = known[text]
        # Elsewhere a server might take it for a project's name, and echo it in a spelling of its own.
        if not (reads and is_package) and (depth is None or text != mirror.placeholder(depth)):
            return text
        used.append(mirror)
        return value

    real_path = "/".join(filled(segment, depth) for depth, segment in enumerate(segments))
    pairs = (parameter.rpartition("=") for parameter in query.split("&") if query)
    parameters = [name + equals + filled(value) for name, equals, value in pairs]
    nearest = max(mirrors, key=lambda mirror: _shared_depth(mirror, segments))
    within = f"{path}/".startswith(nearest.guest_path.rstrip("/") + "/")
    if reads and clear and (within or is_package):
        used.append(nearest)
        own = [each for each in nearest.parts.query.split("&") if each]
        parameters = _with_parameters(parameters, own, nearest)
        has_own_login = any(name.lower() == b"authorization" for name, _ in headers)
        if nearest.login and not has_own_login and (route.tls or not route.public):
            headers = [*headers, (b"Authorization", b"Basic " + _basic_value(nearest))]
    real_target = real_path + ("?" if parameters else mark) + "&".join(parameters)
    for_file = is_package or (clear and bool(_APT_INDEX.fullmatch(path)))
    if used and not for_file:
        # A page could be read in pieces too short to show a secret.
        headers = [(name, value) for name, value in headers if name.lower() != b"range"]
    return MirrorRequest(real_target.encode("latin-1"), headers, tuple(dict.fromkeys(used)), for_file)


def _with_parameters(given: list[str], own: list[str], mirror: Mirror) -> list[str]:
    """A link may have a parameter's placeholder in it, or a value of its own, which then stands."""
    given = [each for each in given if not each.rpartition("=")[2].startswith(mirror.placeholder("query"))]
    names = {each.partition("=")[0] for each in given}
    return given + [each for each in own if each.partition("=")[0] not in names]


def _shared_depth(mirror: Mirror, segments: list[str]) -> int:
    same = [shown == segment for (shown, _), segment in zip(mirror.segments, segments, strict=False)]
    return [*same, False].index(False)


def _basic_value(mirror: Mirror) -> bytes:
    user, _, password = mirror.login.partition(":")
    return base64.b64encode(unquote_to_bytes(user) + b":" + unquote_to_bytes(password))


@lru_cache(256)
def _patterns(mirror: Mirror, status_class: int) -> list[Pattern]:
    """An error may lose any word. A page or a redirect must still work, so it loses only parts of URLs."""
    shortest = MIN_SECRET_BYTES if status_class >= 4 else UNMISTAKABLE_BYTES
    swaps = {value: name for name, value in mirror.secrets.items() if len(value) >= shortest}
    shown_path = real_path = ""
    for shown, real in mirror.segments[1:]:
        shown_path, real_path = f"{shown_path}/{shown}", f"{real_path}/{real}"
        if shown != real:
            end = "/" if status_class == 2 else ""
            swaps[real_path + end] = shown_path + end
            if len(real) >= MIN_SECRET_BYTES:
                swaps[f"/{real}/"] = f"/{shown}/"
    for number, parameter in enumerate(mirror.parts.query.split("&"), 1):
        if (placeholder := mirror.placeholder(f"query{number}")) in mirror.secrets:
            swaps[parameter] = parameter.removesuffix(mirror.secrets[placeholder]) + placeholder
    if mirror.login:
        swaps |= {f"//{mirror.login}@": "//", _basic_value(mirror).decode(): mirror.placeholder("login")}
    # A pattern finds the escaped forms of its text, and not the other way round.
    return [
        Pattern(unquote_to_bytes(real), shown.encode())
        for real, shown in swaps.items()
        if len(real) >= MIN_SECRET_BYTES
    ]
