import re
from datetime import timedelta

import pytest
from django.utils import timezone

from sessions.models import Event, Token
from sessions.people import tokens

TOKENS = "/tenants/acme/tokens"


@pytest.mark.parametrize(
    ("who", "holder", "status"),
    [
        ("member", "member", 201),
        ("member", "teammate", 403),
        ("member", "ci", 403),
        ("ci", "ci", 201),
        ("manager", "manager", 201),
        ("manager", "ci", 201),
        ("manager", "member", 403),
        ("manager", "outsider", 404),
        ("manager", "operator", 404),
        ("outsider", "ci", 404),
        ("operator", "member", 201),
    ],
)
def test_who_may_issue_a_token_for_whom(cast, who, holder, status):
    response = cast.api(who)("POST", TOKENS, {"username": holder})
    assert response.status_code == status
    if status == 201:
        me = cast.api(response.json()["token"])("GET", "/me").json()
        assert (me["username"], me["tenant"], me["operator"]) == (holder, "acme", False)


@pytest.mark.parametrize(
    ("who", "holders"),
    [
        ("member", {"member"}),
        ("manager", {"manager", "ci"}),
        ("operator", {"manager", "reviewer", "member", "teammate", "ci"}),
    ],
)
def test_one_sees_and_revokes_only_the_tokens_that_one_could_issue(cast, who, holders):
    assert {token["username"] for token in cast.api(who).items(TOKENS)} == holders
    everyones = cast.api("operator").items(TOKENS)
    for token in sorted(everyones, key=lambda token: token["username"] == who):
        revocable = token["username"] in holders
        assert cast.api(who)("DELETE", f"{TOKENS}/{token['id']}").status_code == (204 if revocable else 404)
        assert cast.api(token["username"])("GET", "/me").status_code == (401 if revocable else 200)
    assert cast.last_event() == ("token_revoked", who, True)


def test_the_operators_member_token_is_not_an_operator_token(cast):
    api = cast.api(cast.api("operator")("POST", "/tenants/default/tokens", {}).json()["token"])
    assert api("GET", "/me").json()["operator"] is False
    assert api("POST", "/tenants", {"slug": "new"}).status_code == 403
    assert api("GET", "/operator-tokens").status_code == 403
    assert api("GET", TOKENS).status_code == 404


def test_an_operator_token_can_be_revoked(cast):
    spare = cast.api(tokens.issue_operator_token())
    path = f"/operator-tokens/{spare('GET', '/me').json()['token_id']}"
    assert cast.api("manager")("DELETE", path).status_code == 403
    assert cast.api("operator")("DELETE", path).status_code == 204
    assert spare("GET", "/me").status_code == 401


def test_no_secret_is_stored(cast):
    stored = str([*Token.objects.values(), *Event.objects.values()])
    assert not any(secret.removeprefix("stk_") in stored for secret in cast.tokens.values())


def test_a_token_expires_and_cannot_issue_one_that_outlives_it(cast):
    def in_days(days):
        return {"expires_at": (timezone.now() + timedelta(days=days)).isoformat()}

    assert cast.api("member")("POST", TOKENS, in_days(-1)).json()["field"] == "expires_at"
    issued = cast.api("member")("POST", TOKENS, in_days(1)).json()
    brief = cast.api(issued["token"])
    assert brief("POST", TOKENS, in_days(2)).json()["field"] == "expires_at"
    assert brief("POST", TOKENS, {}).json()["expires_at"] == issued["expires_at"]
    Token.objects.filter(id=issued["id"]).update(expires_at=timezone.now())
    assert brief("GET", "/me").json()["code"] == "token_expired"


def test_recognising_a_token_takes_one_query_and_writes_once_a_minute(cast, django_assert_num_queries):
    for expected in (2, 1):
        with django_assert_num_queries(expected):
            cast.api("member")("GET", "/me")
    Token.objects.update(last_used_at=timezone.now() - timedelta(seconds=61))
    with django_assert_num_queries(2):
        cast.api("member")("GET", "/me")


def test_the_number_of_tokens_is_limited(cast, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_TOKENS", 2)
    assert [cast.api("member")("POST", TOKENS, {}).status_code for _ in "ab"] == [201, 429]


def test_the_page_shows_a_secret_once_and_a_reload_issues_nothing(cast):
    browser, form = cast.browser("member"), {"name": "laptop", "username": "member", "days": 7, "once": "a"}
    secret = re.search(r"stk_\w+", browser.post(TOKENS, form).text)[0]
    assert cast.api(secret)("GET", "/me").status_code == 200
    assert "stk_" not in browser.post(TOKENS, form, follow=True).text
    assert Token.objects.filter(name="laptop").count() == 1
    assert browser.post(TOKENS, form | {"username": "teammate"}).status_code == 422
