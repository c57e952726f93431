"""Checks on the fields of a credential. No message repeats a secret."""

import re
from collections.abc import Callable
from typing import Any

from runtimes.base import aws_hosts, hosts
from runtimes.base.hosts import Destination
from runtimes.gateway import fetch
from runtimes.protocol.leases import origin_of
from sessions.core.errors import Invalid
from sessions.egress.request_limits import checked_methods, checked_paths

MAX_HOSTS = 20
MAX_SECRET_BYTES = 16 * 1024
SWAP_PLACES = ("header", "query", "path")

# Takes a field's name and value. Returns the value tidied, or raises Invalid.
Check = Callable[[str, Any], Any]

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_ENV = re.compile(r"[A-Za-z_]\w{0,99}", re.ASCII)
_RESERVED_ENV = re.compile(
    r"PATH|HOME|USER|SHELL|TERM|LANG|LD_\w+|\w+_proxy|GIT_CONFIG\w*|SSL_CERT_\w+", re.IGNORECASE
)
_CONTROL = re.compile("[\x00-\x1f\x7f]")


def place_of(host: str) -> tuple[Destination, bool]:
    """Where an entry of `hosts` leads, and whether with TLS."""
    if host == aws_hosts.ALL:
        return Destination(host, 443), True
    tls = not host.startswith("http://")
    authority = host.removeprefix("http://").removeprefix("https://").removesuffix("/")
    return hosts.destination(authority, 443 if tls else 80), tls


def origins_of(entries: list[str]) -> list[str]:
    return [origin_of(to, tls=tls) for to, tls in map(place_of, entries)]


def _hosts(field: str, entries: list[str]) -> list[str]:
    if not 0 < len(entries) <= MAX_HOSTS:
        raise Invalid(field, f"Name 1 to {MAX_HOSTS} hosts that may be sent this secret.")
    tidy = []
    for entry in entries:
        try:
            to, tls = place_of(entry.strip())
            hosts.normal_host(to.host)
        except ValueError as error:
            raise Invalid(field, f"{error} Give `host` or `host:port`, with no wildcard or path.") from None
        shown = hosts.in_url(to.host) if to.port == (443 if tls else 80) else str(to)
        tidy.append(shown if tls else f"http://{shown}")
    return list(dict.fromkeys(tidy))


def _name(field: str, value: str) -> str:
    if not _NAME.fullmatch(value):
        raise Invalid(
            field, "It must be 1 to 64 letters, digits or . _ -, starting with a letter or a digit."
        )
    return value


def _env(field: str, value: str) -> str:
    if not _ENV.fullmatch(value) or _RESERVED_ENV.fullmatch(value):
        raise Invalid(
            field, "It must be a variable's name, such as API_KEY, and not one that the sandbox needs."
        )
    return value


def header_value(field: str, value: str) -> str:
    """Spaces and a line break around it are dropped, since a pasted secret often has them."""
    value = value.strip()
    if not value or len(value.encode()) > MAX_SECRET_BYTES or _CONTROL.search(value):
        raise Invalid(
            field, f"It must be one line of 1 to {MAX_SECRET_BYTES} bytes, with no control characters."
        )
    return value


def _username(field: str, value: str) -> str:
    if ":" in value or len(value) > 200:
        raise Invalid(field, "It may have at most 200 characters, and no colon.")
    return header_value(field, value)


def https_url(field: str, value: str) -> str:
    try:
        fetch.destination_of(value := header_value(field, value))
    except ValueError as error:
        raise Invalid(field, str(error)) from None
    return value


def optional(check: Check) -> Check:
    """An empty value clears the field."""
    return lambda field, value: value and check(field, value)


def matching(pattern: str, advice: str) -> Check:
    def check(field: str, value: str | int) -> str:
        if not re.fullmatch(pattern, text := str(value).strip(), re.ASCII):
            raise Invalid(field, advice)
        return text

    return check


def _swap_in(field: str, places: list[str]) -> list[str]:
    if not places or not set(places) <= set(SWAP_PLACES):
        raise Invalid(field, "Choose one or more of header, query and path.")
    return [place for place in SWAP_PLACES if place in places]


COMMON: dict[str, Check] = {
    "name": _name,
    "env": _env,
    "hosts": _hosts,
    "username": _username,
    "shared": lambda field, value: bool(value),
    "swap_in": _swap_in,
    "methods": lambda field, value: checked_methods(value),
    "paths": lambda field, value: checked_paths(value),
}
