import re

from playwright.sync_api import expect

from tests.client import eventually
from tests.pages.support import (
    confirm,
    enter,
    follow,
    open_shell,
    press,
    says,
    shows,
)
from tests.servers import Server


def promote(stack, member):
    stack.operator.ok("PATCH", f"/tenants/{member.tenant}/members/{member.username}", role="manager")


def test_a_denial_shows_a_banner_and_allowing_it_makes_the_request_work(
    stack, owner, page, operator_page, session
):
    with Server() as api:
        banner, request = page.locator("#refused"), f'echo "got [$(curl -s {api.url})]"'
        open_shell(page, session)
        enter(page, request)
        expect(banner).to_contain_text(f"Denied: {api.authority}. No rule allows it.")
        expect(banner.get_by_role("button")).to_have_count(0)
        promote(stack, owner)
        press(banner, f"Allow {api.authority}")
        confirm(page, "Allow")
        says(page, f"A rule now allows {api.authority}")
        expect(banner).to_have_count(0)

        # The server is on loopback, so a manager's rule is not enough.
        refused = session.run(f"curl -s {api.url}")
        page.goto(f"{session.path}/commands/{refused['id']}")
        expect(page.locator("#denied")).to_contain_text(api.host)
        expect(banner).to_contain_text("only the operator can allow")
        expect(banner.get_by_role("button")).to_have_count(0)

        operator = operator_page
        operator.goto(f"/tenants/{owner.tenant}/network")
        press(operator, f"Allow {api.authority}")
        confirm(operator, "Allow")
        expect(operator.get_by_text("Now allowed")).to_have_count(2)

        page.goto(session.path)
        shows(page, "got []")
        expect(banner).to_have_count(0)
        enter(page, request)
        shows(page, "got [ok]")
        follow(page, "Events")
        says(page, "Connection denied")


def test_rules_are_for_managers_and_private_ones_for_the_operator(stack, visitors, owner, page, session):
    stack.operator.ok("POST", f"/egress-rules?tenant={owner.tenant}", host="inner.example.com", private=True)
    session.ok("PATCH", egress=[])
    session.run("curl -s https://inner.example.com; curl -s https://other.example.com")
    eventually(lambda: len(owner.ok("GET", "/egress-denials")["items"]) == 2)
    follow(page, "Network")
    says(page, "It is not in the session's own egress list.")
    expect(page.locator("main").get_by_role("button")).to_have_count(0)
    token = {"csrfmiddlewaretoken": page.locator("#act [name=csrfmiddlewaretoken]").input_value()}
    for path in ("", "/allow?host=other.example.com", "/packages"):
        assert page.request.post(page.url + path, form=token | {"host": "other.example.com"}).status == 403

    promote(stack, owner)
    page.reload()
    expect(page.get_by_label("Allow private")).to_have_count(0)
    assert page.request.post(page.url, form=token | {"host": "a.example.com", "private": "on"}).status == 403
    page.get_by_label("Host").fill("https://example.com/")
    visitors.expect_status(422)
    press(page, "Add rule")
    expect(page.get_by_label("Host")).to_have_accessible_description(re.compile("Give the host alone"))
    page.get_by_label("Host").fill("*.example.com")
    press(page, "Add rule")
    expect(page.locator("#denials").get_by_text("own egress list")).to_have_count(2)
    expect(page.locator("#rules").get_by_role("button", name="Remove")).to_have_count(1)
    press(page, "Remove *.example.com")
    confirm(page, "Remove")
    says(page, "Removed the rule")
    assert [rule["host"] for rule in owner.ok("GET", "/egress-rules")["items"]] == ["inner.example.com"]


def test_the_first_run_page_offers_the_packages_preset_to_managers(stack, owner, page, operator_page):
    offer = page.get_by_role("link", name="Allow package installs")
    says(page, "No sessions yet")
    expect(offer).to_have_count(0)
    promote(stack, owner)
    page.reload()
    expect(offer).to_be_visible()

    # As the operator, since this machine's own sources may have private addresses.
    page, offer = operator_page, operator_page.get_by_role("link", name="Allow package installs")
    page.goto(f"/?tenant={owner.tenant}")
    offer.click()
    expect(page.get_by_role("listitem").first).to_be_visible()
    shown = page.get_by_role("listitem").all_inner_texts()
    page.get_by_role("button", name="Allow").click()
    says(page, "No sessions yet")
    expect(offer).to_have_count(0)
    (rule,) = owner.ok("GET", "/egress-rules")["items"]
    assert (rule["preset"], rule["hosts"]) == ("packages", shown)


def test_the_operator_revokes_and_reinstates_an_image(stack, operator_page, session):
    page, (image,) = (
        operator_page,
        [one for one in stack.operator.ok("GET", "/images")["items"] if one["name"] == "default"],
    )
    page.goto("/admin/images")
    try:
        press(page, "Revoke default")
        confirm(page, "Revoke")
        says(page, "The image is revoked.")
        session.until(state="suspended")
        page.goto(session.path)
        expect(page.get_by_role("button", name="Resume", exact=True)).to_be_disabled()
        says(page, "The operator has revoked its image, default")
        page.goto("/admin/images")
        press(page, "Reinstate default")
        says(page, "The image is reinstated.")
        assert session.sh("echo again") == "again"
    finally:
        # The tests that follow share this installation.
        stack.operator.ok("PATCH", f"/images/{image['digest']}", revoked=False)
