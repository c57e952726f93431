"""Headless Chromium against a real installation. Any console error or CSP violation fails the test."""

import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.client import Client
from tests.pages.support import PASSWORD, Visitors, headless_chromium

# Only keeps a failure from hanging.
expect.set_options(timeout=30_000)


# No wider than a module: while Playwright's event loop runs, Django refuses queries in this thread.
@pytest.fixture(scope="module")
def chromium():
    with headless_chromium() as browser:
        yield browser


@pytest.fixture
def visitors(chromium, stack):
    """They leave before `stack` deletes the sessions. Chromium can hang closing a page that reloads."""
    with Visitors(chromium) as everyone:
        yield everyone


@pytest.fixture(scope="session")
def regular(installation):
    """One person for all these tests, since hashing a password for each would take longer than the tests."""
    person = installation.member(installation.tenant(), password=PASSWORD)
    with httpx.Client(base_url=installation.url, trust_env=False) as browser:
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', browser.get("/login").text)[1]
        form = {"username": person.username, "password": PASSWORD, "csrfmiddlewaretoken": token}
        assert browser.post("/login", data=form).status_code == 302
        cookies = [
            {"name": name, "value": value, "url": installation.url} for name, value in browser.cookies.items()
        ]
    return person.username, cookies


@pytest.fixture
def owner(stack, regular):
    """That person, as the only member of a new tenant."""
    username, tenant = regular[0], stack.tenant()
    stack.operator.ok("POST", f"/tenants/{tenant}/members", username=username)
    token = stack.operator.ok("POST", f"/tenants/{tenant}/tokens", username=username)
    return Client(stack.url, token["token"], username, tenant, token["id"])


@pytest.fixture
def page(visitors, owner, regular):
    """The owner's browser, signed in, on the list of sessions."""
    page = visitors.new(owner.url)
    page.context.add_cookies(regular[1])
    page.goto(f"/?tenant={owner.tenant}")
    return page


@pytest.fixture(scope="session")
def operator_cookies(installation):
    with httpx.Client(trust_env=False) as browser:
        browser.get(installation.cli("login-link", "operator"))
        return [
            {"name": name, "value": value, "url": installation.url} for name, value in browser.cookies.items()
        ]


@pytest.fixture
def operator_page(visitors, stack, operator_cookies):
    page = visitors.new(stack.url)
    page.context.add_cookies(operator_cookies)
    return page
