"""What people see when a user, a member, an image or a tenant is withdrawn."""

from playwright.sync_api import expect

from tests.client import Session, refusal
from tests.pages.support import PASSWORD, confirm, follow, press, says, state_is


def test_a_last_manager_is_locked_out_and_their_browser_stays_signed_out(stack, visitors, operator_page):
    manager = stack.member(stack.tenant(), "manager", password=PASSWORD)
    theirs, name = visitors.signed_in(manager), manager.username
    manager.ok("POST", f"/tenants/{manager.tenant}/members", username="ci", service=True, role="manager")
    follow(theirs, "Members")
    follow(theirs, f"Remove {name}")
    says(theirs, "is the only active person who manages")

    operator_page.goto(f"/admin/users?q={name}")
    press(operator_page, f"Deactivate {name}")
    confirm(operator_page, "Deactivate")
    says(operator_page, f"{manager.tenant} now has no manager")
    press(operator_page, f"Activate {name}")
    says(operator_page, f"{name} is active")
    theirs.goto("/")
    expect(theirs.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_removed_members_session_is_transferred_and_resumes(stack, owner, page):
    members, leaver = f"/tenants/{owner.tenant}/members", stack.member(owner.tenant)
    stack.operator.ok("PATCH", f"{members}/{owner.username}", role="manager")
    (session := leaver.session()).sh("x=kept", shell="s")
    owner.ok("DELETE", f"{members}/{leaver.username}")
    session = Session(owner, session.id)
    assert session.until(state="suspended")["revocation"]["code"] == "owner_removed"
    page.goto(session.path)
    follow(page, "Transfer…")
    page.get_by_label(f"New owner of the sessions of {leaver.username}").select_option(owner.username)
    press(page, f"Transfer the sessions of {leaver.username}")
    says(page, f"{owner.username} now owns the sessions")
    assert session.sh("echo $x", shell="s") == "kept"


def test_a_revoked_image_is_explained_wherever_it_is_met(stack, visitors, owner, session, page):
    image = f"/images/{session.get()['image_digest']}"
    (opened_earlier := page.context.new_page()).goto("/sessions/new")
    stack.operator.ok("PATCH", image, revoked=True)
    try:
        revocation = session.until(state="suspended")["revocation"]
        refused = session.request("POST", "/resume")
        assert refusal(refused) == (403, revocation["code"]) == (403, "image_revoked")
        assert (refused.json()["detail"], revocation["blocks_resume"]) == (revocation["detail"], True)
        page.reload()
        says(page, "Its image was revoked.")
        page.goto(session.path)
        says(page, "Nothing has been deleted. Ask them to reinstate it")
        page.goto("/sessions/new")
        says(page, "The operator has revoked")
        visitors.expect_status(403)
        press(opened_earlier, "Create session")
        says(opened_earlier, "revoked the image default, so no session can start on it")
    finally:
        stack.operator.ok("PATCH", image, revoked=False)
    assert session.get()["revocation"] is None
    page.goto(session.path)
    press(page, "Resume")
    state_is(page, "Running")


def test_the_members_of_a_deactivated_tenant_are_told_so(stack, visitors):
    member = stack.member(stack.tenant(), password=PASSWORD)
    page = visitors.signed_in(member)
    visitors.expect_status(403)
    stack.operator.ok("PATCH", f"/tenants/{member.tenant}", active=False)
    says(page, "You are still a member.")
    page.goto(f"/tenants/{member.tenant}/members")
    says(page, f"The operator has deactivated the tenant {member.tenant}")
