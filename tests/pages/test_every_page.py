"""Every page, with data on it: accessible, within the window, and without a script error."""

import re
from urllib.parse import urlsplit

import httpx
import pytest
from django.urls import resolve

from console.pages.urls import urlpatterns
from tests.core.test_other_tenant import routes
from tests.pages.checks import accessibility_violations, out_of_keyboard_reach, sideways_overflows
from tests.pages.support import DESKTOP, PHONE, operator_login, signed_in_person
from tests.pages.tour import Tour
from tests.stack import Stack

# These answer a GET with a file or a redirect.
NOT_PAGES = re.compile(r"/admin|/login/sso|.*(\.csv|/download|/recording|/image|/apps/<int:port>)")


@pytest.fixture(scope="module")
def installation():
    """Its own, or the admin pages would show whatever other tests happened to leave."""
    with Stack() as running:
        yield running


@pytest.fixture(scope="module")
def regular(installation):
    return signed_in_person(installation)


@pytest.fixture(scope="module")
def operator_cookies(installation):
    return operator_login(installation)


def page_routes(stack):
    """Each refuses OPTIONS, and says which methods it takes."""
    with httpx.Client(base_url=stack.url, trust_env=False) as client:
        for route in routes(urlpatterns):
            methods = client.options(re.sub("<.*?>", "1", route)).headers["Allow"]
            if "GET" in methods and not NOT_PAGES.fullmatch(route):
                yield route


@pytest.mark.timeout(900)
@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_every_page(stack, visitors, owner, page, operator_page, thorough):
    """axe takes most of the time, so CI runs it on each page once: in the dark on a phone."""
    visited, faults = set(), []
    looks = [(PHONE, "dark"), (DESKTOP, "light")] + [(PHONE, "light"), (DESKTOP, "dark")] * thorough
    for name, shown in Tour(stack, visitors, owner, page, operator_page):
        if name != "not found":
            visited.add("/" + resolve(urlsplit(shown.url).path).route)
        for size, scheme in looks:
            shown.set_viewport_size(size)
            # A colour that is still changing would be measured half way.
            shown.emulate_media(color_scheme=scheme, reduced_motion="reduce")
            found = sideways_overflows(shown)
            found += accessibility_violations(shown) if thorough or size == PHONE else []
            found += out_of_keyboard_reach(shown) if thorough and scheme == "light" else []
            faults += [f"{name}, {size['width']} px, {scheme}: {fault}" for fault in found]
    assert not faults, "\n".join(faults)
    assert set(page_routes(stack)) - visited == set(), "Add a visit to tour.py"
