import pytest

from sessions.models import Event, Tenant, User
from sessions.people import bootstrap, tenants


def test_the_first_run_makes_the_operator_and_an_open_tenant(cast):
    operator = cast.api("operator")
    assert operator("GET", "/tenants/default").json()["exports"] == "open"
    assert [(m["username"], m["role"]) for m in operator.items("/tenants/default/members")] == [
        ("operator", "manager")
    ]


def test_a_deleted_default_tenant_stays_gone(cast):
    assert cast.api("operator")("DELETE", "/tenants/default").status_code == 204
    bootstrap.ensure_first_run()
    assert not Tenant.objects.filter(slug="default").exists()


@pytest.mark.parametrize(("who", "status"), [("operator", 201), ("manager", 403), ("member", 403)])
def test_who_may_create_a_tenant(cast, who, status):
    assert cast.api(who)("POST", "/tenants", {"slug": "new"}).status_code == status
    assert Tenant.objects.filter(slug="new", exports="reviewed").exists() == (status == 201)


@pytest.mark.parametrize(("who", "refusal"), [("operator", None), ("manager", 403), ("outsider", 404)])
@pytest.mark.parametrize(
    ("method", "body", "success"),
    [("GET", None, 200), ("PATCH", {"exports": "open"}, 200), ("DELETE", None, 204)],
)
def test_who_may_handle_a_tenant(cast, who, refusal, method, body, success):
    assert cast.api(who)(method, "/tenants/acme", body).status_code == (refusal or success)


@pytest.mark.parametrize(
    ("slug", "status"),
    [("acme", 409), ("", 422), ("a/b", 422), ("Upper", 422), ("x" * 64, 422), ("a\n", 422)],
)
def test_bad_slugs(cast, slug, status):
    assert cast.api("operator")("POST", "/tenants", {"slug": slug}).status_code == status


def test_an_inactive_tenant_refuses_its_members_until_it_is_active_again(cast):
    cast.api("operator")("PATCH", "/tenants/acme", {"active": False})
    assert cast.last_event() == ("tenant_changed", "operator", True)
    assert cast.api("member")("GET", "/me").json()["code"] == "tenant_inactive"
    assert cast.browser("member").get("/tenants/acme/members").status_code == 403
    assert cast.api("outsider")("GET", "/me").status_code == 200
    cast.api("operator")("PATCH", "/tenants/acme", {"active": True})
    assert cast.api("member")("GET", "/me").status_code == 200


@pytest.mark.parametrize(("exports", "revokes"), [(["open"], False), (["open", "reviewed"], True)])
def test_closing_exports_is_a_revocation(cast, exports, revokes):
    for value in exports:
        assert cast.api("operator")("PATCH", "/tenants/acme", {"exports": value}).json()["exports"] == value
    assert cast.last_event() == ("tenant_changed", "operator", revokes)


@pytest.mark.parametrize(("state", "status"), [("suspended", 409), ("quarantined", 409), ("ended", 204)])
def test_a_tenant_is_deleted_only_once_its_sessions_have_ended(cast, state, status):
    cast.session("acme/ci", state=state)
    assert cast.api("operator")("DELETE", "/tenants/acme").status_code == status


def test_deleting_a_tenant_keeps_people_and_events_but_not_services(cast):
    events = Event.objects.count()
    cast.api("operator")("DELETE", "/tenants/acme")
    assert Event.objects.count() == events + 1
    assert User.objects.filter(username="member").exists()
    assert not User.objects.filter(username="acme/ci").exists()
    assert cast.api("member")("GET", "/me").status_code == 401


def test_the_number_of_tenants_is_limited(cast, monkeypatch):
    monkeypatch.setattr(tenants, "MAX_TENANTS", 4)
    statuses = [cast.api("operator")("POST", "/tenants", {"slug": slug}).status_code for slug in "ab"]
    assert statuses == [201, 429]


def test_the_operator_creates_changes_and_deletes_a_tenant_in_the_console(cast):
    browser = cast.browser("operator")
    refused = browser.post("/admin/tenants", {"slug": "Not Valid", "exports": "open"})
    assert (refused.status_code, 'value="Not Valid"' in refused.text) == (422, True)
    browser.post("/admin/tenants", {"slug": "lab", "exports": "open", "join": "on"})
    assert cast.api("operator").items("/tenants/lab/members")[0]["username"] == "operator"
    browser.post("/admin/tenants/lab", {"exports": "reviewed"})
    assert Tenant.objects.filter(slug="lab", exports="reviewed", active=False).exists()
    browser.post("/admin/tenants/lab/delete")
    assert not Tenant.objects.filter(slug="lab").exists()
