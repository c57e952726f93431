"""The audit log and the usage history, in a browser."""

from playwright.sync_api import expect

from tests.pages.support import press, says


def test_erased_labels_and_the_idle_time_that_applied_are_shown(page, owner):
    session = owner.session(idle_seconds=1, labels={"team": "red"})
    session.until(state="suspended", reason="idle")
    page.goto(f"/sessions/{session.id}/settings")
    page.get_by_label("Labels").fill("")
    page.locator("[name=idle_seconds]").fill("7200")
    press(page, "Save")
    says(page, "Saved.")
    says(page, "Suspended after 1 second idle.")
    page.goto(f"/sessions/{session.id}/events")
    expect(page.get_by_role("row").filter(has_text="Session changed")).to_contain_text("labels none")
    expect(page.get_by_role("row").filter(has_text="Session suspended")).to_contain_text("idle seconds 1")


def test_the_operator_finds_a_deleted_tenant_s_events_and_short_runs(stack, operator_page, owner):
    page, operator, slug = operator_page, stack.operator, owner.tenant
    operator.ok("PATCH", f"/tenants/{slug}", quota={"max_running": 3})
    session = owner.session(name="brief")
    session.sh("true")
    assert session.ok("DELETE")["state"] == "ended"
    operator.ok("DELETE", f"/tenants/{slug}/tokens/{owner.token_id}")
    operator.ok("DELETE", f"/tenants/{slug}")
    key = operator.ok("GET", f"/events?tenant={slug}")["items"][0]["deleted_tenant"]

    page.goto("/admin/audit")
    page.get_by_label("Tenant", exact=True).select_option(key)
    for words, shown in {
        "quota changes": "max_running=3",
        "revoked tokens": owner.username,
        "Session started": "brief",
    }.items():
        page.get_by_label("Event", exact=True).fill(words)
        press(page, "Filter")
        expect(page.locator("tbody tr")).to_contain_text([shown])
        expect(page.locator("tbody tr")).to_contain_text(f"{slug} Deleted", use_inner_text=True)

    page.goto(f"/admin/usage?in={key}")
    expect(page.get_by_role("img", name="Running sessions over time. The peak is 1.")).to_be_visible()
    allocated, used = page.locator(".figures td").all_inner_texts()[1:3]
    assert min(float(allocated), float(used)) > 0
