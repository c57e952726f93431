"""Single sign-on in a real browser, with a real provider on another site, a real worker and a real sandbox."""

import pytest
from playwright.sync_api import expect

from tests.client import eventually
from tests.pages.support import PASSWORD, follow, operator_login, press, says
from tests.people.identity_provider import identity_provider
from tests.stack import Stack


def at_the_provider(page, subject):
    page.get_by_label("Who").fill(subject)
    press(page, "Go")


@pytest.mark.soak
def test_people_arrive_through_the_provider_and_lose_their_sandbox_when_it_forgets_them(chromium):
    stack = Stack(OIDC_CHECK_SECONDS=1)
    with identity_provider(stack.url) as provider:
        stack.env |= {f"STOCKADE_{name}": value for name, value in provider.settings.items()}
        with stack:
            operator, newcomer, local = (
                chromium.new_page(base_url=stack.url, ignore_https_errors=True) for _ in "abc"
            )
            operator.context.add_cookies(operator_login(stack))
            operator.goto("/admin/sso")
            operator.get_by_label("Group", exact=True).fill("staff")
            press(operator, "Save mapping")
            says(operator, "The mapping is saved")

            provider.knows("ada", groups=["staff"])
            newcomer.goto("/account")
            follow(newcomer, "Use single sign-on")
            at_the_provider(newcomer, "ada")
            says(newcomer, "You are signed in as ada")
            expect(newcomer.get_by_role("link", name="default", exact=True).last).to_be_visible()

            person = stack.member(stack.tenant(), password=PASSWORD)
            session = person.session()
            provider.knows("bob", preferred_username=person.username, groups=["staff"])
            local.goto("/login")
            follow(local, "Use single sign-on")
            at_the_provider(local, "bob")
            follow(local, "Sign in and link it")
            local.get_by_label("User name").fill(person.username)
            local.get_by_label("Password").fill(PASSWORD)
            press(local, "Sign in")
            press(local, "Link your account")
            at_the_provider(local, "bob")
            says(local, "Your account is linked")

            provider.forgets("bob")
            eventually(lambda: stack.operator.ok("GET", session.path)["state"] == "suspended", 60)
            assert person.get("/sessions").status_code == 401
            local.reload()
            expect(local.get_by_role("heading", name="Sign in")).to_be_visible()
            operator.reload()
            says(operator, "Locked out. The provider refused them.")
            newcomer.reload()
            says(newcomer, "You are signed in as ada")
            assert "Traceback" not in stack.log
            assert "code=" not in stack.log
