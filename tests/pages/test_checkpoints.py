"""The timeline of checkpoints, and the rollbacks and forks that start from it."""

import re

from playwright.sync_api import expect

from tests.client import Session
from tests.lifecycle.test_holders import HOLD_LARGE
from tests.pages.support import (
    confirm,
    enter,
    follow,
    open_shell,
    press,
    says,
    shows,
    state_is,
)
from tests.pages.test_live_pages import poll

NAME = "<b>before</b> the upgrade"


def checkpoints_of(session):
    return session.ok("GET", "/checkpoints")["items"]


def choose(page, checkpoint, action):
    page.get_by_label(f"More for {checkpoint}").click()
    page.locator(".menu[open]").get_by_text(action).click()


def test_a_checkpoint_is_taken_compared_rolled_back_to_and_deleted(page, session):
    session.sh("echo one > notes")
    page.goto(f"{session.path}/checkpoints")
    says(page, "No checkpoints yet")
    page.get_by_label("Name").fill(NAME)
    page.get_by_role("button", name="Take checkpoint").dblclick()
    says(page, f"Took the checkpoint {NAME}")
    expect(page.locator(".saved")).to_contain_text([f"by {session.client.username}"])
    expect(page.locator(".saved")).to_contain_text("Memory, processes and files")
    assert [each["name"] for each in checkpoints_of(session)] == [NAME]

    session.sh("echo three > notes; touch '<i>new'")
    follow(page, f"Changes since {NAME}")
    expect(page.locator(".changes tbody td")).to_have_text(
        ["Added", "/workspace/<i>new", "0 bytes", "Changed", "/workspace/notes", "4 bytes → 6 bytes"]
    )
    press(page, f"Roll back to {NAME}")
    says(page, "roll back to that to undo this")
    confirm(page, "Roll back")
    expect(page.locator(".timeline > li")).to_contain_text(
        ["Now", f"Rolled back to {NAME}", "automatic", "The session continues from here"]
    )
    assert session.sh("cat notes") == "one"

    press(page, "Roll back to Before rollback")
    confirm(page, "Roll back")
    says(page, "Rolled back to Before rollback. To undo this")
    assert session.sh("cat notes") == "three"

    choose(page, NAME, "Delete checkpoint")
    confirm(page, "Delete checkpoint")
    expect(page.locator(".saved h2")).to_have_text(["Before rollback"] * 2)


def test_open_pages_follow_a_rollback_that_is_made_elsewhere(page, session):
    open_shell(page, session)
    enter(page, "n=1; echo first $n")
    shows(page, "first 1")
    checkpoint = session.ok("POST", "/checkpoints", name="early")
    enter(page, "n=2; touch later.txt; echo second $n")
    shows(page, "second 2")
    later, files = page.context.new_page(), page.context.new_page()
    later.goto(f"{session.path}?terminal={session.terminal().id}")
    shows(later, "/workspace")
    files.goto(f"{session.path}/files")
    says(files, "later.txt")

    session.ok("POST", "/rollback", checkpoint=checkpoint["id"])
    says(later, "This terminal ended when the session was rolled back")
    says(files, "This folder is empty")
    expect(page.locator("#facts")).to_contain_text("To early")
    expect(page.locator(".xterm-rows")).not_to_contain_text("second 2")
    expect(page.locator("#terminal")).to_have_attribute("data-state", "running running")
    page.locator("#terminal").click()
    enter(page, "echo third $n")
    shows(page, "third 1")


def test_memory_that_cannot_be_saved_names_its_holder_and_files_are_offered(visitors, page, session):
    visitors.expect_status(409)
    session.sh(HOLD_LARGE, shell="holder")
    page.goto(f"{session.path}/checkpoints")
    page.get_by_label("Name").fill("held")
    press(page, "Take checkpoint")
    expect(page.locator("#unsaved")).to_contain_text("No checkpoint was taken")
    expect(page.locator("#unsaved")).to_contain_text("(sleep 601): /workspace/large")
    press(page, "Save files only")
    expect(page.locator(".saved")).to_contain_text("Files only. It was taken without memory.")

    follow(page, "Fork from now")
    press(page, "Fork")
    expect(page.locator("#unsaved")).to_contain_text("The session was not forked")
    follow(page, "Cancel")
    press(page, "Roll back to held")
    confirm(page, "Roll back")
    expect(page.locator("#unsaved")).to_contain_text("The session was not rolled back")
    press(page, "Save files only, and roll back")
    confirm(page, "Roll back")
    says(page, "The session continues from here")
    state_is(page, "Running")


def test_copies_get_the_chosen_credentials_and_say_where_they_came_from(owner, page):
    for name in ("kept", "dropped"):
        owner.ok("POST", "/credentials", name=name, env=name.upper(), hosts=["api.example.com"], secret="s")
    source = owner.session(name="source", credentials=["kept", "dropped"])
    source.sh("echo then > notes")
    source.ok("POST", "/checkpoints", name="ready")
    source.sh("echo now > notes")

    page.goto(f"{source.path}/checkpoints")
    choose(page, "ready", "Make a template")
    expect(page.locator("main")).to_contain_text("ready")
    expect(page).to_have_url(re.compile("/templates/new"))
    page.goto(f"{source.path}/checkpoints")
    choose(page, "ready", "Fork from here")
    page.get_by_label("Labels").fill("try=a")
    page.get_by_label("dropped").uncheck()
    press(page, "Fork")
    expect(page.locator("#facts")).to_contain_text("source, at its checkpoint ready")
    copy = Session(owner, page.url.rpartition("/")[2])
    assert copy.sh("cat notes") == "then"
    assert copy.get()["labels"] == {"try": "a"}
    assert copy.get()["credentials"] == ["kept"]
    copy.ok("DELETE")

    page.goto(f"{source.path}/fork")
    page.get_by_label("Copies").fill("2")
    page.get_by_role("button", name="Fork").dblclick()
    says(page, "Made 2 copies of source")
    made = [
        each for each in owner.ok("GET", "/sessions")["items"] if each["parent"] and each["id"] != copy.id
    ]
    assert [Session(owner, each["id"]).sh("cat notes") for each in made] == ["now", "now"]


def test_a_watcher_follows_the_timeline_and_has_no_controls(stack, visitors, page, owner):
    session = stack.member(owner.tenant).session(name="theirs")
    session.ok("PUT", f"/shares/{owner.username}", access="watch")
    page.goto(f"{session.path}/checkpoints")
    checkpoint = session.ok("POST", "/checkpoints", name="seen", memory=False)
    poll(page)
    expect(page.locator(".saved h2")).to_have_text("seen")
    expect(page.locator(".panel").locator("a, button, input, summary")).to_have_count(0)
    visitors.expect_status(403)
    for address in (f"checkpoints/{checkpoint['id']}/changes", "fork"):
        assert page.goto(f"{session.path}/{address}").status == 403

    (copy,) = session.ok("POST", "/forks", checkpoint=checkpoint["id"])["items"]
    session.client.ok("PUT", f"/sessions/{copy['id']}/shares/{owner.username}", access="watch")
    session.ok("DELETE", f"/shares/{owner.username}")
    page.goto(f"/sessions/{copy['id']}")
    expect(page.locator("#facts")).to_contain_text("A session that is not shared with you")
