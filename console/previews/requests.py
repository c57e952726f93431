"""What a request to a preview's host says about itself."""

import re
import uuid
from urllib.parse import urlsplit

from django.conf import settings

from console.common.client_addresses import client_address
from console.common.request_bodies import Message
from sessions.core.errors import Forbidden, Invalid
from sessions.work import preview_visits, previews

COOKIE = "__Host-stockade-preview"

_LABEL = re.compile(r"([1-9][0-9]{0,4})-([0-9a-f]{32})")


def label_of(host: str) -> str | None:
    """What comes before the preview domain. None for a host that is not under it, or is the console's."""
    name = host.lower().partition(":")[0].rstrip(".")
    if not settings.PREVIEW_URL or name in settings.ALLOWED_HOSTS:
        return None
    suffix = f".{urlsplit(settings.PREVIEW_URL).hostname}"
    return name[: -len(suffix)] if f".{name}".endswith(suffix) else None


def body_limit_at(host: str) -> int | None:
    return None if label_of(host) is None else settings.MAX_UPLOAD_BYTES


def address_in(label: str) -> preview_visits.Address:
    if (found := _LABEL.fullmatch(label)) and int(found[1]) < 65536:
        return preview_visits.Address(uuid.UUID(found[2]), int(found[1]))
    raise preview_visits.no_such_preview()


class Request:
    def __init__(self, scope: Message, label: str) -> None:
        self.label, self._peer = label, (scope.get("client") or ["unknown"])[0]
        self.is_websocket: bool = scope["type"] == "websocket"
        self.method: str = scope.get("method", "GET")
        self.path: str = scope["path"]
        self.headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"]]
        self.query: str = scope["query_string"].decode("latin-1")
        # Split by hand, so that the app gets the rest of the query exactly as it was sent.
        fields, ours = self.query.split("&"), f"{previews.LINK_PARAMETER}="
        self.link_secret = next((each.removeprefix(ours) for each in fields if each.startswith(ours)), None)
        rest = "&".join(each for each in fields if not each.startswith(ours))
        self.target: str = scope["raw_path"].decode("latin-1") + (f"?{rest}" if rest else "")

    def header(self, name: str) -> str:
        return ("; " if name == "cookie" else ", ").join(value for key, value in self.headers if key == name)

    @property
    def address(self) -> preview_visits.Address:
        return address_in(self.label)

    @property
    def cookie(self) -> str:
        # Django's parser trims more than spaces, so another preview's cookie could pass for a __Host- one.
        pairs = (each.strip(" ").partition("=") for each in self.header("cookie").split(";"))
        return next((value for name, _, value in pairs if name == COOKIE), "")

    @property
    def client(self) -> str:
        return client_address(self.header("x-forwarded-for"), self._peer)

    @property
    def wants_html(self) -> bool:
        return "text/html" in self.header("accept")

    @property
    def is_navigation(self) -> bool:
        mode = self.header("sec-fetch-mode")
        return not self.is_websocket and (mode == "navigate" if mode else self.wants_html)

    @property
    def _is_top_level(self) -> bool:
        return self.is_navigation and self.header("sec-fetch-dest") in ("document", "")

    @property
    def is_deliberate_navigation(self) -> bool:
        """Not a prefetch, a frame, or a page that reloads itself."""
        # Safari never sends Sec-Fetch-User, so this alone cannot decide.
        by_the_page = self.header("sec-fetch-site") == "same-origin" and not self.header("sec-fetch-user")
        return self._is_top_level and not by_the_page and not self.header("sec-purpose")

    def require_acceptable(self) -> None:
        own, origin, site = self.address.origin, self.header("origin"), self.header("sec-fetch-site")
        if self.method == "CONNECT" or not re.fullmatch("/[!-~]*", self.target):
            raise Invalid("path", "It must start with a slash, and be percent-encoded.")
        if self.header("service-worker"):
            # It would see the tickets and links of later visits, and keep running after a revocation.
            raise Forbidden("no_service_workers", "A preview cannot install a service worker.")
        if self._is_top_level and self.method in ("GET", "HEAD") and not origin:
            return
        # SameSite is not enough, since previews under one domain share a site. An app's own form sends
        # a null origin if its referrer policy is no-referrer.
        origins = (own, "", "null") if site == "same-origin" else (own, "")
        if site not in ("same-origin", "none", "") or origin not in origins:
            raise Forbidden("wrong_origin", "Other sites may link to a preview, but not call or embed it.")
