"""The operator's pages in a browser, and the queue as its users see it."""

import csv
import uuid

from playwright.sync_api import expect

from tests.client import Session
from tests.pages.support import confirm, enter, follow, press, says, shows, state_is


def test_a_quota_set_in_the_list_queues_a_session_until_the_operator_makes_room(
    stack, visitors, owner, page, operator_page
):
    admin, first = operator_page, owner.session(name="first", idle_seconds=600)
    first.ok("PUT", "/hold", seconds=600)
    admin.goto(f"/admin/tenants?q={owner.tenant}")
    follow(admin, f"Edit the quota of {owner.tenant}")
    expect(admin.get_by_role("spinbutton", name="Running")).to_be_focused()
    for value in ("1", "1"):
        admin.keyboard.type(value)
        admin.keyboard.press("Tab")
    admin.keyboard.press("Enter")
    says(admin, f"Saved the quota of {owner.tenant}.")
    expect(admin.get_by_role("meter", name="Running")).to_have_attribute("aria-valuetext", "1 of 1")

    follow(page, "With options…")
    page.get_by_label("Name", exact=True).fill("second")
    page.get_by_label("Priority").select_option("batch")
    press(page, "Create session")
    state_is(page, "Queued")
    says(page, "Number 1 in the queue. The tenant has reached its quota of running sessions.")
    second = Session(owner, page.url.rpartition("/")[2])
    assert second.get()["priority"] == "batch"

    visitors.expect_status(429)
    follow(page, "Sessions")
    expect(page.get_by_role("row", name="second")).to_contain_text("Number 1 in the queue")
    press(page, "New session")
    says(page, "is at its quota of 1 queued sessions")
    page.goto(second.path)
    press(page, "Leave the queue")
    says(page, "Removed from the queue before it first ran.")
    press(page, "New terminal")
    says(page, "Its terminal opens here as soon as it runs.")

    follow(admin, "Queue and capacity")
    expect(admin.get_by_role("row", name="second")).to_contain_text("Quota: running sessions")
    admin.goto(f"/admin/sessions?in={owner.tenant}")
    press(admin, "Suspend first")
    says(admin, "first is suspended.")
    shows(page, "/workspace")
    enter(page, "echo $((6 * 7))th")
    shows(page, "42th")
    assert len(second.ok("GET", "/terminals")["items"]) == 1

    press(admin, "Delete second")
    confirm(admin, "Delete session")
    says(admin, "second is deleted.")
    admin.goto(f"/admin/audit?in={owner.tenant}&actor=operator&kind=session")
    with admin.expect_download() as download:
        admin.get_by_role("link", name="Export as CSV").click()
    rows = csv.DictReader(download.value.path().read_text().splitlines())
    assert [(row["kind"], row["session_name"]) for row in rows] == [
        ("session_suspending", "first"),
        ("session_stopping", "second"),
    ]


def test_every_page_of_the_menu_shows_within_the_policy(operator_page):
    page = operator_page
    page.goto("/")
    follow(page, "Admin")
    menu = page.get_by_role("navigation", name="Admin")
    for name in menu.get_by_role("link").all_inner_texts():
        follow(menu, name)
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
    follow(menu, "Health")
    says(page, "Answering")
    says(page, "Reporting")


def test_the_operator_makes_changes_and_deletes_a_runtime_class(stack, operator_page):
    page = operator_page
    page.goto("/admin/runtime-classes")
    page.get_by_role("link", name="New gVisor class").click()
    page.get_by_label("Name").fill("strict")
    page.get_by_label("directfs").select_option("off")
    page.get_by_role("button", name="Create class").click()
    page.get_by_role("link", name="strict").click()
    page.get_by_label("Allow root").uncheck()
    page.get_by_role("button", name="Save").click()
    says(page, "Saved strict.")
    (made,) = [
        each for each in stack.operator.ok("GET", "/runtime-classes")["items"] if each["name"] == "strict"
    ]
    assert (made["options"]["directfs"], made["allows_root"]) == ("off", False)
    page.get_by_role("link", name="strict").click()
    page.get_by_role("button", name="Delete class").click()
    confirm(page, "Delete class")
    says(page, "Deleted strict.")


def test_the_operator_erases_an_orphan_and_limits_runtime_classes(stack, operator_page):
    page, orphan, tenant = operator_page, uuid.uuid4(), stack.tenant()
    (folder := stack.layout.node / "gvisor" / orphan.hex).mkdir(parents=True)
    page.goto("/admin/orphans")
    press(page, f"Erase {orphan}")
    confirm(page, "Erase")
    says(page, "Erased the orphan.")
    assert not folder.exists()

    page.goto(f"/admin/tenants/{tenant}")
    page.get_by_label("Only those chosen").check()
    page.get_by_role("checkbox", name="gvisor").check()
    press(page, "Save")
    says(page, f"Saved the settings of {tenant}.")
    assert stack.operator.ok("GET", f"/tenants/{tenant}")["runtime_classes"] == ["gvisor"]
