import json
import re

from playwright.sync_api import expect

from tests.client import eventually
from tests.pages.support import PASSWORD, confirm, enter, follow, open_shell, press, says, shows, state_is


def test_colours_wide_characters_top_and_tmux(page, session):
    open_shell(page, session)
    enter(page, r"clear; printf '\e[31mr%s\e[0m \e[38;2;1;200;3mt%s\e[0m\n' ed rue")
    rows = page.locator(".xterm-rows")
    expect(rows.get_by_text("red", exact=True)).to_have_css("color", "rgb(240, 113, 120)")
    expect(rows.get_by_text("true", exact=True)).to_have_css("color", "rgb(1, 200, 3)")

    # The X lands after the two wide characters only if each takes two cells.
    enter(page, r"clear; printf '漢字abc\e[5GX\n'")
    shows(page, "漢字Xbc")

    enter(page, "top")
    shows(page, "%CPU")
    page.keyboard.press("q")
    expect(rows.locator("div", has_text="/workspace")).not_to_have_count(0)
    enter(page, "clear; tmux new -s work")
    shows(page, "[work]")
    page.keyboard.press("Control+b")
    page.keyboard.press("%")
    shows(page, "│")
    enter(page, "echo pane $((20 + 2))")
    shows(page, "pane 22")
    page.reload()
    shows(page, "pane 22")
    shows(page, "[work]")


def test_the_program_follows_the_windows_size(page, session):
    terminal = open_shell(page, session)

    def size():
        screen = session.ok("GET", f"{terminal.path}/screen")
        return screen["rows"], screen["cols"]

    eventually(lambda: size() != (24, 80))
    rows, cols = size()
    page.set_viewport_size({"width": 1050, "height": 600})
    eventually(lambda: size()[0] < rows and size()[1] < cols)
    enter(page, "echo size $(stty size)")
    shows(page, "size {} {}".format(*size()))


def test_ctrl_c_stops_a_flood(page, session):
    open_shell(page, session)
    enter(page, "yes flood$((1 + 1))")
    shows(page, "flood2")
    page.keyboard.press("Control+c")
    shows(page, "/workspace")
    enter(page, "echo status $?")
    shows(page, "status 130")


def test_a_paste_cannot_break_out_of_its_bracket(page, session):
    open_shell(page, session)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("text => navigator.clipboard.writeText(text)", "echo one\x1b[201~\ntouch ran\n")
    page.keyboard.press("Control+Shift+v")
    shows(page, "echo one[201~")
    shows(page, "touch ran")
    page.keyboard.press("Control+c")
    enter(page, "echo files $(ls | wc -l)")
    shows(page, "files 0")


def test_input_that_does_not_arrive_is_counted_outside_the_grid(stack, owner, page, session):
    open_shell(page, session)
    session.suspend()
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", runtime_classes=[stack.runtime_class()])
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("navigator.clipboard.writeText('x'.repeat(2 ** 20))")
    page.keyboard.press("Control+Shift+v")
    # With the two brackets of the paste.
    expect(page.get_by_role("alert")).to_contain_text("1,048,588 bytes of input did not arrive")


def test_keys_typed_while_disconnected_are_counted_too(page, session):
    routes = []
    page.route_web_socket("**/ws/terminals/*", lambda route: routes.append(route))
    session.terminal()
    page.goto(session.path)
    expect(page.locator(".xterm textarea")).to_be_focused()
    page.keyboard.type("ls\n")
    expect(page.get_by_role("alert")).to_contain_text("3 bytes of input did not arrive")

    eventually(lambda: page.wait_for_timeout(10) or routes)
    state = {"session": "running", "terminal": "running", "cols": 80, "rows": 24, "can_type": True}
    routes[0].send(json.dumps({"type": "state", **state}))
    expect(page.locator("#terminal")).to_have_attribute("data-state", "running running")
    page.keyboard.type("pwd\n")
    routes[0].close(code=1013)
    expect(page.get_by_role("alert")).to_contain_text("the last 4 bytes of input may not have arrived")


def test_a_blocked_sequence_is_noticed_outside_the_grid(page, session):
    open_shell(page, session)
    enter(page, r"printf '\e]52;c;aGk=\a'; echo after$((1 + 1))")
    shows(page, "after2")
    expect(page.get_by_role("alert")).to_contain_text("clipboard")
    expect(page.locator(".xterm")).not_to_contain_text("clipboard")
    press(page, "Dismiss")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.keyboard.press("Control+F6")
    expect(page.locator(".xterm textarea")).not_to_be_focused()


def test_a_teammate_watches_then_controls_then_loses_it(stack, visitors, owner, page, session):
    teammate = stack.member(owner.tenant, password=PASSWORD)
    terminal = open_shell(page, session)
    follow(page, "Sharing")
    press(page, "Share")
    says(page, "can now watch")
    follow(page, "Terminal")
    shows(page, "/workspace")

    theirs = visitors.signed_in(teammate)
    follow(theirs, session.id[:8])
    shows(theirs, "/workspace")
    says(theirs, "You are watching")
    expect(theirs.locator("main").get_by_role("button")).to_have_count(0)
    theirs.keyboard.type("intruding")
    enter(page, "echo seen $((1 + 1))")
    shows(theirs, "seen 2")
    assert "intruding" not in terminal.text()

    with theirs.expect_event("load"):
        session.ok("PUT", f"/shares/{teammate.username}", access="control")
    shows(theirs, "seen 2")
    enter(theirs, "echo typed $((1 + 2))")
    shows(page, "typed 3")

    visitors.expect_status(404)
    session.ok("DELETE", f"/shares/{teammate.username}")
    says(theirs, "No such session.")


def test_terminals_open_close_exit_and_get_lost(page, session):
    page.goto(session.path)
    says(page, "No terminal is open")
    press(page, "New terminal")
    shows(page, "/workspace")
    enter(page, "echo first $((0 + 1))")
    shows(page, "first 1")
    press(page, "New terminal")
    expect(page.get_by_role("link", name="Shell 2")).to_have_attribute("aria-current", "page")
    press(page, "Close Shell 2")
    confirm(page, "Close terminal")
    shows(page, "first 1")

    enter(page, "exit 3")
    says(page, "exited with code 3")
    press(page, "Open a new terminal")
    expect(page.get_by_role("link", name="Shell 3")).to_be_visible()
    shows(page, "/workspace")

    session.suspend(memory=False)
    says(page, "This terminal was lost")
    says(page, "Only its files were kept")
    press(page, "Open a new terminal")
    says(page, "Its memory was not restored")
    shows(page, "/workspace")


def test_a_recording_plays_without_waking_the_session(page, session):
    terminal = session.terminal()
    terminal.type("echo recorded $((4 + 4))\r")
    terminal.shows("recorded 8")
    session.suspend()
    page.goto(f"{session.path}/recordings")
    press(page, "Play")
    shows(page, "recorded 8")
    with page.expect_download() as download:
        follow(page, "Download")
    assert re.search(r'"version": ?2', download.value.path().read_text())
    state_is(page, "Suspended")
    assert session.get()["generation"] == 1
