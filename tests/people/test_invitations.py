from urllib.parse import urlsplit

import pytest
from django.test import Client
from django.utils import timezone

from sessions.models import Invitation, Member, User
from sessions.people import invitations

INVITATIONS = "/tenants/acme/invitations"
NEWCOMER = {"username": "newcomer", "password": "a phrase of my own", "again": "a phrase of my own"}


@pytest.fixture
def link(cast):
    return urlsplit(cast.api("manager")("POST", INVITATIONS, {"role": "reviewer"}).json()["url"]).path


@pytest.mark.parametrize(
    ("who", "refusal"), [("operator", None), ("manager", None), ("reviewer", 403), ("outsider", 404)]
)
def test_who_may_invite_list_and_revoke(cast, link, who, refusal):
    api, invitation = cast.api(who), Invitation.objects.get()
    assert api("POST", INVITATIONS, {"role": "member"}).status_code == (refusal or 201)
    assert api("GET", INVITATIONS).status_code == (refusal or 200)
    assert link.rpartition("/")[2] not in api("GET", INVITATIONS).text
    assert api("DELETE", f"{INVITATIONS}/{invitation.id}").status_code == (refusal or 204)
    assert Client().get(link).status_code == (200 if refusal else 404)


def test_a_new_person_joins_once(cast, link):
    browser = Client()
    assert "Join acme" in browser.get(link).text
    assert browser.post(link, NEWCOMER).status_code == 302
    assert browser.get("/tenants/acme/members").status_code == 200
    assert Member.objects.get(user__username="newcomer").role == "reviewer"
    assert Client().post(link, NEWCOMER | {"username": "second"}).status_code == 404


def test_someone_signed_in_joins_as_themself(cast, link):
    assert cast.browser("outsider").post(link).status_code == 302
    assert Member.objects.get(user__username="outsider", tenant__slug="acme").role == "reviewer"


def test_a_member_does_not_spend_it_or_change_role(cast, link):
    assert cast.browser("member").post(link).status_code == 409
    assert Member.objects.get(user__username="member").role == "member"
    assert Client().get(link).status_code == 200


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"username": "Outsider"}, "is taken"),
        ({"username": "system"}, "is reserved"),
        ({"username": "ci"}, "already has a member"),
        ({"password": "password", "again": "password"}, "too common"),
        ({"again": "something else"}, "differ"),
    ],
)
def test_a_mistake_keeps_the_name_typed_and_the_link(cast, link, mistake, words):
    typed, accounts = NEWCOMER | mistake, User.objects.count()
    page = Client().post(link, typed).text
    assert words in page
    assert f'value="{typed["username"]}"' in page
    assert User.objects.count() == accounts
    assert Client().post(link, NEWCOMER).status_code == 302


def test_it_expires(cast, link):
    Invitation.objects.update(expires_at=timezone.now())
    assert Client().post(link, NEWCOMER).status_code == 404
    assert cast.api("manager").items(INVITATIONS) == []


@pytest.mark.parametrize(
    "change",
    [
        ("PATCH", "/tenants/acme/members/manager", {"role": "member"}),
        ("DELETE", "/tenants/acme/members/manager"),
        ("PATCH", "/users/manager", {"active": False}),
        ("PATCH", "/tenants/acme", {"active": False}),
    ],
)
def test_it_ends_with_the_authority_behind_it(cast, link, change):
    assert cast.api("operator")(*change).status_code == {"PATCH": 200, "DELETE": 204}[change[0]]
    assert Client().post(link, NEWCOMER).status_code == 404


def test_open_invitations_are_limited(cast, monkeypatch):
    monkeypatch.setattr(invitations, "MAX_OPEN_INVITATIONS", 1)
    assert [cast.api("manager")("POST", INVITATIONS, {}).status_code for _ in "ab"] == [201, 429]
