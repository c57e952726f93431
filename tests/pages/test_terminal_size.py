"""One grid in windows of several sizes, and what the page says about a sleeping one."""

from playwright.sync_api import expect

from tests.client import eventually
from tests.pages.support import PASSWORD, PHONE, enter, open_shell, press, says, shows, state_is


def size_of(terminal):
    screen = terminal.session.ok("GET", f"{terminal.path}/screen")
    return screen["cols"], screen["rows"]


def row(page, text):
    return page.locator(".xterm-rows > div", has_text=text)


def test_a_watcher_with_a_shorter_window_sees_the_newest_lines(visitors, stack, owner, session):
    watcher, terminal = stack.member(owner.tenant, password=PASSWORD), session.terminal(cols=100, rows=70)
    session.ok("PUT", f"/shares/{watcher.username}", access="watch")
    terminal.type("seq 100; echo first $((0 + 1))\r")
    terminal.shows("first 1")
    page = visitors.signed_in(watcher)
    page.goto(session.path)
    expect(row(page, "first 1")).to_be_in_viewport()

    for number, size in enumerate([{"width": 1280, "height": 600}, PHONE]):
        page.set_viewport_size(size)
        page.goto(session.path)
        terminal.type(f"clear; echo top $((0 + {number}))\r")
        expect(row(page, f"top {number}")).to_be_in_viewport()
        terminal.type(f"seq 100; echo bottom $((0 + {number}))\r")
        expect(row(page, f"bottom {number}")).to_be_in_viewport()
    assert size_of(terminal) == (100, 70)


def test_the_grid_grows_back_when_a_smaller_window_leaves_and_keeps_its_scrollback(page, session):
    terminal = open_shell(page, session)
    own = eventually(lambda: (size := size_of(terminal)) != (80, 24) and size)
    # More than a repaint holds.
    enter(page, "clear; echo oldest $((0 + 1)); seq 1500; echo newest $((1 + 1))")
    shows(page, "newest 2")

    with terminal.viewer() as colleague:
        colleague.tell(type="resize", cols=60, rows=10)
        expect(page.locator(".xterm-rows > div")).to_have_count(10)
    expect(page.locator(".xterm-rows > div")).to_have_count(own[1])
    enter(page, "echo size $(stty size)")
    shows(page, "size {1} {0}".format(*own))

    for _ in range(1500 // (own[1] - 1) + 2):
        page.keyboard.press("Shift+PageUp")
    shows(page, "oldest 1")


def test_a_sleeping_terminal_says_what_typing_does_and_can_resume_without_it(page, session):
    terminal = session.terminal(command="stty -icanon -echo; echo ready; cat")
    page.goto(session.path)
    shows(page, "ready")
    session.suspend()
    says(page, "Typing resumes it, and the program gets every key.")
    press(page, "Resume without typing")
    state_is(page, "Running")

    session.suspend()
    expect(page.locator("#terminal")).to_have_attribute("data-state", "suspended running")
    page.keyboard.type("typed once.")
    assert terminal.shows("once.").strip() == "ready\ntyped once."
