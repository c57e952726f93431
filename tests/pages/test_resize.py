from tests.pages.support import press, says


def test_limits_and_variables_are_changed_and_a_restart_is_asked_for(visitors, owner, page):
    session = owner.session(env={"NOTE": "two\nlines"})
    session.sh("x=kept", shell="s")
    page.goto(f"{session.path}/settings")
    session.ok("PATCH", limits={"cpus": 0.5}, env={"NOTE": "two\nlines", "THEIRS": "1"})
    page.get_by_label("Memory (MB)").fill("1200")
    page.get_by_label("Environment").fill(page.get_by_label("Environment").input_value() + "\nMINE=2")
    press(page, "Save")
    says(page, "Saved.")
    assert session.get()["limits"].items() >= {"cpus": 0.5, "memory_mb": 1200}.items()
    assert session.sh('echo $x $THEIRS $MINE "$NOTE"', shell="s") == "kept 1 2 two\nlines"

    page.get_by_label("Processes").fill("77")
    visitors.expect_status(409)
    press(page, "Save")
    says(page, "processes from 512 to 77 needs a restart")
    page.get_by_label("Restart if").check()
    press(page, "Save")
    says(page, "Saved.")
    assert session.sh("echo ${x-gone}; ulimit -u", shell="s") == "gone\n77"
