"""Single sign-on, against a real provider that requires PKCE and rotates its refresh tokens."""

from dataclasses import replace
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
import trustme
from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.db.models import F
from django.test import Client
from django.utils import timezone

from console.common import sign_in_settings
from console.pages import sso
from runtimes.gateway import upstream
from sessions import admission
from sessions.core import vault
from sessions.core.actors import SYSTEM
from sessions.core.errors import Forbidden
from sessions.models import Event, GroupMapping, Identity, Member, Tenant, User
from sessions.people import groups, identity_checks, oidc, signin, tokens
from tests.people.identity_provider import identity_provider
from tests.servers import CA


@pytest.fixture(scope="module")
def running_provider():
    with identity_provider(django_settings.PUBLIC_URL) as running:
        yield running


@pytest.fixture
def provider(running_provider, cast, settings, monkeypatch):
    """It knows ada, whose group makes her a member of acme."""
    for name, value in running_provider.settings.items():
        monkeypatch.setenv(f"STOCKADE_{name}", value)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(upstream, "trusted_certificates", CA.cert_pem.bytes().decode)
    settings.OIDC = sign_in_settings.oidc()
    running_provider.reset()
    running_provider.knows("ada", groups=["staff"])
    for group, slug, role in (("staff", "acme", "member"), ("leads", "acme", "manager")):
        groups.map_group(group, Tenant.objects.get(slug=slug), role, actor=SYSTEM)
    return running_provider


def new_browser():
    return Client(headers={"Host": urlsplit(django_settings.PUBLIC_URL).netloc})


def through(provider, browser, response, subject):
    """Follow a response to the provider and back, as often as it leads there."""
    while url := response.get("Location") or response.get("Refresh", "").partition("url=")[2]:
        if not url.startswith(provider.issuer):
            break
        response = browser.get(provider.authorize(url, subject))
    return response


def sign_in(provider, subject="ada", **query):
    browser = new_browser()
    return browser, through(provider, browser, browser.get("/login/sso", query), subject)


def is_signed_in(browser):
    return browser.get("/account").status_code == 200


def roles(name="ada"):
    return dict(Member.objects.filter(user__username=name).values_list("tenant__slug", "role"))


def api_of(cast, name="ada"):
    return cast.api(tokens.issue_token(Member.objects.get(user__username=name), actor=SYSTEM)[1])


def works(api):
    return api("GET", "/sessions").status_code == 200


def later(**span):
    """Let that much time pass, and give the worker a turn."""
    passed = timedelta(**(span or {"minutes": 5}))
    Identity.objects.update(**{name: F(name) - passed for name in ("check_at", "confirmed_at", "locked_at")})
    identity_checks.check_due()


def test_an_account_follows_its_subject_and_its_groups(provider):
    browser, response = sign_in(provider, next="/account")
    assert (response["Location"], is_signed_in(browser), roles()) == ("/account", True, {"acme": "member"})
    provider.knows("ada", preferred_username="manager", groups=["staff", "leads", "other"])
    browser, response = sign_in(provider, next="https://example.com/")
    assert (response["Location"], browser.get("/account").context["user"].name) == ("/", "ada")
    assert roles() == {"acme": "manager"}


def test_a_sign_in_works_once_and_only_in_the_browser_that_began_it(provider):
    browser, other = new_browser(), new_browser()
    back = provider.authorize(browser.get("/login/sso")["Location"], "ada")
    other.get("/login/sso")
    assert (other.get(back).status_code, is_signed_in(other)) == (403, False)
    assert (browser.get(back).status_code, is_signed_in(browser)) == (302, True)
    assert browser.get(back).status_code == 403


def test_an_id_token_with_another_nonce_is_refused(provider):
    browser = new_browser()
    url = browser.get("/login/sso")["Location"].replace("nonce=", "nonce=other")
    assert "nonce" in browser.get(provider.authorize(url, "ada")).text
    assert not is_signed_in(browser)


def test_the_provider_must_have_a_trusted_certificate_and_the_issuer_that_was_set(
    provider, settings, monkeypatch
):
    settings.OIDC = replace(settings.OIDC, issuer=f"{provider.issuer}/")
    assert "does not match" in new_browser().get("/login/sso").text
    monkeypatch.setattr(upstream, "trusted_certificates", trustme.CA().cert_pem.bytes().decode)
    assert "CERTIFICATE_VERIFY_FAILED" in new_browser().get("/login/sso").text


def test_a_sign_in_moves_to_the_public_address_first(provider, settings):
    moved = Client(headers={"Host": "localhost"}).get("/login/sso?next=/account")["Location"]
    assert moved.startswith(f"{settings.PUBLIC_URL}/login/sso?next=%2Faccount")


def test_who_gets_an_account_and_under_what_name(provider):
    before = User.objects.count()
    provider.knows("stranger", groups=["other"])
    assert "None of your groups" in sign_in(provider, "stranger")[1].text
    assert "access_denied" in sign_in(provider, "nobody")[1].text
    for taken in ("MANAGER", "operator", "system"):
        provider.knows("eve", preferred_username=taken, groups=["staff"])
        browser, response = sign_in(provider, "eve")
        assert (response.status_code, is_signed_in(browser)) == (409, False)
    assert User.objects.count() == before
    provider.knows("bob", preferred_username=None, email="ceo@example.com", groups="staff")
    provider.knows("cy", preferred_username=None, email="cy@example.com", email_verified=True, groups="staff")
    provider.knows("di", preferred_username="acme/di", groups=["staff"])
    for subject in ("eve", "bob", "cy", "di"):
        sign_in(provider, subject, **({"rename": 1} if subject == "eve" else {}))
    names = dict(Identity.objects.values_list("subject", "user__username"))
    assert [names["eve"][:7], names["bob"][:5]] == ["system-", "user-"]
    assert [names["cy"], names["di"]] == ["cy@example.com", "acme-di"]


def test_a_local_person_links_their_account_just_after_signing_in(provider, cast, monkeypatch):
    browser, password = new_browser(), {"username": "outsider", "password": cast.password}
    browser.post("/login", password)
    with monkeypatch.context() as patch:
        patch.setattr(sso, "LINK_WITHIN_SECONDS", 0)
        assert browser.post("/account/link")["Location"].startswith("/login?")
    provider.knows("taken", groups=["staff"])
    sign_in(provider, "taken")
    assert through(provider, browser, browser.post("/account/link"), "taken").status_code == 409
    assert through(provider, browser, browser.post("/account/link"), "ada")["Location"] == "/account"
    assert sign_in(provider)[0].get("/account").context["user"].name == "outsider"
    assert roles("outsider") == {"rival": "manager", "acme": "member"}
    assert new_browser().post("/login", password).status_code == 401
    operator = cast.browser("operator")
    assert operator.post("/account/link").status_code == 409

    operator.post("/admin/users/outsider/unlink")
    assert (is_signed_in(browser), roles("outsider")) == (False, {"rival": "manager"})
    operator.post("/admin/users/outsider/activate")
    assert new_browser().post("/login", password).status_code == 302


def test_linking_ends_with_the_login_that_began_it(provider, cast):
    browser = new_browser()
    browser.post("/login", {"username": "member", "password": cast.password})
    leaving = browser.post("/account/link")
    browser.post("/login", {"username": "teammate", "password": cast.password})
    assert through(provider, browser, leaving, "ada").status_code == 403
    assert not Identity.objects.exists()


def test_without_passwords_invitations_and_links_still_work(provider, cast, settings):
    settings.PASSWORDS = False
    invitation = urlsplit(cast.api("outsider")("POST", "/tenants/rival/invitations", {}).json()["url"]).path
    form = {"username": "member", "password": cast.password, "again": cast.password}
    for path in ("/login", "/admin/login/", invitation):
        browser = new_browser()
        assert 'type="password"' not in browser.get(path, follow=True).text
        browser.post(path, form | ({"username": "new"} if path == invitation else {}))
        assert not is_signed_in(browser)
    assert cast.api("operator")("PATCH", "/users/member", {"password": "a new phrase"}).status_code == 422
    operator = new_browser()
    operator.get(f"/login/link/{signin.issue_login_link('operator')}")
    assert operator.get("/admin/sso").status_code == 200
    assert 'type="password"' not in operator.get("/account").text

    secret = invitation.rpartition("/")[2]
    sign_in(provider)
    assert sign_in(provider, invitation=secret)[1]["Location"] == invitation
    provider.knows("guest")
    assert sign_in(provider, "guest", invitation=secret)[1]["Location"] == "/?tenant=rival"
    later()
    assert roles("guest") == {"rival": "member"}
    assert new_browser().get("/login/sso", {"invitation": secret}).status_code == 404


def test_a_lost_group_takes_only_what_it_gave(provider, cast):
    operator = cast.browser("operator")
    form = {"group": "leads", "tenant": "rival", "role": "manager"}
    assert cast.browser("outsider").post("/admin/sso", form).status_code == 403
    sign_in(provider)
    api = api_of(cast)
    operator.post("/admin/sso", form)
    cast.api("operator")("POST", "/tenants/rival/members", {"username": "ada", "role": "reviewer"})
    provider.knows("ada", groups=["leads"])
    later()
    assert (roles(), works(api)) == ({"acme": "manager", "rival": "manager"}, True)
    for method, body in (("PATCH", {"role": "member"}), ("DELETE", None)):
        assert (
            cast.api("manager")(method, "/tenants/acme/members/ada", body).json()["code"] == "role_from_group"
        )

    operator.post(f"/admin/sso/{GroupMapping.objects.get(tenant__slug='rival').id}/remove")
    later()
    assert roles() == {"acme": "manager", "rival": "reviewer"}
    cast.api("operator")("DELETE", "/tenants/acme/members/manager")
    provider.knows("ada", groups=[])
    later()
    assert (roles(), works(api)) == ({"rival": "reviewer"}, False)
    assert Event.objects.get(kind="last_manager_lost").detail["username"] == "ada"


@pytest.mark.parametrize("claims", [{"hasgroups": True}, {"groups": [{"name": "staff"}]}])
def test_unknown_groups_lock_an_account_and_delete_nothing(provider, cast, claims):
    browser, api = sign_in(provider)[0], api_of(cast)
    provider.knows("ada", **claims)
    later()
    assert (is_signed_in(browser), works(api), roles()) == (False, False, {"acme": "member"})
    assert "did not list your groups" in sign_in(provider)[1].text
    provider.knows("ada", groups=["staff"])
    later()
    assert works(api)


def test_someone_whom_the_provider_refuses_is_locked_out_and_later_off_boarded(provider, cast):
    browser, api, session = sign_in(provider)[0], api_of(cast), cast.session("ada")
    vault.rotate_key(actor=SYSTEM)
    provider.forgets("ada")
    later(minutes=4)
    assert works(api)
    later(minutes=1)
    assert (is_signed_in(browser), works(api)) == (False, False)
    with pytest.raises(Forbidden, match="deactivated"):
        admission.readmit(session)

    later(days=29)
    provider.knows("ada", groups=["staff"])
    assert (is_signed_in(sign_in(provider)[0]), is_signed_in(browser), works(api)) == (True, False, True)
    admission.readmit(session)

    provider.forgets("ada")
    later()
    later(days=30)
    assert (roles(), cast.last_event()[0]) == ({}, "user_offboarded")
    provider.knows("ada", groups=["staff"])
    assert (is_signed_in(sign_in(provider)[0]), roles(), works(api)) == (True, {"acme": "member"}, False)


@pytest.mark.parametrize("locked_first", [False, True])
def test_the_operators_deactivation_stands(provider, cast, locked_first):
    sign_in(provider)
    if locked_first:
        provider.forgets("ada")
        later()
        provider.knows("ada", groups=["staff"])
    cast.api("operator")("PATCH", "/users/ada", {"active": False})
    later()
    assert "operator has deactivated" in sign_in(provider)[1].text
    assert not User.objects.get(username="ada").is_active


@pytest.mark.parametrize("fault", ["/token", "/me", "secret", "client"])
def test_a_fault_locks_nobody_out_for_a_day_and_heals_by_itself(provider, cast, settings, fault):
    """A fault at /me comes after the refresh token has been rotated."""
    browser, api, right = sign_in(provider)[0], api_of(cast), settings.OIDC
    provider.set(down=fault)
    wrong = {"secret": {"client_secret": "wrong"}, "client": {"client_id": "another"}}
    settings.OIDC = replace(right, **wrong.get(fault, {}))
    later(hours=23)
    later()
    assert (is_signed_in(browser), works(api)) == (True, True)
    assert "1 account could not be checked" in cast.browser("operator").get("/admin/sso").text
    later(hours=1)
    assert (is_signed_in(browser), works(api)) == (False, False)
    later(days=60)
    provider.set(down=None)
    settings.OIDC = right
    later()
    assert works(api)


def test_groups_that_come_only_at_sign_in_last_a_day(provider, monkeypatch):
    browser, real = sign_in(provider)[0], oidc.refresh
    provider.knows("ada")
    monkeypatch.setattr(
        oidc, "refresh", lambda token: {k: v for k, v in real(token).items() if k != "id_token"}
    )
    later()
    assert is_signed_in(browser)
    later(days=1)
    assert not is_signed_in(browser)


def test_stockades_own_downtime_locks_nobody_out(provider):
    browser = sign_in(provider)[0]
    later(days=3)
    assert is_signed_in(browser)
    assert Identity.objects.get().confirmed_at > timezone.now() - timedelta(hours=1)


def test_without_a_refresh_token_a_sign_in_lasts_a_day(provider, cast):
    provider.set(no_refresh=True)
    browser, api = sign_in(provider)[0], api_of(cast)
    later(hours=23)
    assert (is_signed_in(browser), works(api)) == (True, True)
    later(hours=1)
    assert (is_signed_in(browser), works(api)) == (False, False)
    sign_in(provider)
    assert works(api)


def test_a_check_is_not_repeated_meanwhile_and_does_not_undo_a_sign_in(provider, monkeypatch):
    sign_in(provider)
    real, browsers = oidc.refresh, []

    def overtaken(refresh_token):
        monkeypatch.setattr(oidc, "refresh", lambda _: pytest.fail("The token was presented twice."))
        identity_checks.check_due()
        try:
            return real(refresh_token)
        finally:
            provider.knows("ada", groups=["staff"])
            browsers.append(sign_in(provider)[0])

    monkeypatch.setattr(oidc, "refresh", overtaken)
    provider.forgets("ada")
    later()
    assert is_signed_in(browsers[0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OIDC_CLIENT_SECRET", ""),
        ("OIDC_ISSUER", "http://login.example.com"),
        ("OIDC_ISSUER", "https://login.example.com/.well-known/openid-configuration"),
        ("OIDC_SCOPES", "profile"),
        ("OIDC_CHECK_SECONDS", "86400"),
        ("OIDC_OFFBOARD_DAYS", "9" * 20),
        ("PASSWORDS", "sometimes"),
    ],
)
def test_a_wrong_setting_is_named(monkeypatch, name, value):
    right = {"OIDC_ISSUER": "https://login.example.com", "OIDC_CLIENT_ID": "a", "OIDC_CLIENT_SECRET": "b"}
    for each, text in (right | {name: value}).items():
        monkeypatch.setenv(f"STOCKADE_{each}", text)
    with pytest.raises(ImproperlyConfigured, match=f"STOCKADE_{name}"):
        sign_in_settings.passwords() if name == "PASSWORDS" else sign_in_settings.oidc()
