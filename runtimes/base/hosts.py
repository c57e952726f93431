"""Normalises host names, so that another spelling cannot bypass a rule."""

import ipaddress
import re
from typing import NamedTuple

import idna

_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
_NAME = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
# The C library reads 2130706433, 0x7f.1 and 127.1 as addresses.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_AUTHORITY = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")


class Destination(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{in_url(self.host)}:{self.port}"


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def normal_host(text: str) -> str:
    """A name in lower-case ASCII, or an address in its shortest form. Raises ValueError with the cause."""
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if is_address(bare) and "%" not in bare:
        return str(ipaddress.ip_address(bare))
    try:
        name = (text if text.isascii() else idna.encode(text, uts46=True).decode()).lower().removesuffix(".")
    except UnicodeError:
        name = ""
    if len(name) > 253 or not _NAME.fullmatch(name) or _NUMBER.fullmatch(name.rpartition(".")[2]):
        raise ValueError(f"{text[:100]!r} is not a host name or an IP address.")
    return name


def normal_pattern(text: str) -> str:
    """A host, or `*.` and a domain for every name below it."""
    if not text.startswith("*."):
        return normal_host(text)
    domain = normal_host(text[2:])
    if is_address(domain) or "." not in domain:
        raise ValueError(f"{text[:100]!r} is too wide. Put a domain such as example.com after the star.")
    return f"*.{domain}"


def covers(pattern: str, host: str) -> bool:
    """`host` may be a pattern too."""
    return host == pattern or (pattern.startswith("*.") and host.endswith(pattern[1:]))


def split_authority(text: str) -> tuple[str, int | None]:
    """`host` or `host:port`."""
    found = _AUTHORITY.fullmatch(text)
    if found is None:
        return normal_host(text), None
    if found[2] and not 0 < int(found[2]) < 65536:
        raise ValueError(f"{text[:100]!r} has a port that is not from 1 to 65535.")
    return normal_host(found[1]), int(found[2]) if found[2] else None


def destination(authority: str, default_port: int) -> Destination:
    host, port = split_authority(authority)
    return Destination(host, port or default_port)
