"""Headless Chromium against a real installation. Any console error or CSP violation fails the test."""

import pytest
from playwright.sync_api import expect

from tests.client import Client
from tests.pages.support import Visitors, headless_chromium, operator_login, signed_in_person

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
    return signed_in_person(installation)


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
    return operator_login(installation)


@pytest.fixture
def operator_page(visitors, stack, operator_cookies):
    page = visitors.new(stack.url)
    page.context.add_cookies(operator_cookies)
    return page
