import base64
import re
import sqlite3
import time
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.hashes import SHA1
from cryptography.hazmat.primitives.twofactor.totp import TOTP
from django.contrib.sessions.models import Session as Login
from django.db.models import F
from django.test import Client

from runtimes.backup.moment import _opens_credentials
from sessions.core import vault
from sessions.core.actors import SYSTEM
from sessions.models import Event, PasswordAttempt, SecondFactor, User
from sessions.people import offboarding, signin, users
from tests.people.conftest import PASSWORD
from tests.people.test_signin import NEW_PASSWORD, is_signed_in, link_for

PAGE = "/account/second-factor"
RECOVERY_CODE = r"(?m)(?:\w{5}-){3}\w{5}$"


def app_code(key, steps=0):
    """From another implementation than the server's."""
    totp = TOTP(base64.b32decode(key.replace(" ", "")), 6, SHA1(), 30)
    return totp.generate(time.time() + 30 * steps).decode()


def key_shown(browser):
    return re.search(r'id="key">([A-Z2-7 ]+)<', browser.get(PAGE).text)[1]


class Person:
    """Has added a second factor, and is still signed in at `browser`."""

    def __init__(self, cast, name="member"):
        self.name, self.browser = name, cast.browser(name)
        self.key = key_shown(self.browser)
        self.first_code = app_code(self.key)
        page = self.browser.post(PAGE, {"code": self.first_code, "current_password": PASSWORD})
        self.recovery = re.findall(RECOVERY_CODE, page.text)
        assert len(set(self.recovery)) == 10

    def after_password(self, path="/login"):
        browser = Client()
        assert browser.post(path, {"username": self.name, "password": PASSWORD}).url == "/login/code"
        return browser

    def signs_in_with(self, code):
        browser = self.after_password()
        browser.post("/login/code", {"code": code})
        return is_signed_in(browser)


@pytest.fixture(autouse=True)
def key_file(settings, tmp_path):
    settings.CREDENTIAL_KEY_FILE = tmp_path / "credentials.key"
    return settings.CREDENTIAL_KEY_FILE


@pytest.fixture
def person(cast):
    return Person(cast)


def password_is_enough(name="member"):
    browser = Client()
    browser.post("/login", {"username": name, "password": PASSWORD})
    return is_signed_in(browser)


def test_a_factor_counts_only_once_the_password_and_a_code_confirm_it(cast):
    browser, other, link = cast.browser("member"), cast.browser("member"), link_for("member")
    key = key_shown(browser)
    assert key == key_shown(browser) != key_shown(other)
    for code, password in [(app_code(key), "wrong"), (app_code(key, 3), PASSWORD), ("é\u0661", PASSWORD)]:
        assert browser.post(PAGE, {"code": code, "current_password": password}).status_code == 422
    assert password_is_enough()
    page = browser.post(PAGE, {"code": app_code(key), "current_password": PASSWORD}).text
    assert cast.last_event() == ("second_factor_added", "member", True)
    assert (is_signed_in(browser), is_signed_in(other), password_is_enough()) == (True, False, False)
    assert Client().get(link).status_code == 410

    rows = [*SecondFactor.objects.values(), *Event.objects.values()]
    stored = str(rows + [login.get_decoded() for login in Login.objects.all()])
    code = re.search(RECOVERY_CODE, page)[0]
    assert not [text for text in (key.replace(" ", ""), code, code.replace("-", "")) if text in stored]


def test_no_factor_is_offered_while_passwords_are_off(cast, settings):
    assert PAGE in cast.browser("member").get("/account").text
    settings.PASSWORDS = False
    assert PAGE not in cast.browser("member").get("/account").text
    assert cast.browser("member").get(PAGE).status_code == 409


def test_the_password_alone_opens_nothing(cast, person):
    browser = person.after_password("/login?next=/account")
    for path in ("/", "/admin/", PAGE):
        assert browser.get(path).url.startswith("/login?")
    assert not Event.objects.filter(kind="signed_in").exists()
    assert Client().post("/login/code", {"code": person.recovery[0]}).url.startswith("/login?")
    assert browser.post("/login/code", {"code": app_code(person.key, 1)}).url == "/account"
    assert is_signed_in(browser)
    assert cast.last_event()[:2] == ("signed_in", "member")


def test_no_code_works_twice_or_for_another_person(cast, person):
    assert not person.signs_in_with(person.first_code)
    assert not person.signs_in_with(Person(cast, "teammate").recovery[0])
    for code in (app_code(person.key, 1), person.recovery[0].upper().replace("-", " ")):
        assert [person.signs_in_with(code) for _ in range(2)] == [True, False]
    assert Event.objects.get(kind="recovery_code_used").detail["left"] == 9


def test_guesses_are_throttled_across_browsers_and_forms(person):
    wrong = {"code": app_code(person.key, 9)}
    assert [person.after_password().post("/login/code", wrong).status_code for _ in range(4)] == [422] * 4
    assert Event.objects.filter(kind="sign_in_failed").count() == 4
    assert [person.browser.post(PAGE, wrong).status_code for _ in range(2)] == [422, 429]
    assert not person.signs_in_with(person.recovery[0])
    PasswordAttempt.objects.update(at=F("at") - signin.THROTTLE_WINDOW)
    assert person.signs_in_with(person.recovery[0])


@pytest.mark.parametrize("change", [{"password": "a brand new phrase"}, {"active": False}, None])
def test_a_half_made_sign_in_ends_as_logins_do(person, monkeypatch, change):
    browser = person.after_password()
    if change:
        users.change_user(User.objects.get(username="member"), actor=SYSTEM, **change)
    else:
        monkeypatch.setattr(signin, "CHALLENGE_LIFETIME", timedelta(seconds=-1))
    assert browser.post("/login/code", {"code": person.recovery[0]}).url.startswith("/login?")
    assert not is_signed_in(browser)


def test_a_new_password_needs_a_code_and_keeps_the_factor(person):
    form, code = NEW_PASSWORD | {"current_password": PASSWORD}, {"code": person.recovery[0]}
    for refused in ({}, {"code": "wrong"}, code | {"password": "short", "again": "short"}):
        assert person.browser.post("/account", form | refused).status_code == 422
    assert person.browser.post("/account", form | code).status_code == 302
    assert Client().post("/login", {"username": "member", **NEW_PASSWORD}).url == "/login/code"


def test_renewing_codes_and_removing_the_factor_need_a_code(cast, person):
    old, other = person.recovery, cast.browser("member")
    for form in ({}, {"remove": "1"}):
        assert person.browser.post(PAGE, form | {"code": "wrong"}).status_code == 422
    new = re.findall(RECOVERY_CODE, person.browser.post(PAGE, {"code": old[0]}).text)
    assert cast.last_event()[0] == "recovery_codes_renewed"
    assert [person.signs_in_with(code) for code in (old[1], new[0])] == [False, True]
    person.browser.post(PAGE, {"remove": "1", "code": new[1]})
    assert cast.last_event() == ("second_factor_removed", "member", True)
    assert (is_signed_in(person.browser), is_signed_in(other), password_is_enough()) == (True, False, True)
    assert key_shown(person.browser) != person.key


def test_only_the_operator_resets_a_factor_and_a_link_needs_no_code(cast, person):
    linked, reset = Client(), "/admin/users/member/reset-factor"
    linked.get(link_for("member"))
    assert is_signed_in(linked)
    assert cast.browser("manager").post(reset).status_code == 403
    assert reset in cast.browser("operator").get("/admin/users").text
    cast.browser("operator").post(reset)
    assert cast.last_event() == ("second_factor_reset", "operator", True)
    assert (is_signed_in(person.browser), password_is_enough()) == (False, True)

    users.change_user(User.objects.get(username="operator"), actor=SYSTEM, password=PASSWORD)
    Person(cast, "operator").browser.post("/admin/users/operator/reset-factor")
    assert not password_is_enough("operator")


def test_off_boarding_erases_the_factor(person):
    offboarding.offboard(User.objects.get(username="member"), actor=SYSTEM)
    assert not SecondFactor.objects.exists()


def test_the_seed_follows_the_key_and_recovery_codes_outlast_it(person, key_file):
    old_key = key_file.read_bytes()
    assert vault.rotate_key(actor=SYSTEM) == 1
    assert person.signs_in_with(app_code(person.key, 1))

    copy = sqlite3.connect(":memory:")
    copy.execute(
        "CREATE TABLE sandboxes_secondfactor AS SELECT ? AS sealed", [SecondFactor.objects.get().sealed]
    )
    assert [_opens_credentials(key, copy) for key in (key_file.read_bytes(), old_key)] == [True, False]
    copy.close()

    key_file.unlink()
    refusal = person.after_password().post("/login/code", {"code": app_code(person.key)})
    assert "The second factor of member cannot be decrypted" in refusal.text
    assert person.signs_in_with(person.recovery[0])
