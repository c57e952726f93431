"""The console without a mouse."""

from playwright.sync_api import expect

from tests.pages.checks import out_of_keyboard_reach
from tests.pages.support import enter, says, shows, state_is


def tab_to(page, control):
    control.wait_for()
    page.wait_for_load_state()
    for _ in range(60):
        if control.evaluate("control => control === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab does not reach {control}")


def choose(page, role, name):
    tab_to(page, page.get_by_role(role, name=name, exact=True))
    page.keyboard.press("Enter")


def test_a_session_is_made_used_renamed_and_deleted_by_keyboard(page):
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_in_viewport()
    assert out_of_keyboard_reach(page) == []
    choose(page, "button", "New session")

    shows(page, "/workspace")
    terminal = page.locator(".xterm textarea")
    expect(terminal).to_be_focused()
    expect(terminal).to_have_accessible_description("Ctrl+F6 leaves the terminal.")
    page.keyboard.type("ls -d /works\t")
    shows(page, "ls -d /workspace/")
    enter(page, "; echo done $((1 + 1))")
    shows(page, "done 2")
    assert out_of_keyboard_reach(page) == []

    tab_to(page, terminal)
    page.keyboard.press("Control+Shift+F6")
    expect(page.get_by_role("button", name="New terminal")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Control+F6")
    menu = page.locator("summary", has_text="Keep awake")
    tab_to(page, menu)
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="For 1 hour")).to_be_focused()
    page.keyboard.press("Escape")
    expect(menu).to_be_focused()

    choose(page, "link", "Settings")
    tab_to(page, page.get_by_label("Name", exact=True))
    assert out_of_keyboard_reach(page) == []
    tab_to(page, page.get_by_label("Name", exact=True))
    enter(page, "renamed")
    expect(page.get_by_role("heading", level=1)).to_have_text("renamed")

    for key in ("Escape", "Enter"):
        choose(page, "button", "Delete")
        expect(page.get_by_role("button", name="Cancel")).to_be_focused()
        page.keyboard.press(key)
        expect(page.get_by_role("button", name="Delete", exact=True)).to_be_focused()
    state_is(page, "Running")
    page.keyboard.press("Enter")
    choose(page, "button", "Delete session")
    says(page, "Deleted renamed")


def test_a_dialog_returns_focus_after_the_page_has_changed_behind_it(page, session):
    page.goto(f"{session.path}/commands")
    choose(page, "button", "Delete")
    session.suspend()
    state_is(page, "Suspended")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Delete", exact=True)).to_be_focused()
