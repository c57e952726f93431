"""Where a request came from."""

import ipaddress

from django.conf import settings


def client_address(forwarded_for: str, peer: str) -> str:
    """Only the entries that our own proxies added to X-Forwarded-For count."""
    forwarded = forwarded_for.split(",")
    trusted = 0 < settings.PROXY_HOPS <= len(forwarded)
    for text in (forwarded[-settings.PROXY_HOPS].strip() if trusted else "", peer):
        try:
            address = ipaddress.ip_address(text.partition(":")[0] if text.count(":") == 1 else text)
        except ValueError:
            continue
        if isinstance(address, ipaddress.IPv4Address):
            return str(address)
        # One subscriber has a whole /64, and could otherwise take a new address for each guess.
        return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
    return peer
