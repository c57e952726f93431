import httpx
from playwright.sync_api import expect

from tests.pages.support import PASSWORD, confirm, follow, press, says


def test_a_manager_invites_promotes_and_removes_someone(stack, visitors):
    manager = stack.member(stack.tenant(), "manager", password=PASSWORD)
    page, name = visitors.signed_in(manager), f"new-{manager.tenant}"
    follow(page, "Members")
    press(page, "Create invitation")

    theirs = visitors.new(stack.url)
    theirs.goto(page.locator("#new-link").inner_text())
    # The browser gives a field its autofocus after the page has loaded, and keys before that go nowhere.
    expect(theirs.locator("input:focus")).to_be_visible()
    for text in (name, PASSWORD, PASSWORD):
        theirs.keyboard.type(text)
        theirs.keyboard.press("Tab")
    theirs.keyboard.press("Enter")
    says(theirs, f"You have joined {manager.tenant} as a member.")

    follow(page, "Members")
    page.get_by_role("combobox", name=f"Role of {name}").select_option("reviewer")
    press(page, f"Save the role of {name}")
    says(page, f"{name} is now a reviewer.")
    follow(page, f"Remove {name}")
    theirs.goto("/account")
    press(page, f"Remove {name}")
    follow(page, "Audit")
    expect(page.locator("tbody tr").first).to_contain_text("Member removed")
    theirs.goto("/")
    says(theirs, "You are not in any tenant")


def test_a_token_is_copied_used_and_revoked(stack, page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    follow(page, "Tokens")
    page.get_by_label("Purpose").fill("laptop")
    press(page, "Issue token")
    press(page, "Copy the token")
    says(page, "Copied")
    headers = {"Authorization": f"Bearer {page.evaluate('navigator.clipboard.readText()')}"}
    assert httpx.get(f"{stack.url}/api/v1/me", headers=headers, trust_env=False).status_code == 200
    press(page.get_by_role("row", name="laptop"), "Revoke")
    confirm(page, "Revoke")
    says(page, "Revoked the token.")
    assert httpx.get(f"{stack.url}/api/v1/me", headers=headers, trust_env=False).status_code == 401


def test_someone_in_two_tenants_switches_and_then_signs_out(stack, visitors):
    owner, second = stack.member(stack.tenant(), password=PASSWORD), stack.tenant()
    stack.operator.ok("POST", f"/tenants/{second}/members", username=owner.username)
    page = visitors.signed_in(owner)
    page.get_by_label(f"Tenant: {owner.tenant}").click()
    follow(page, second)
    follow(page, "Stockade")
    expect(page.get_by_label(f"Tenant: {second}")).to_be_visible()
    follow(page, "Members")
    page.get_by_label("Account:").click()
    press(page, "Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_the_api_reference_needs_no_sign_in_and_nothing_from_elsewhere(stack, visitors):
    page = visitors.new(stack.url)
    page.goto("/api/v1/docs")
    page.locator("#create_session summary").click()
    expect(page.locator("#create_session").get_by_text("limits.memory_mb").first).to_be_visible()
