"""Reading STOCKADE_PREVIEW_DOMAIN, which must not be able to share cookies with the console."""

import os
import re
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

NAME = "STOCKADE_PREVIEW_DOMAIN"

_DOMAIN = re.compile(
    r"((?:[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?\.)*[a-z][a-z0-9-]{0,62})(?::([1-9][0-9]{0,4}))?"
)
_LOOPBACK = re.compile(r"(.+\.)?localhost|127(\.[0-9]+){3}|::1")
# A host name has at most 253 characters, and a preview's own label takes 39.
_MAX_LENGTH = 214


def preview_url(public_url: str) -> str | None:
    """The scheme, domain and port of previews, each of which adds a label. None if there can be none."""
    public = urlsplit(public_url)
    console = str(public.hostname).rstrip(".")
    if text := os.environ.get(NAME, "").strip().lower():
        found = _DOMAIN.fullmatch(text)
        if not found or len(found[1]) > _MAX_LENGTH or int(found[2] or 0) > 65535:
            raise ImproperlyConfigured(
                f"{NAME} must look like previews.example.net, with or without a port, not {text!r}."
            )
        domain, port = found[1], int(found[2] or 0)
        _require_other_site(domain, console)
    elif _LOOPBACK.fullmatch(console):
        # Browsers resolve these themselves, and take each name directly under localhost for a site.
        domain, port = "localhost", 0
    else:
        return None
    # Anywhere else, browsers keep a __Host- cookie only over HTTPS.
    scheme = public.scheme if _LOOPBACK.fullmatch(domain) else "https"
    port = port or (scheme == public.scheme and public.port) or 0
    # An Origin header leaves out the default port.
    return f"{scheme}://{domain}" + ("" if port in (0, 443 if scheme == "https" else 80) else f":{port}")


def _require_other_site(domain: str, console: str) -> None:
    from publicsuffixlist import PublicSuffixList  # Imported late: most installations need no list.

    site_of = PublicSuffixList().privatesuffix
    console, site = console.encode("idna").decode(), site_of(f"preview.{domain}")
    # The list may hold the domain, and a browser's copy may not, so a console within it is refused too.
    nested = f".{console}".endswith(f".{domain}") or domain.endswith(f".{console}")
    if domain != "localhost" and (site == site_of(console) or (nested and console != "localhost")):
        raise ImproperlyConfigured(
            f"{NAME} is {domain}, whose apps could share cookies with the console at {console}. "
            "Use a separately registered domain, such as example.net for a console under example.com."
        )
