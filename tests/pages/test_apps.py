"""The Apps tab, and previews under .localhost. tests/operations/test_deployed.py has a real domain."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.pages import hostile_app
from tests.pages.support import PASSWORD, follow, press, says
from tests.work.listening import serve


@pytest.fixture
def browsers(chromium, stack, regular):
    """The owner's and an outsider's. Unlike `visitors`, they may leave the console and be refused."""
    with chromium.new_context() as signed_in, chromium.new_context() as anonymous:
        signed_in.add_cookies(regular[1])
        (console := signed_in.new_page()).goto(stack.url)
        yield console, anonymous.new_page()


def test_a_hostile_app_gets_nothing_from_its_viewer(session, browsers):
    hostile_app.Visit(*browsers, session).check_all()


def test_a_link_is_shown_once_and_others_are_told_why_they_have_none(stack, page, session):
    page.goto(session.path + "/apps")
    says(page, "Nothing is listening")
    serve(session, "127.0.0.1:3000 -m ipykernel_launcher")
    hostile_app.serve(session)
    expect(page.get_by_role("row", name="8002")).to_contain_text("python3 app.py")
    expect(page.get_by_role("row", name="3000")).to_have_count(0)

    page.get_by_label("Port", exact=True).fill("8002")
    page.get_by_label("Expires").select_option("In an hour")
    press(page, "Make link")
    says(page, "stk_link_")
    [link] = session.ok("GET", "/previews")["items"]
    left = datetime.fromisoformat(link["expires_at"]) - datetime.now(UTC)
    assert (link["port"], timedelta(minutes=50) < left < timedelta(hours=1)) == (8002, True)
    follow(page, "Apps")
    expect(page.get_by_role("table", name="Links")).to_contain_text("Port 8002")
    assert "stk_link_" not in page.content()

    theirs = stack.member(session.client.tenant).session()
    theirs.ok("PUT", f"/shares/{session.client.username}", access="watch")
    hostile_app.serve(theirs)
    for path, why in ((theirs.path, "You may only watch"), (session.path, "without review")):
        page.goto(path + "/apps")
        says(page, why)
        says(page, "python3 app.py")
        expect(page.locator(".panel :is(a, button)")).to_have_count(0)
        stack.operator.ok("PATCH", f"/tenants/{session.client.tenant}", exports="reviewed")


# Playwright's own calls count as a person's gesture, for some seconds.
UNATTENDED = """(script) => {
    const wait = () => (navigator.userActivation.isActive ? setTimeout(wait, 100) : eval(script));
    wait();
}"""
REFRESH = """document.head.innerHTML = '<meta http-equiv="refresh" content="0; url=/later">'"""


@pytest.mark.soak
def test_only_a_person_wakes_a_sleeping_app(session, browsers):
    visit = hostile_app.Visit(*browsers, session)
    session.suspend()
    assert "App 8001" not in visit.app.evaluate(hostile_app.FETCH, ["/", {}])
    for tab, script in ((visit.app, "location.reload()"), (visit.other, REFRESH)):
        with tab.expect_response(lambda reply: reply.request.is_navigation_request()) as answer:
            tab.evaluate(UNATTENDED, script)
        assert (answer.value.status, session.get()["state"]) == (503, "suspended")
    visit.app.get_by_text("Wake it").click()
    expect(visit.app).to_have_title("App 8001")

    session.suspend()
    visit.console.reload()
    says(visit.console, "Opening it resumes the session.")
    visit.open(8002)
    assert session.get()["generation"] == 3


@pytest.mark.soak
def test_signing_in_leads_on_to_the_app(session, browsers):
    hostile_app.serve(session)
    tab, url = browsers[1], session.ok("POST", "/previews", port=8001)["url"]
    tab.goto(f"{url}deep?a=b")
    tab.get_by_label("User name").fill(session.client.username)
    tab.get_by_label("Password").fill(PASSWORD)
    press(tab, "Sign in")
    expect(tab).to_have_title("App 8001")
    assert tab.url == f"{url}deep?a=b"
