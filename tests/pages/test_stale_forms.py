"""A form that was opened before someone else's change saves only what its own user changed."""

from playwright.sync_api import expect

from tests.pages.support import press, says


def test_two_tabs_on_a_sessions_settings(session, page):
    other = page.context.new_page()
    for tab in (page, other):
        tab.goto(f"{session.path}/settings")
    other.get_by_label("No access").check()
    other.get_by_label("Labels").fill("theirs=1")
    press(other, "Save")
    says(other, "Saved.")
    page.get_by_label("Name", exact=True).fill("renamed")
    page.get_by_label("Labels").fill("mine=2")
    press(page, "Save")
    says(page, "Saved.")
    expected = {"name": "renamed", "egress": [], "labels": {"theirs": "1", "mine": "2"}}
    assert session.get().items() >= expected.items()


def test_a_conflict_saves_nothing_until_the_form_is_saved_again(visitors, owner, session, page):
    visitors.expect_status(409)
    page.goto(f"{session.path}/settings")
    owner.ok("PATCH", session.path, name="theirs", egress=[])
    page.get_by_label("Name", exact=True).fill("mine")
    page.get_by_label("Idle timeout").fill("777")
    press(page, "Save")
    says(page, "Nothing was saved. Since you opened this page, someone set “Name” to “theirs”.")
    expect(page.get_by_label("Name", exact=True)).to_have_value("mine")
    expect(page.get_by_label("No access")).to_be_checked()
    assert session.get()["idle_seconds"] != 777
    press(page, "Save")
    says(page, "Saved.")
    assert session.get().items() >= {"name": "mine", "idle_seconds": 777, "egress": []}.items()


def test_a_stale_form_leaves_a_tenant_deactivated(stack, operator_page):
    tenant = stack.tenant()
    operator_page.goto(f"/admin/tenants/{tenant}")
    stack.operator.ok("PATCH", f"/tenants/{tenant}", active=False)
    operator_page.get_by_label("Approve files without findings").check()
    press(operator_page, "Save")
    says(operator_page, "Saved the settings")
    now = stack.operator.ok("GET", f"/tenants/{tenant}")
    assert (now["active"], now["auto_approve"]) == (False, True)
