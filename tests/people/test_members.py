import pytest
from django.test import Client

from sessions.models import Share, User
from sessions.people import members

MEMBERS = "/tenants/acme/members"


def signs_in(username, password):
    return Client().post("/login", {"username": username, "password": password}).status_code == 302


@pytest.mark.parametrize(
    ("who", "person", "service"),
    [("operator", 201, 201), ("manager", 403, 201), ("reviewer", 403, 403), ("outsider", 404, 404)],
)
def test_who_may_add_people_and_services(cast, who, person, service):
    assert cast.api(who)("POST", MEMBERS, {"username": "new"}).status_code == person
    assert cast.api(who)("POST", MEMBERS, {"username": "bot", "service": True}).status_code == service


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"username": "System"}, "name_reserved"),
        ({"username": "operator", "service": True}, "name_reserved"),
        ({"username": "rival/ci"}, "invalid"),
        ({"username": ".."}, "invalid"),
        ({"username": "member"}, "member_exists"),
        ({"username": "CI"}, "member_exists"),
        ({"username": "Member", "service": True}, "member_exists"),
        ({"username": "bot", "service": True, "role": "reviewer"}, "invalid"),
        ({"username": "bot", "service": True, "password": "a long enough phrase"}, "invalid"),
        ({"username": "new", "password": "short"}, "weak_password"),
        ({"username": "outsider", "password": "not their own password"}, "user_exists"),
    ],
)
def test_a_refused_member_leaves_no_account_behind(cast, body, code):
    accounts = User.objects.count()
    assert cast.api("operator")("POST", MEMBERS, body).json()["code"] == code
    assert User.objects.count() == accounts


def test_a_service_name_belongs_to_its_tenant_alone(cast):
    for name in ("ci", "member"):
        added = cast.api("outsider")("POST", "/tenants/rival/members", {"username": name, "service": True})
        assert (added.json()["username"], added.json()["service"]) == (name, True)


def test_a_person_can_be_added_to_a_second_tenant_with_the_password_that_they_have(cast):
    body = {"username": "outsider", "password": cast.password}
    assert cast.api("operator")("POST", MEMBERS, body).status_code == 201
    assert cast.api("outsider")("GET", MEMBERS).status_code == 404, "A token stays within its own tenant."
    assert cast.browser("outsider").get("/tenants/acme/members").status_code == 200


@pytest.mark.parametrize(("who", "status"), [("operator", 200), ("manager", 403), ("member", 403)])
def test_only_the_operator_sets_a_password_over_the_api(cast, who, status):
    assert cast.api(who)("PATCH", f"{MEMBERS}/member", {"password": "another phrase"}).status_code == status
    assert signs_in("member", "another phrase") == (status == 200)


def test_a_managers_token_cannot_set_even_their_own_password(cast):
    assert (
        cast.api("manager")("PATCH", f"{MEMBERS}/manager", {"password": "another phrase"}).status_code == 403
    )


@pytest.mark.parametrize(
    ("who", "refusal"), [("operator", None), ("manager", None), ("member", 403), ("outsider", 404)]
)
def test_who_may_change_roles_and_remove(cast, who, refusal):
    assert cast.api(who)("PATCH", f"{MEMBERS}/member", {"role": "reviewer"}).status_code == (refusal or 200)
    assert (cast.last_event() == ("role_changed", who, True)) == (refusal is None)
    assert cast.api(who)("DELETE", f"{MEMBERS}/teammate").status_code == (refusal or 204)
    assert (cast.last_event() == ("member_removed", who, True)) == (refusal is None)


def test_the_last_manager_cannot_step_down(cast):
    manager = cast.api("manager")
    assert manager("PATCH", f"{MEMBERS}/manager", {"role": "member"}).json()["code"] == "last_manager"
    assert manager("DELETE", f"{MEMBERS}/manager").json()["code"] == "last_manager"
    manager("PATCH", f"{MEMBERS}/member", {"role": "manager"})
    assert manager("DELETE", f"{MEMBERS}/manager").status_code == 204


def test_removal_takes_tokens_and_shares_in_that_tenant_alone(cast):
    operator = cast.api("operator")
    operator("POST", "/tenants/rival/members", {"username": "member"})
    elsewhere = operator("POST", "/tenants/rival/tokens", {"username": "member"}).json()["token"]
    for session in (cast.session("teammate"), cast.session("outsider", "rival")):
        assert (
            operator("PUT", f"/sessions/{session.id}/shares/member", {"access": "watch"}).status_code == 200
        )
    cast.api("manager")("DELETE", f"{MEMBERS}/member")
    operator("POST", MEMBERS, {"username": "member"})
    assert cast.api("member")("GET", "/me").status_code == 401
    assert cast.api(elsewhere)("GET", "/me").status_code == 200
    assert [share.content_object.tenant.slug for share in Share.objects.all()] == ["rival"]


@pytest.mark.parametrize(
    ("heir", "status", "owner"),
    [
        ("teammate", 204, "teammate"),
        ("ci", 204, "ci"),
        ("outsider", 422, "member"),
        ("member", 422, "member"),
    ],
)
def test_sessions_pass_only_to_another_member(cast, heir, status, owner):
    session, elsewhere = cast.session("member"), cast.session("member", "rival")
    assert cast.api("manager")("DELETE", f"{MEMBERS}/member?transfer_to={heir}").status_code == status
    session.refresh_from_db()
    elsewhere.refresh_from_db()
    assert (session.owner.name, elsewhere.owner.name) == (owner, "member")
    assert (cast.api("member")("GET", "/me").status_code == 200) == (status == 422)


def test_the_number_of_members_is_limited(cast, monkeypatch):
    monkeypatch.setattr(members, "MAX_MEMBERS", 6)
    assert [cast.api("operator")("POST", MEMBERS, {"username": n}).status_code for n in "ab"] == [201, 429]


@pytest.mark.parametrize(("who", "status"), [("operator", 200), ("manager", 403)])
def test_who_may_deactivate_a_person(cast, who, status):
    browser = cast.browser("member")
    assert cast.api(who)("PATCH", "/users/member", {"active": False}).status_code == status
    still_in = status != 200
    assert (cast.last_event() == ("user_deactivated", who, True)) != still_in
    assert (cast.api("member")("GET", "/me").status_code == 200) == still_in
    assert (browser.get("/account").status_code == 200) == still_in
    assert signs_in("member", cast.password) == still_in


def test_the_operator_cannot_be_deactivated(cast):
    assert cast.api("operator")("PATCH", "/users/operator", {"active": False}).status_code == 409


def test_a_manager_runs_the_tenant_from_the_console(cast):
    browser, session = cast.browser("manager"), cast.session("member")
    browser.post("/tenants/acme/members/services", {"service-username": "bot", "service-role": "member"})
    browser.post("/tenants/acme/members/bot/role", {"role": "manager"})
    assert "1 session<" in browser.get("/tenants/acme/members/member/remove").text
    browser.post("/tenants/acme/members/member/remove", {"transfer_to": "bot"})
    roles = {member["username"]: member["role"] for member in cast.api("manager").items(MEMBERS)}
    session.refresh_from_db()
    assert (roles["bot"], "member" in roles, session.owner.name) == ("manager", False, "bot")
