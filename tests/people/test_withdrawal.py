"""Access that was withdrawn stays so, and strands nothing."""

import uuid
from importlib import import_module

import pytest
from django.apps import apps
from django.contrib.auth import HASH_SESSION_KEY
from django.contrib.auth.base_user import AbstractBaseUser
from django.test import Client

from sessions.models import Credential, Event, Session, User
from sessions.people import signin

MEMBERS, FORMER = "/tenants/acme/members", "/tenants/acme/former-members"


def is_signed_in(browser):
    return browser.get("/account").status_code == 200


def test_activation_brings_back_no_login_link_or_invitation(cast):
    operator, bystander = cast.api("operator"), cast.browser("member")
    for _ in range(2):
        browser, link = cast.browser("manager"), signin.issue_login_link("manager")
        invitation = cast.api("manager")("POST", "/tenants/acme/invitations", {}).json()["url"]
        assert (is_signed_in(browser), Client().get(invitation).status_code) == (True, 200)
        for active in (False, True):
            assert operator("PATCH", "/users/manager", {"active": active}).status_code == 200
        assert not is_signed_in(browser)
        assert Client().get(f"/login/link/{link}").status_code == 410
        assert Client().get(invitation).status_code == 404
    assert is_signed_in(bystander)


def test_activating_a_tenant_brings_back_no_invitation(cast):
    invitation = cast.api("manager")("POST", "/tenants/acme/invitations", {}).json()["url"]
    assert Client().get(invitation).status_code == 200
    for active in (False, True):
        assert cast.api("operator")("PATCH", "/tenants/acme", {"active": active}).status_code == 200
    assert Client().get(invitation).status_code == 404


def test_an_upgrade_ends_the_logins_of_inactive_users_alone(cast):
    browsers = {name: cast.browser(name) for name in ("member", "teammate")}
    for name, browser in browsers.items():
        as_released = AbstractBaseUser.get_session_auth_hash(User.objects.get(username=name))
        assert browser.session[HASH_SESSION_KEY] == as_released
    User.objects.filter(username="member").update(is_active=False)
    import_module("sessions.migrations.0013_login_generation").end_logins_of_inactive_users(apps, None)
    cast.api("operator")("PATCH", "/users/member", {"active": True})
    assert [is_signed_in(browser) for browser in browsers.values()] == [False, True]


@pytest.mark.parametrize("who", ["manager", "ci"])
def test_services_and_deactivated_people_do_not_count_as_managers(cast, who):
    operator, api = cast.api("operator"), cast.api(who)
    for name in ("ci", "teammate"):
        operator("PATCH", f"{MEMBERS}/{name}", {"role": "manager"})
    assert operator("PATCH", "/users/teammate", {"active": False}).json()["left_without_manager"] == []
    assert api("PATCH", f"{MEMBERS}/manager", {"role": "member"}).json()["code"] == "last_manager"
    assert api("DELETE", f"{MEMBERS}/manager").json()["code"] == "last_manager"
    assert operator("GET", "/users/manager/offboarding").json()["only_manager_of"] == ["acme"]
    operator("PATCH", "/users/teammate", {"active": True})
    assert api("DELETE", f"{MEMBERS}/manager").status_code == 204


@pytest.mark.parametrize(
    "change",
    [
        ("PATCH", "/users/manager", {"active": False}),
        ("POST", "/users/manager/offboarding", {}),
        ("PATCH", f"{MEMBERS}/manager", {"role": "member"}),
        ("DELETE", f"{MEMBERS}/manager"),
    ],
)
def test_the_operator_may_lock_out_the_last_manager_and_is_told(cast, change):
    operator, browser = cast.api("operator"), cast.browser("operator")

    def is_told():
        pages = ["no manager" in browser.get(page).text for page in (MEMBERS, "/admin/tenants")]
        return {*pages, not operator("GET", "/tenants/acme").json()["has_manager"]}

    operator("PATCH", f"{MEMBERS}/ci", {"role": "manager"})
    assert is_told() == {False}
    response = operator(*change)
    if change[1].startswith("/users/"):
        assert response.json()["left_without_manager"] == ["acme"]
    assert is_told() == {True}
    assert [event.tenant.slug for event in Event.objects.filter(kind="last_manager_lost")] == ["acme"]
    assert cast.api("ci")("PATCH", f"{MEMBERS}/member", {"role": "manager"}).status_code == 200
    assert is_told() == {False}


@pytest.mark.parametrize(
    ("who", "former", "heir", "status"),
    [
        ("manager", "member", "teammate", 200),
        ("operator", "member", "ci", 200),
        ("teammate", "member", "teammate", 403),
        ("outsider", "member", "teammate", 404),
        ("manager", "member", "outsider", 422),
        ("manager", "member", "member", 422),
        ("manager", "member", "reviewer", 422),
        ("manager", "teammate", "manager", 404),
        ("manager", "operator", "manager", 404),
    ],
)
def test_who_may_transfer_whose_sessions_to_whom(cast, who, former, heir, status):
    manager = cast.api("manager")
    theirs = [cast.session("member"), cast.session("member", state="ended")]
    others = [cast.session("member", "rival"), cast.session("teammate"), cast.session("operator")]
    cast.api("operator")("PATCH", "/users/reviewer", {"active": False})
    manager("DELETE", f"{MEMBERS}/member")
    assert manager.items(FORMER) == [{"username": "member", "service": False, "session_count": 1}]

    assert cast.api(who)("POST", f"{FORMER}/{former}/transfer", {"transfer_to": heir}).status_code == status
    moved = status == 200
    owners = [Session.objects.get(pk=each.pk).owner.name for each in theirs + others]
    assert owners == [heir if moved else "member"] * 2 + ["member", "teammate", "operator"]
    assert (cast.last_event() == ("session_transferred", who, True)) == moved
    assert (manager.items(FORMER) == []) == moved


def test_a_transferred_session_keeps_only_shared_credentials(cast):
    manager, session = cast.api("manager"), cast.session("member")
    for name, api in (("own", cast.api("member")), ("team", manager), ("taken", manager)):
        body = {"name": name, "env": name.upper(), "hosts": ["api.example.com"], "secret": "s"}
        assert api("POST", "/credentials", body | {"shared": name != "own"}).status_code == 201
    for credential in Credential.objects.all():
        session.grants.create(credential=credential, name=credential.name, env=credential.env)
    assert manager("PATCH", "/credentials/taken", {"shared": False}).status_code == 200
    manager("DELETE", f"{MEMBERS}/member")
    manager("POST", f"{FORMER}/member/transfer", {"transfer_to": "manager"})
    shown = manager("GET", f"/sessions/{session.id}").json()
    assert (shown["credentials"], shown["withdrawn_credentials"]) == (["team"], ["own", "taken"])


@pytest.mark.parametrize("has_another", [False, True])
def test_only_its_members_learn_that_a_tenant_is_deactivated(cast, has_another):
    operator, session = cast.api("operator"), cast.session("member")
    if has_another:
        operator("POST", "/tenants/rival/members", {"username": "member"})
    operator("PATCH", "/tenants/acme", {"active": False})
    member, outsider = cast.browser("member"), cast.browser("outsider")
    by_id = [f"/{kind}/{uuid.uuid4()}" for kind in ("uploads", "jobs", "artifacts", "publications")]
    for path in ("/", "/?tenant=acme", "/account", MEMBERS, f"/sessions/{session.id}", *by_id):
        assert "has deactivated" in member.get(path).text, path
        assert "has deactivated" not in outsider.get(path).text, path
    assert [browser.get(MEMBERS).status_code for browser in (member, outsider)] == [403, 404]
    assert cast.api("member")("GET", "/sessions").json()["code"] == "tenant_inactive"
    assert cast.api("outsider")("GET", MEMBERS).json()["detail"] == "No such tenant."
    assert operator("GET", f"/sessions/{session.id}").json()["revocation"]["code"] == "tenant_inactive"
