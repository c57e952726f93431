"""Where the secrets in a mirror's URL go, and where they do not. Nothing here connects."""

import importlib
import random
import string

import pytest
from django.apps import apps

from runtimes.base.hosts import Destination
from runtimes.base.mirror_urls import Mirror
from runtimes.base.tools import SetupError
from runtimes.gateway import mirror_requests, mirrors
from runtimes.gateway.redaction import Unredactable, redact
from runtimes.gateway.route import Route
from runtimes.images.apt_sources import Source, errors_without_tokens
from runtimes.protocol.leases import Denied, Lease
from sessions.egress import packages
from sessions.models import EgressRule, Tenant
from tests.egress.repositories import basic
from tests.people.conftest import cast  # noqa: F401

MIRROR = Mirror("pip1", "https://me:p%40ssword@mirror.example.com/internal/simple?key=query-secret")
TOP = "/stockade-pip1-1"


def prepared(target, method="GET", mirror=MIRROR, headers=(), **route):
    route = Route(**{"to": mirror.destination, "tls": mirror.tls} | route)
    lease = Lease(1, 1, 0, mirrors=[mirror])
    return mirror_requests.prepare(lease, route, method.encode(), target.encode(), list(headers))


@pytest.mark.parametrize(
    ("method", "target", "sent", "with_login"),
    [
        ("GET", f"{TOP}/simple/a/", "/internal/simple/a/?key=query-secret", True),
        ("GET", f"/files{TOP}/a.whl?key=own", "/files/internal/a.whl?key=own", True),
        ("GET", "/a.whl?t=stockade-pip1-1", "/a.whl?t=internal&key=query-secret", True),
        ("GET", f"{TOP}/simple{TOP}/", f"/internal/simple{TOP}/?key=query-secret", True),
        ("GET", f"{TOP}/admin?q=stockade-pip1-password", "/internal/admin?q=stockade-pip1-password", False),
        ("GET", f"{TOP}/simple/%2e%2e/admin", "/internal/simple/%2e%2e/admin", False),
        ("GET", "/admin;.whl", "/admin;.whl", False),
        ("PUT", f"{TOP}/simple/a.whl", "/internal/simple/a.whl", False),
        ("TRACE", f"{TOP}/simple/", f"{TOP}/simple/", False),
    ],
)
def test_secrets_go_only_where_an_installer_would_send_them(method, target, sent, with_login):
    request = prepared(target, method)
    assert request.target.decode() == sent
    assert request.headers == [(b"Authorization", basic("me", "p@ssword").encode())] * with_login


def test_a_login_yields_to_the_requests_own_and_never_goes_public_in_clear():
    own = [(b"authorization", b"Bearer mine")]
    assert prepared(f"{TOP}/simple/", headers=[*own, (b"Range", b"bytes=9-12")]).headers == own
    plain = Mirror("pip1", MIRROR.url.replace("https", "http"))
    assert prepared(f"{TOP}/simple/", mirror=plain, public=False).headers
    assert not prepared(f"{TOP}/simple/", mirror=plain, public=True).headers


@pytest.mark.parametrize("route", [{"to": Destination("other.example.com", 443)}, {"tls": False}])
def test_a_placeholder_opens_no_other_origin(route):
    with pytest.raises(Denied, match="needs the preset"):
        prepared(f"{TOP}/simple/", **route)


def test_a_path_that_is_an_ordinary_word_spoils_no_page_or_package():
    page = b'{"internal-slot": "1", "tarball": "/internal/internal-slot/-/internal-slot-1.tgz"}'
    patterns = prepared(f"{TOP}/simple/a/").body_patterns(200, [])
    assert redact(page, patterns) == page.replace(b"/internal/", f"{TOP}/".encode())
    download = prepared(f"{TOP}/a.whl.metadata")
    assert not download.body_patterns(200, [])
    assert download.body_patterns(200, [(b"Content-Type", b"text/html")])
    with pytest.raises(Unredactable):
        download.body_patterns(206, [(b"Content-Type", b"text/html")])
    assert b"internal" not in redact(b"No internal here", download.body_patterns(404, []))


def test_any_token_is_hidden_and_a_link_with_it_leads_back():
    chance = random.Random(1)
    for _ in range(200):
        token = "".join(
            chance.choices(string.ascii_letters + string.digits + "-_~=", k=chance.randint(8, 40))
        )
        before = "".join(
            chance.sample(["/api", "/pypi", "/team", "/12", "/a-longer-name"], chance.randint(0, 3))
        )
        mirror = Mirror("pip1", f"https://mirror.example.com{before}/{token}/simple/")
        link = chance.choice([f"{before}/{token}/files/a.whl", f"/download/v1/{token}/a.whl"])
        shown = redact(link.encode(), prepared(mirror.guest_path, mirror=mirror).body_patterns(200, []))
        assert token not in mirror.guest_url + shown.decode()
        assert prepared(shown.decode(), mirror=mirror).target.decode() == link


@pytest.mark.parametrize("path", ["", "/", "/simple", "/debian-security", "/root/pypi/+simple/"])
def test_a_conventional_url_has_no_secrets(path):
    mirror = Mirror("pip1", f"https://mirror.example.com{path}")
    assert (mirror.guest_url, mirror.secrets) == (mirror.url, {})


def test_apts_errors_lose_the_token():
    sources = [Source("https://me:pw@mirror.example.com/T0ken/debian/", "stable", ("main",))]
    with pytest.raises(SetupError) as raised, errors_without_tokens(sources):
        raise SetupError("https://mirror.example.com/T0ken/debian/InRelease mirror.example.com_T0ken_debian")
    assert str(raised.value).count("stockade-apt1-1") == 2


def test_private_mirrors_are_named_when_the_preset_is_added(cast, monkeypatch):  # noqa: F811
    found = mirrors.of_tools("https://me:pw@10.0.0.1/T0ken/simple", "")
    monkeypatch.setattr(mirrors, "discover", lambda: found)
    for who, advice in [
        ("manager", "Ask the operator to add the preset"),
        ("operator", "Add the preset with"),
    ]:
        refused = cast.api(who)("POST", "/egress-rules?tenant=acme", {"preset": "packages"})
        assert refused.status_code == 422
        page = cast.browser(who).post("/tenants/acme/network/packages", follow=True)
        for text in (refused.json()["detail"], page.text):
            assert "Nothing would install from 10.0.0.1:443" in text
            assert advice in text
        assert "T0ken" not in cast.browser(who).get("/tenants/acme/network/packages").text
    assert not EgressRule.objects.exists()


def test_a_rule_of_an_earlier_release_has_its_token_sealed(cast):  # noqa: F811
    url = "https://mirror.example.com/T0ken/simple"
    env = {"PIP_INDEX_URL": url, "UV_DEFAULT_INDEX": url, "NPM_CONFIG_REGISTRY": "https://npm.example.com/"}
    rule = Tenant.objects.get(slug="acme").egress_rules.create(preset="packages", destinations=[], env=env)
    importlib.import_module("sessions.migrations.0012_sealed_mirrors").seal_mirror_tokens(apps, None)
    rule.refresh_from_db()
    assert rule.env == {name: value.replace("T0ken", "stockade-pip1-1") for name, value in env.items()}
    assert packages.mirrors_of([rule]) == [Mirror("pip1", url)]
