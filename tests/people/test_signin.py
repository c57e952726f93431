from datetime import timedelta

import pytest
from django.db.models import F
from django.test import Client
from django.utils import timezone

from console.pages import signin as signin_pages
from sessions.core.errors import NotFound
from sessions.models import LoginLink, PasswordAttempt, User
from sessions.people import signin

NEW_PASSWORD = {"password": "a brand new phrase", "again": "a brand new phrase"}


def is_signed_in(browser):
    return browser.get("/account").status_code == 200


def attempt(username, password="wrong", address="192.0.2.1", browser=None, **headers):
    form = {"username": username, "password": password}
    return (browser or Client()).post("/login", form, REMOTE_ADDR=address, headers=headers).status_code


def link_for(username):
    return f"/login/link/{signin.issue_login_link(username)}"


def test_a_link_signs_in_once_even_on_a_new_installation(db):
    link, first, second = link_for("operator"), Client(), Client()
    assert (first.get(link).status_code, second.get(link).status_code) == (302, 410)
    assert (is_signed_in(first), is_signed_in(second)) == (True, False)


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        ("HEAD", {}),
        ("GET", {"Sec-Purpose": "prefetch;prerender"}),
        ("GET", {"Purpose": "prefetch"}),
        ("GET", {"X-Moz": "prefetch"}),
        ("GET", {"X-Purpose": "preview"}),
        ("GET", {"Sec-Fetch-Dest": "image"}),
    ],
)
def test_looking_ahead_does_not_spend_a_link(cast, method, headers):
    link, browser = link_for("member"), Client()
    browser.generic(method, link, headers=headers)
    assert not is_signed_in(browser)
    browser.get(link)
    assert is_signed_in(browser)


def test_a_link_is_hashed_and_expires(cast):
    link = link_for("member")
    assert LoginLink.objects.get().sha256 not in link
    LoginLink.objects.update(expires_at=timezone.now())
    assert Client().get(link).status_code == 410


@pytest.mark.parametrize("name", ["ci", "acme/ci"])
def test_a_service_cannot_sign_in(cast, name):
    User.objects.filter(username="acme/ci").update(password=User.objects.get(username="member").password)
    assert attempt(name, cast.password) == 401
    with pytest.raises(NotFound):
        signin.issue_login_link(name)


@pytest.mark.parametrize(
    ("asked", "reached"),
    [("/account", "/account"), ("https://example.com/", "/"), ("//example.com", "/"), ("sign-out", "/")],
)
def test_signing_in_leads_only_to_this_site(cast, asked, reached):
    assert (
        Client().post(f"/login?next={asked}", {"username": "Member", "password": cast.password}).url
        == reached
    )


@pytest.mark.parametrize(("name", "after_waiting"), [("member", 302), ("nobody", 401)])
def test_guessing_is_throttled_for_a_while_whether_or_not_the_name_exists(cast, name, after_waiting):
    assert [attempt(name) for _ in range(6)] == [401] * 5 + [429]
    assert attempt(name, cast.password) == 429
    PasswordAttempt.objects.update(at=F("at") - timedelta(minutes=15))
    assert attempt(name, cast.password) == after_waiting


def test_right_passwords_are_not_counted(cast):
    assert {attempt("member", cast.password) for _ in range(7)} == {302}


def test_a_stranger_at_one_address_locks_nobody_out(cast):
    for _ in range(signin.MAX_FAILURES_BY_NAME + 1):
        attempt("member")
    assert attempt("member", cast.password, "192.0.2.2") == 302


def test_guesses_from_many_addresses_are_stopped_but_a_known_browser_and_a_link_still_work(cast):
    own, teammates = Client(), Client()
    attempt("member", cast.password, browser=own)
    attempt("teammate", cast.password, browser=teammates)
    for host in range(signin.MAX_FAILURES_BY_NAME):
        assert attempt("member", address=f"198.51.100.{host}") == 401
    assert attempt("member", cast.password) == 429
    assert attempt("member", cast.password, browser=teammates) == 429
    assert attempt("member", cast.password, browser=own) == 302
    assert Client().get(link_for("member")).status_code == 302


def test_one_network_cannot_try_many_names(cast):
    for number in range(signin.MAX_FAILURES_BY_ADDRESS):
        assert attempt(f"name{number}", address=f"2001:db8::{number}") == 401
    assert attempt("member", cast.password, "2001:db8::ffff") == 429
    assert attempt("member", cast.password, "2001:db8:1::1") == 302


@pytest.mark.parametrize(("hops", "other_client"), [(1, 302), (0, 429)])
def test_only_what_our_proxy_forwards_counts_as_the_address(cast, settings, hops, other_client):
    settings.PROXY_HOPS = hops
    claimed = [attempt("member", **{"X-Forwarded-For": f"203.0.113.{n}, 198.51.100.1"}) for n in range(6)]
    assert claimed[-1] == 429
    assert attempt("member", cast.password, **{"X-Forwarded-For": "198.51.100.2"}) == other_client


@pytest.mark.parametrize(
    ("origin", "status"), [("https://stockade.example.com", 302), ("https://example.com", 403)]
)
def test_forms_work_behind_a_tls_proxy_and_from_nowhere_else(cast, settings, origin, status):
    settings.CSRF_TRUSTED_ORIGINS = ["https://stockade.example.com"]
    browser = Client(enforce_csrf_checks=True)
    token = browser.get("/login").cookies[settings.CSRF_COOKIE_NAME].value
    assert (
        attempt("member", cast.password, browser=browser, Origin=origin, **{"X-CSRFToken": token}) == status
    )


def test_signing_out_is_a_revocation(cast):
    browser = cast.browser("member")
    assert browser.get("/logout").status_code == 405
    browser.post("/logout")
    assert not is_signed_in(browser)
    assert cast.last_event() == ("signed_out", "member", True)


def test_changing_a_password_needs_the_old_one_and_signs_other_browsers_out(cast):
    here, there = cast.browser("member"), cast.browser("member")
    assert here.post("/account", NEW_PASSWORD | {"current_password": "wrong"}).status_code == 422
    assert here.post("/account", NEW_PASSWORD | {"current_password": cast.password}).status_code == 302
    assert cast.last_event() == ("password_changed", "member", True)
    assert (is_signed_in(here), is_signed_in(there)) == (True, False)
    assert (attempt("member", cast.password), attempt("member", NEW_PASSWORD["password"])) == (401, 302)


def test_guessing_the_current_password_is_throttled(cast):
    browser, form = cast.browser("member"), NEW_PASSWORD | {"current_password": "wrong"}
    assert [browser.post("/account", form).status_code for _ in range(6)] == [422] * 5 + [429]


@pytest.mark.parametrize(("reauth_seconds", "status"), [(900, 302), (0, 422)])
def test_a_fresh_link_stands_in_for_a_forgotten_password(cast, monkeypatch, reauth_seconds, status):
    monkeypatch.setattr(signin_pages, "LINK_REAUTH_SECONDS", reauth_seconds)
    browser = Client()
    browser.get(link_for("member"))
    assert browser.post("/account", NEW_PASSWORD).status_code == status
