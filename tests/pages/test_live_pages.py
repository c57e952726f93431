"""Pages follow changes that are made elsewhere, without disturbing their reader."""

from playwright.sync_api import expect

from tests.client import Session
from tests.pages.support import follow, says, state_is

TOP = "log => Math.round(log.getBoundingClientRect().top)"


def poll(page):
    page.evaluate("document.dispatchEvent(new Event('stockade:refresh'))")


def test_tabs_agree_with_the_state_badge(page, session):
    session.start("touch kept.txt; sleep 600")
    session.suspend()
    page.goto(f"{session.path}/commands")
    expect(page.locator("#live .state")).to_have_text("Paused")
    follow(page, "Files")
    says(page, "The session is suspended")
    session.ok("POST", "/resume")
    poll(page)
    says(page, "kept.txt")
    state_is(page, "Running")


def test_a_job_is_read_undisturbed_and_followed_through_approval(stack, owner, page):
    script = """seq 100; until [ -e /tmp/1 ]; do sleep 0.1; done; seq 101 200; echo odd >&2
        until [ -e /tmp/2 ]; do sleep 0.1; done; echo 3 > /output/sum.txt"""
    job = owner.ok("POST", "/jobs", steps=[{"command": script}], wait_seconds=0)
    session, log = Session(owner, job["session"]), page.locator("#stdout-1")
    page.goto(f"/jobs/{job['id']}")
    expect(log).to_contain_text("100")
    log.evaluate(
        """log => {
            log.parentElement.scrollTop = -500;
            getSelection().setBaseAndExtent(log.firstChild, 0, log.firstChild, 3);
        }"""
    )
    top = log.evaluate(TOP)

    session.start("touch /tmp/1")
    poll(page)
    expect(log).to_contain_text("200")
    expect(page.locator("#stderr-1")).to_have_text("odd")
    assert abs(log.evaluate(TOP) - top) <= 1

    session.request("POST", "/commands", json={"command": "touch /tmp/2", "wait_seconds": 0})
    owner.ok("GET", f"/jobs/{job['id']}?wait_seconds=100")
    poll(page)
    expect(page.locator("#results .state")).to_have_text("Pending")
    reviewer = stack.member(owner.tenant, "manager")
    assert reviewer.review("approve", *owner.ok("GET", "/artifacts")["items"]).is_success
    poll(page)
    expect(page.locator("#results .state")).to_have_text("Approved")
    assert page.evaluate("getSelection().toString()") == "1\n2"
