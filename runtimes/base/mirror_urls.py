"""A package mirror's URL, and the form of it that a sandbox may see.

A token looks like any other part of a path. So every part is a secret, except a few conventional words.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import SplitResult, urlsplit

from runtimes.base import hosts
from runtimes.base.hosts import Destination

PLACEHOLDER = re.compile(r"stockade-(?:pip|npm|apt)\d+-\w+")
# Public mirrors use only these, so their traffic is tunnelled unread.
CONVENTIONAL = re.compile(
    r"|\+?simple|pypi|npm|packages|repository|artifactory|api|registry|root|web|pub|linux|mirrors?|archive"
    r"|debian(-security)?|ubuntu(-ports)?|v\d"
)


@dataclass(frozen=True)
class Mirror:
    # Such as `pip1`. Placeholders come from it, never from the secret, so they outlast a rotation.
    name: str
    url: str = field(repr=False)

    @cached_property
    def parts(self) -> SplitResult:
        return urlsplit(self.url)

    @property
    def tls(self) -> bool:
        return self.parts.scheme == "https"

    @property
    def authority(self) -> str:
        return self.parts.netloc.rpartition("@")[2]

    @property
    def login(self) -> str:
        return self.parts.netloc.rpartition("@")[0]

    @cached_property
    def destination(self) -> Destination:
        """Raises ValueError if the URL has none."""
        return hosts.destination(self.authority, 443 if self.tls else 80)

    @cached_property
    def segments(self) -> list[tuple[str, str]]:
        """Each as a sandbox sees it, and as it is. One for one, so that relative links keep their meaning."""
        return [
            (segment if CONVENTIONAL.fullmatch(segment) else self.placeholder(depth), segment)
            for depth, segment in enumerate(self.parts.path.split("/"))
        ]

    @cached_property
    def secrets(self) -> dict[str, str]:
        """The secret parts by their placeholders. A token may be the user name, or a parameter by itself."""
        found = {shown: real for shown, real in self.segments if shown != real}
        for number, parameter in enumerate(self.parts.query.split("&"), 1):
            found[self.placeholder(f"query{number}")] = parameter.split("=", 1)[-1]
        user, _, password = self.login.partition(":")
        found |= {self.placeholder("user"): user, self.placeholder("password"): password}
        return {placeholder: value for placeholder, value in found.items() if value}

    def placeholder(self, part: int | str) -> str:
        return f"stockade-{self.name}-{part}"

    @property
    def guest_path(self) -> str:
        return "/".join(shown for shown, _ in self.segments)

    @property
    def guest_url(self) -> str:
        return f"{self.parts.scheme}://{self.authority}{self.guest_path}"

    def without_login(self) -> "Mirror":
        return Mirror(self.name, self.parts._replace(netloc=self.authority).geturl())


def numbered(tool: str, urls: Iterable[str]) -> list[Mirror]:
    """One for each distinct URL."""
    return [Mirror(f"{tool}{number}", url) for number, url in enumerate(dict.fromkeys(urls), 1)]
