import re

from playwright.sync_api import expect

from tests.client import Session
from tests.pages.support import Visitors, enter, follow, press, says, shows, state_is
from tests.stack import Stack


def test_unsaved_work_survives_idleness_and_a_restart_of_stockade(chromium):
    with Stack() as stack, Visitors(chromium) as visitors:
        page = visitors.new(stack.url)
        page.goto(re.search(r"http://\S+/login/link/\w+", stack.log)[0])
        press(page, "New session")
        shows(page, "/workspace")
        session = Session(stack.operator, page.url.rpartition("/")[2])

        enter(page, "ANSWER=$((6 * 7)); python3 -m http.server 8123 &")
        shows(page, "Serving HTTP")
        enter(page, "vim notes.txt")
        shows(page, "[New]")
        page.keyboard.type("inever saved")
        shows(page, "never saved")
        assert stack.host_processes(session.id)

        follow(page, "Settings")
        page.get_by_label("Idle timeout").fill("2")
        press(page, "Save")
        says(page, "Saved.")
        page.goto("about:blank")
        suspended = session.until(60, state="suspended")
        assert (suspended["reason"], suspended["kept"]) == ("idle", "snapshot")
        assert stack.host_processes(session.id) == []
        session.ok("PATCH", idle_seconds=300)

        stack.stop()
        stack.start()

        page.goto(session.path)
        shows(page, "never saved")
        says(page, "Typing resumes it")
        # A whole round of polling, to show that it too wakes nothing.
        with page.expect_response(lambda response: response.request.resource_type == "fetch"):
            state_is(page, "Suspended")
        looked_at = session.get()
        assert (looked_at["state"], looked_at["generation"]) == ("suspended", suspended["generation"])

        page.keyboard.type(", until now")
        shows(page, "never saved, until now")
        state_is(page, "Running")
        expect(page.locator("#facts")).to_contain_text("Memory restored")
        page.keyboard.press("Escape")
        enter(page, ":wq")
        shows(page, "/workspace$")
        enter(page, 'echo "$ANSWER says: $(curl -s localhost:8123/notes.txt)"')
        shows(page, "42 says: never saved, until now")
        assert "Traceback" not in stack.log
