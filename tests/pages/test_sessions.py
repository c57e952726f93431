import pytest
from playwright.sync_api import expect

from tests.lifecycle.test_holders import HOLD_LARGE
from tests.pages.support import PASSWORD, confirm, enter, follow, press, says, shows, state_is

TABS = ["Terminal", "Commands", "Files", "Recordings", "Sharing", "Events", "Settings"]


def test_a_session_is_made_with_options_and_a_mistake_loses_nothing(visitors, owner, page):
    says(page, "No sessions yet")
    follow(page, "With options…")
    page.get_by_label("Name").fill("<i>agent</i>")
    page.get_by_text("Limits, timeouts").click()
    page.get_by_label("Memory").fill("1")
    page.get_by_label("Environment").fill("GREETING=a=b c")
    page.get_by_label("Labels").fill("items=many\nteam=web")
    visitors.expect_status(422)
    press(page, "Create session")
    expect(page.get_by_label("Memory")).to_have_accessible_description("It must be from 128 to 16384, not 1.")
    page.get_by_label("Memory").fill("512")
    press(page, "Create session")
    shows(page, "/workspace")
    enter(page, 'echo "[$GREETING]"')
    shows(page, "[a=b c]")
    expect(page.get_by_role("heading", level=1)).to_have_text("<i>agent</i>")
    says(page, "items=many")
    (made,) = owner.ok("GET", "/sessions")["items"]
    assert (made["limits"]["memory_mb"], made["labels"]) == (512, {"items": "many", "team": "web"})


def test_the_list_is_live_and_filters(owner, page):
    web, other = owner.session(name="web", labels={"team": "web"}), owner.session(name="other")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(2)
    web.suspend()
    expect(rows.filter(has_text="team=web")).to_contain_text("Suspended on request.")
    other.ok("DELETE")
    expect(rows).to_have_count(1)
    for query, found in [
        ("q=WE", "web"),
        ("q=team=web", "web"),
        ("state=ended", "other"),
        ("q=team=x", None),
    ]:
        page.goto(f"/?{query}")
        expect(rows.locator("a.strong")).to_have_text([found] if found else [])


def test_the_buttons_change_its_state_and_looking_never_does(owner, page, session):
    session.terminal()
    page.goto(session.path)
    page.get_by_text("Keep awake", exact=True).click()
    press(page, "For 1 hour")
    says(page, "Keep awake is on")
    page.get_by_text("Keep awake", exact=True).click()
    press(page, "Stop keeping it awake")
    expect(page.locator("#facts")).not_to_contain_text("Kept awake")

    press(page, "Suspend")
    state_is(page, "Suspended")
    says(page, "Memory, processes and files")
    for tab in TABS:
        follow(page.get_by_label("Session", exact=True), tab)
        state_is(page, "Suspended")
    page.get_by_label("Name").fill("renamed")
    press(page, "Save")
    expect(page.get_by_role("heading", level=1)).to_have_text("renamed")
    assert session.get()["generation"] == 1
    press(page, "Resume")
    state_is(page, "Running")

    press(page, "Delete")
    confirm(page, "Cancel")
    assert session.get()["state"] == "running"
    press(page, "Delete")
    confirm(page, "Delete session")
    says(page, "Deleted renamed.")
    page.goto(session.path)
    for tab in TABS:
        follow(page.get_by_label("Session", exact=True), tab)
        state_is(page, "Deleted")


def test_a_failing_snapshot_says_why_and_can_be_forced(page, session):
    session.sh(HOLD_LARGE)
    page.goto(session.path)
    press(page, "Suspend")
    says(page, "The session cannot be suspended")
    says(page, "/workspace/large")
    state_is(page, "Running")
    press(page, "Force suspend")
    confirm(page, "Force suspend")
    state_is(page, "Suspended")
    says(page, "Processes ended. A forced suspension ended pid")
    assert [notice["kind"] for notice in session.run("true")["notices"]] == ["processes_ended"]


def test_commands_run_show_inert_text_and_are_cancelled(page, session):
    page.goto(f"{session.path}/commands")
    page.get_by_label("Command", exact=True).fill(
        r"printf '<img src=x>\e[31mred\e]0;t\a'; echo oops >&2; exit 4"
    )
    press(page, "Run")
    expect(page.locator("#stdout")).to_have_text(r"<img src=x>red\x1b]0;t\x07")
    expect(page.locator("#stderr")).to_have_text("oops")
    says(page, "Exit 4")

    slow = session.start("until [ -e go ]; do sleep 0.1; done; echo later; sleep 600")
    page.goto(f"{session.path}/commands/{slow['id']}")
    says(page, "Awake because a command is running")
    session.sh("touch go")
    expect(page.locator("#stdout")).to_have_text("later")
    press(page, "Cancel")
    says(page, "Cancelled")
    follow(page, "← All commands")
    expect(page.locator("tbody .state")).to_have_text(["Exit 0", "Cancelled", "Exit 4"])


def test_files_are_browsed_uploaded_read_downloaded_and_deleted(page, session):
    session.sh(r"mkdir docs; printf '<b>hi\e[2J' > $'docs/a\nb&#?.txt'; ln -s docs link")
    session.suspend()
    page.goto(f"{session.path}/files")
    press(page, "Resume and show files")
    follow(page, "link")
    follow(page, r"a\nb&#?.txt")
    expect(page.locator("#text")).to_have_text(r"<b>hi\x1b[2J")

    follow(page, "/output")
    says(page, "This folder is empty")
    name, content = "résumé 100%.bin", bytes(range(256)) * 12_000
    with page.expect_file_chooser() as chooser:
        press(page, "Upload files")
    chooser.value.set_files([{"name": name, "mimeType": "application/octet-stream", "buffer": content}])
    with page.expect_download() as download:
        follow(page, f"Download {name}")
    assert (download.value.suggested_filename, download.value.path().read_bytes()) == (name, content)
    press(page, f"Delete {name}")
    confirm(page, "Delete")
    says(page, "This folder is empty")


def test_a_refused_upload_says_why(visitors, page, session):
    visitors.expect_status(403)
    page.goto(f"{session.path}/files?path=/etc")
    page.locator("#upload").set_input_files([{"name": "a", "mimeType": "text/plain", "buffer": b"a"}])
    says(page, "a was not uploaded. /etc/a: Permission denied")


@pytest.mark.parametrize(("exports", "status"), [("open", 200), ("reviewed", 403)])
def test_downloads_follow_the_tenants_exports(stack, owner, page, session, exports, status):
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", exports=exports)
    session.sh("echo text > a")
    page.goto(f"{session.path}/files?path=a")
    expect(page.locator("#text")).to_have_text("text")
    expect(page.get_by_role("link", name="Download")).to_have_count(int(status == 200))
    assert page.request.get(f"{session.path}/files/download?path=a").status == status


def test_a_watcher_can_post_nothing_and_a_post_needs_its_token(stack, visitors, owner, page, session):
    watcher = stack.member(owner.tenant, password=PASSWORD)
    session.ok("PUT", f"/shares/{watcher.username}", access="watch")
    terminal, command = session.terminal(), session.start("sleep 600")
    theirs = visitors.signed_in(watcher)
    signed = {"X-CSRFToken": theirs.locator("#act [name=csrfmiddlewaretoken]").input_value()}
    posts = ["suspend", "resume", "hold?seconds=1", "delete", "settings", "terminals", "commands", "sharing"]
    posts += [f"terminals/{terminal.id}/close", f"commands/{command['id']}/cancel", "files/delete?path=a"]
    for method, path in [("PUT", "files?path=a"), *(("POST", path) for path in posts)]:
        refused = theirs.request.fetch(f"{session.path}/{path}", method=method, headers=signed)
        assert (refused.status, "out of date" in refused.text()) == (403, False), path
        assert "out of date" in page.request.fetch(f"{session.path}/{path}", method=method).text(), path
    assert theirs.request.get(f"{session.path}/files/download?path=/etc/passwd").status == 403
    assert "passwd" not in theirs.request.get(f"{session.path}/files?path=/etc").text()


def test_no_page_is_wider_than_a_phone(owner, page):
    session = owner.session(name="w" * 100, labels={"k" * 100: "v" * 256})
    session.terminal()
    session.sh("touch " + "f" * 200)
    page.set_viewport_size({"width": 375, "height": 700})
    tabs = ["", "/commands", "/files", "/recordings", "/sharing", "/events", "/settings"]
    paths = ["/", "/sessions/new", "/account", "/api/v1/docs", *(session.path + tab for tab in tabs)]
    for path in paths + [f"/tenants/{owner.tenant}/{name}" for name in ("members", "tokens", "audit")]:
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, path
