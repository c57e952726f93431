"""The headers that pass between a visitor and an app, to which each visitor seems to be on localhost."""

import re

from django.conf import settings

from console.previews.requests import COOKIE, Request

Headers = list[tuple[str, str]]

_HOP_BY_HOP = "connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|http2-settings"
# With X-Forwarded-Host, frameworks would compare the rewritten Origin with the public name.
_NOT_FOR_THE_APP = re.compile(
    f"{_HOP_BY_HOP}|host|cookie|expect|forwarded|x-forwarded-.*|x-real-ip|sec-websocket-extensions"
    "|stockade-authorization|e2b-traffic-access-token"
)
_NOT_FOR_THE_VISITOR = re.compile(
    f"{_HOP_BY_HOP}"
    # These let other origins read it, or let a shared cache serve it to strangers.
    "|access-control-.*|cross-origin-resource-policy|origin-agent-cluster|(.*-)?cache-control|surrogate-control"
    # These outlast the response, or reach other previews. Network error reports would hold later tickets.
    "|alt-svc|strict-transport-security|clear-site-data|nel|report-to"
    # These are orders to the TLS proxy.
    "|x-accel-.*|x-sendfile"
    # Twisted keeps the names that it has seen.
    "|.{200,}"
)
_SECRET = re.compile(r"(stk|e2b)_([a-z]+_)?[0-9a-f]{48}")


def _without(unwanted: re.Pattern[str], headers: Headers) -> Headers:
    named = {
        each.strip().lower() for name, value in headers if name == "connection" for each in value.split(",")
    }
    # Without its length, the rest of a body would be read as another message.
    named.discard("content-length")
    return [(name, value) for name, value in headers if name not in named and not unwanted.fullmatch(name)]


def _is_ours(cookie: str) -> bool:
    """By any part of it: a browser sends a nameless cookie's value as if it held a name."""
    names = (COOKIE, settings.SESSION_COOKIE_NAME, settings.CSRF_COOKIE_NAME, settings.BROWSER_COOKIE_NAME)
    return any(name.lower() in cookie.lower() for name in names)


def for_app(request: Request) -> Headers:
    own, host = request.address.origin, f"localhost:{request.address.port}"
    headers = [("host", host)]
    for name, value in _without(_NOT_FOR_THE_APP, request.headers):
        if name in ("origin", "referer") and f"{value}/".startswith(f"{own}/"):
            value = f"http://{host}{value.removeprefix(own)}"
        headers.append((name, value))
    cookies = [each.strip() for each in request.header("cookie").split(";") if not _is_ours(each)]
    if any(cookies):
        headers.append(("cookie", "; ".join(filter(None, cookies))))
    if request.is_websocket:
        headers += [("connection", "Upgrade"), ("upgrade", "websocket")]
    else:
        headers.append(("connection", "close"))
        if "chunked" in request.header("transfer-encoding").lower():
            headers.append(("transfer-encoding", "chunked"))
    # A client that is set up for the API sends its token as Authorization too.
    return [(name, value) for name, value in headers if not _SECRET.search(value)]


def _host_only(cookie: str) -> str:
    pair, *attributes = cookie.split(";")
    return ";".join(
        [pair, *(each for each in attributes if each.partition("=")[0].strip().lower() != "domain")]
    )


def for_visitor(request: Request, from_app: Headers) -> Headers:
    address, headers = request.address, []
    port = f"(:{address.port}){'?' if address.port == 80 else ''}"
    local = re.compile(rf"^(https?:)?//(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\]){port}(?=[/?#]|$)", re.I)
    is_chunked = any(name == "transfer-encoding" for name, _ in from_app)
    for name, value in _without(_NOT_FOR_THE_VISITOR, from_app):
        if name in ("location", "content-location"):
            headers.append((name, local.sub(address.origin, value)))
        elif name == "set-cookie":
            headers += [] if _is_ours(value) else [(name, _host_only(value))]
        elif not (name == "content-length" and is_chunked):
            headers.append((name, value))
    unstored = any(name == "cache-control" and "no-store" in value.lower() for name, value in from_app)
    return [
        *headers,
        # A cached page would not wake the session, and a cached script could become a service worker.
        ("cache-control", "no-store" if unstored else "private, no-cache"),
        ("content-security-policy", "frame-ancestors 'self'"),
        ("cross-origin-resource-policy", "same-origin"),
        ("origin-agent-cluster", "?1"),
    ]


def set_cookie(secret: str) -> tuple[str, str]:
    # Strict would withhold it at the end of the redirects from the console.
    return "set-cookie", f"{COOKIE}={secret}; Path=/; Secure; HttpOnly; SameSite=Lax"


def encoded(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
