from playwright.sync_api import expect

from tests.pages.support import confirm, follow, press, says, state_is


def test_a_job_shows_its_steps_logs_and_results(owner, page):
    follow(page, "Jobs")
    says(page, f"curl {owner.url}/api/v1/jobs")
    steps = [
        {
            "name": "Total",
            "command": "echo '<b>sum</b>'; echo odd >&2; echo 3 > /output/sum.txt",
            "egress": [],
        }
    ]
    owner.ok("POST", "/jobs", name="totals", steps=steps, wait_seconds=100)
    page.reload()
    follow(page, "totals")
    state_is(page, "Succeeded")
    expect(page.locator("#step-1 .log")).to_have_text(["<b>sum</b>", "odd"])
    expect(page.locator("#step-1")).to_contain_text("No access")
    follow(page.locator("#results"), "sum.txt")
    expect(page.locator("#facts")).to_contain_text("totals, succeeded")


def test_a_running_job_is_followed_and_cancelled(owner, page):
    steps = [{"command": "touch /output/a; echo working; sleep 600"}, {"command": "true"}]
    job = owner.ok("POST", "/jobs", steps=steps, wait_seconds=0)
    page.goto(f"/jobs/{job['id']}")
    expect(page.locator("#step-1 .log")).to_have_text("working")
    state_is(page, "Running")
    press(page, "Cancel job")
    confirm(page, "Stop the job")
    state_is(page, "Cancelled")
    expect(page.locator("#step-1 .log")).to_have_text("working")
    expect(page.locator("#step-1 .state")).to_have_text("Cancelled")
    expect(page.locator("#step-2 .state")).to_have_text("Skipped")
    assert owner.ok("GET", "/artifacts")["items"] == []
    follow(page, "View events")
    says(page, "because its job was cancelled.")
