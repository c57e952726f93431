"""A secret goes without TLS only to an address that the operator has marked private."""

import pytest

from runtimes.base.hosts import Destination
from runtimes.gateway.route import Route
from runtimes.protocol.leases import Denied, Secret
from sessions.models import Credential
from tests.egress.support import CURL, SECRET, add_credential
from tests.people.conftest import cast  # noqa: F401
from tests.servers import Server
from tests.stack import Stack

PLAIN = "http://inner.example.com:8080"
NEW = {"name": "key", "env": "API_KEY", "secret": SECRET}
RULE = {"host": "inner.example.com", "port": 8080}


def test_a_plain_host_needs_the_operators_private_rule(cast):  # noqa: F811
    member = cast.api("member")
    assert member("POST", "/credentials", NEW | {"hosts": ["inner.example.com"]}).status_code == 201

    def attempts():
        fields = {"hosts": ["api.example.com", PLAIN], "secret": SECRET}
        return member("POST", "/credentials", NEW | fields | {"name": "new"}), member(
            "PATCH", "/credentials/key", fields
        )

    for who, rule in [("manager", RULE), ("operator", RULE | {"port": 80, "private": True})]:
        assert cast.api(who)("POST", "/egress-rules?tenant=acme", rule).status_code == 201
        for response in attempts():
            assert (response.status_code, response.json()["field"]) == (422, "hosts")
            assert f"{PLAIN} would get the secret without TLS" in response.json()["detail"]
    form = NEW | {"name": "new", "kind": "static", "hosts": PLAIN}
    assert (
        "would get the secret without TLS"
        in cast.browser("member").post("/tenants/acme/credentials/new", form).text
    )
    assert [credential.hosts for credential in Credential.objects.all()] == [["inner.example.com"]]

    cast.api("operator")("POST", "/egress-rules?tenant=acme", RULE | {"private": True})
    assert [response.json()["insecure_hosts"] for response in attempts()] == [[], []]


def test_a_stored_plain_host_stays_and_is_flagged(cast):  # noqa: F811
    member, page = cast.api("member"), lambda: cast.browser("member").get("/tenants/acme/credentials").text
    member("POST", "/credentials", NEW | {"hosts": ["api.example.com"]})
    assert "The secret is not sent" not in page()
    Credential.objects.update(hosts=["api.example.com", PLAIN])
    assert f"The secret is not sent to {PLAIN}" in page()
    rotated = member("PATCH", "/credentials/key", {"secret": "another"}).json()
    assert (rotated["hosts"], rotated["insecure_hosts"]) == (["api.example.com", PLAIN], [PLAIN])


def test_only_a_public_address_without_tls_is_refused_a_secret():
    to, secrets = Destination("api.example.com", 80), [Secret("id", "key", "placeholder", [], SECRET)]
    Route(to, tls=True, public=True).require_protected(secrets)
    Route(to, tls=False, public=False).require_protected(secrets)
    Route(to, tls=False, public=True).require_protected([])
    with pytest.raises(Denied, match="not sent to a public address without TLS"):
        Route(to, tls=False, public=True).require_protected(secrets)


@pytest.mark.soak
def test_the_gateway_withholds_the_secret_from_a_host_that_turns_out_public():
    # Behind the host's own proxy, which is all that is connected to, a name that does not resolve is public.
    with Server(tls=False) as proxy:
        stack = Stack()
        stack.env["http_proxy"] = f"http://127.0.0.1:{proxy.port}"
        with stack:
            operator, url = stack.operator, "http://far.example.org"
            operator.ok("POST", "/egress-rules", host="far.example.org", private=True)
            add_credential(operator, proxy, hosts=[url])
            session = operator.session(credentials=["key"])
            assert "not sent to a public address without TLS" in session.sh(f"{CURL} {url}")
            assert session.sh(f"curl -s {url}") == "ok"
            assert proxy.authorizations() == [None]
