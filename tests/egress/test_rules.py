"""Names, addresses and rules, as pure functions. Nothing here makes a connection."""

import random
import string
from contextlib import suppress

import pytest

from runtimes.base import hosts
from runtimes.base.hosts import Destination
from runtimes.gateway.addresses import is_public
from runtimes.protocol.leases import Denied, Lease, Rule


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "127.0.0.1", "127.9.9.9", "10.1.2.3", "172.16.0.1", "172.31.255.255", "192.168.1.1"),
        *(
            "169.254.169.254",
            "100.100.100.200",
            "168.63.129.16",
            "192.0.0.192",
            "224.0.0.1",
            "255.255.255.255",
        ),
        *("::", "::1", "fe80::1", "fd00:ec2::254", "fec0::1", "ff02::1"),
        *("::ffff:127.0.0.1", "::ffff:8.8.8.8", "::10.0.0.1", "64:ff9b::a9fe:a9fe", "2002:7f00:1::"),
        *("2001:0:4136:e378::1", "2a00:1::5efe:10.0.0.1"),
    ],
)
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    "address", ["1.1.1.1", "172.15.255.255", "172.32.0.0", "100.128.0.0", "2606:4700::1"]
)
def test_addresses_that_are_public(address):
    assert is_public(address)


def test_a_host_has_one_spelling():
    for text, normal in [
        ("API.Example.com.", "api.example.com"),
        ("bücher.example.com", "xn--bcher-kva.example.com"),
        ("[0:0::1]", "::1"),
    ]:
        assert hosts.normal_host(text) == normal
    for text in (
        "2130706433",
        "0x7f.1",
        "127.1",
        "0177.0.0.1",
        "fe80::1%eth0",
        "a..b",
        "a b",
        "a\n",
        "-a",
        "",
        "a@b",
    ):
        with pytest.raises(ValueError, match="not a host name"):
            hosts.normal_host(text)


def test_parsing_is_stable_and_fails_only_with_value_error():
    rng, parsed = random.Random(3), 0
    for _ in range(20_000):
        text = "".join(rng.choices(string.hexdigits + "..::[]%@xé\u3002*-", k=rng.randrange(1, 12)))
        with suppress(ValueError):
            to = hosts.destination(text, 443)
            assert hosts.destination(str(to), 1) == to
            parsed += 1
    assert parsed > 1000


def test_what_a_lease_admits():
    def admits(host, port=443, only_hosts=None):
        rules = [Rule("*.example.com", None, False), Rule("db.example.org", 5432, True)]
        try:
            return Lease(1, 1, 0, rules=rules, only_hosts=only_hosts).admit(Destination(host, port))
        except Denied as denial:
            return denial.reason

    assert admits("a.example.com") is admits("a.b.example.com", 80) is False
    assert admits("db.example.org", 5432) is True
    for host, port in [
        ("example.com", 443),
        ("badexample.com", 443),
        ("a.example.com", 22),
        ("db.example.org", 443),
    ]:
        assert admits(host, port) == "no_rule"
    assert admits("a.example.com", only_hosts=["a.example.com"]) is False
    assert (
        admits("b.example.com", only_hosts=["a.example.com"])
        == admits("a.example.com", only_hosts=[])
        == "not_in_session"
    )
    assert admits("example.net", only_hosts=["example.net"]) == "no_rule"
