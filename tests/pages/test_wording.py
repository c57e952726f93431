"""States that a real installation does not reach at will, rendered without a browser."""

import pytest
from django.template.loader import render_to_string
from django.utils import timezone

from console.admin.health import health_context
from runtimes.base.hosts import Destination
from runtimes.gateway import mirrors
from sessions.models import EgressRule
from tests.people.conftest import Cast

PACKAGES = "/tenants/acme/network/packages"


@pytest.fixture
def cast(db):
    return Cast()


def test_only_the_operator_confirms_a_preset_with_private_addresses(cast, monkeypatch):
    monkeypatch.setattr(mirrors, "discover", lambda: mirrors.Mirrors([Destination("127.0.0.1", 8443)], {}))
    manager, operator = cast.browser("manager"), cast.browser("operator")
    shown = manager.get(PACKAGES).text
    assert "Only the operator can allow that." in shown
    assert "button primary" not in shown
    manager.post(PACKAGES, {"private": "true"})
    assert not EgressRule.objects.exists()

    assert 'name="private" value="true"' in operator.get(PACKAGES).text
    assert operator.post(f"{PACKAGES}?next=//example.com", {"private": "true"}).url == "/tenants/acme/network"
    rule = EgressRule.objects.get()
    assert (rule.hosts, rule.private) == (["127.0.0.1:8443"], True)


@pytest.mark.parametrize(
    ("host", "port", "reason", "shown_as"),
    [
        ("*", 0, "no_rule", "Many other hosts"),
        ("*", 0, "private_address", "Many other hosts"),
        ("api.example.com", 443, "bad_certificate", "Its certificate could not be trusted."),
        ("<b>.example.com", 443, "bad_request", "&lt;b&gt;.example.com:443"),
    ],
)
def test_a_denial_that_no_rule_would_help_has_no_allow_button(cast, host, port, reason, shown_as):
    now = timezone.now()
    cast.session("member").denials.create(host=host, port=port, reason=reason, first_at=now, last_at=now)
    shown = cast.browser("operator").get("/tenants/acme/network").text
    assert shown_as in shown
    assert "network/allow" not in shown
    assert shown_as not in cast.browser("teammate").get("/tenants/acme/network").text


@pytest.mark.parametrize("kind", ["image", "runtime"])
def test_a_session_says_that_a_revocation_cost_its_memory(cast, kind):
    session = cast.session("member")
    session.limits = {"cpus": 1, "memory_mb": 1024, "disk_mb": 1024, "processes": 64}
    session.last_resume = {"memory": False, "reason": f"{kind}_revoked", "detail": None, "revoked": []}
    session.save()
    assert (
        f"Memory from a revoked {kind}" in cast.browser("member").get(f"/sessions/{session.id}/events").text
    )


def test_a_command_in_the_health_pages_advice_is_shown_as_code(db):
    build = {"warning": "The <old> build. Run `stockade upgrade-gvisor`."}
    context = health_context() | {"catalog": {"builds": [build]}, "min_free_mb": 1}
    shown = render_to_string("admin/health_parts.html", context)
    assert "The &lt;old&gt; build. Run <code>stockade upgrade-gvisor</code>." in shown
