"""Which addresses count as the public internet. The rest need an operator's `private` rule."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from runtimes.base.hosts import is_address

# Listed here, since what `ipaddress` calls global differs between Python releases.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
        *("192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15"),
        *("198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3"),
        "168.63.129.16/32",  # Azure's host agent, on an address that looks public.
        "2001::/23",  # Includes Teredo, which holds an IPv4 address.
        "2002::/16",  # 6to4, likewise.
        *("2001:db8::/32", "3fff::/20"),
    )
]
# Outside this lie loopback, link-local, unique local, multicast, and the mapped and NAT64 forms of IPv4.
_GLOBAL_UNICAST = ip_network("2000::/3")
_ISATAP = (0x00005EFE, 0x02005EFE)
_INTERNAL_SUFFIXES = (".internal", ".local", ".localhost", ".localdomain", ".arpa")


def is_public(text: str) -> bool:
    address: IPv4Address | IPv6Address = ip_address(text)
    if address.version == 6 and (
        address not in _GLOBAL_UNICAST or int(address) >> 32 & 0xFFFFFFFF in _ISATAP
    ):
        return False
    return not any(address in network for network in _NOT_PUBLIC)


def looks_public(host: str) -> bool:
    """As far as its spelling tells, with no look-up."""
    return is_public(host) if is_address(host) else "." in host and not host.endswith(_INTERNAL_SUFFIXES)


def is_this_machine(text: str) -> bool:
    """A public address of our own leads to services that the firewall in front hides. It sends nothing."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in text else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((text, 9))
            return ip_address(probe.getsockname()[0]) == ip_address(text)
    except OSError:
        return False
