import pytest
from playwright.sync_api import expect

from tests.client import Session
from tests.pages.support import confirm, follow, press, says, state_is
from tests.templates.support import UNTIL_READY, listed, save


@pytest.mark.soak
def test_a_template_is_built_mended_and_started(owner, page):
    follow(page, "Templates")
    follow(page, "New template")
    page.get_by_label("Name", exact=True).fill("web")
    steps = f"echo '<b>hello</b>' |\\\n  tee index.html\npython3 -m http.server 8000 &\n{UNTIL_READY}"
    page.get_by_label("Steps").fill(f"{steps}\nexit 3")
    page.get_by_text("Limits, environment and labels").click()
    page.get_by_label("Memory (MB)").fill("700")
    press(page, "Build template")
    says(page, "Step 4 exited with 3.")
    expect(page.locator("#step-1 .log")).to_have_text("<b>hello</b>")

    follow(page, "Edit and build again…")
    expect(page.get_by_label("Steps")).to_have_value(f"{steps}\nexit 3")
    page.get_by_label("Steps").fill(steps)
    press(page, "Build template")
    state_is(page, "Ready")
    expect(page.get_by_role("button", name="Share")).to_have_count(0)

    page.goto("/sessions/new")
    page.get_by_label("Template").select_option(f"web, by {owner.username}")
    expect(page.get_by_label("Image")).to_be_hidden()
    press(page, "Create session")
    state_is(page, "Running")
    session = Session(owner, page.url.partition("/sessions/")[2][:36])
    assert (session.sh("curl -s localhost:8000"), session.get()["limits"]["memory_mb"]) == (
        "<b>hello</b>",
        700,
    )
    owner.ok("DELETE", "/templates/web")


def test_a_manager_makes_shares_and_deletes_one(stack, owner, session, page):
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}/members/{owner.username}", role="manager")
    colleague = stack.member(owner.tenant)
    checkpoint = session.ok("POST", "/checkpoints", memory=False)
    page.goto(f"/tenants/{owner.tenant}/templates/new?checkpoint={checkpoint['id']}")
    page.get_by_label("Name").fill("web")
    press(page, "Make template")
    says(page, "Sessions get its files only.")
    press(page, "Share")
    confirm(page, "Share template")
    says(page, "Shared with every member")
    assert listed(colleague) == [(owner.username, "web", "ready")]

    # A page that shows a replaced version cannot share its replacement.
    press(page, "Stop sharing")
    address, token = page.url, page.locator("[name=csrfmiddlewaretoken]").input_value()
    follow(page, "Templates")
    save(session)
    assert page.request.post(f"{address}/share", form={"csrfmiddlewaretoken": token}).status == 404
    assert listed(colleague) == []

    page.reload()
    follow(page, "web")
    press(page, "Delete")
    confirm(page, "Delete template")
    says(page, "No templates yet")
