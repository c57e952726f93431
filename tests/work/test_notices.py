from tests.client import eventually, refusal


def kinds(command):
    return [notice["kind"] for notice in command["notices"]]


def test_the_first_command_that_starts_is_told_of_lost_memory(stack, session):
    assert kinds(session.run("true")) == []
    session.suspend()
    assert kinds(session.run("true")) == []
    stack.kill_sandbox(session.id)
    session.until(state="suspended")
    assert refusal(session.request("POST", "/commands", json={"command": "true", "cwd": "/no"})) == (
        422,
        "bad_cwd",
    )

    def post():
        return session.request(
            "POST", "/commands", json={"command": "true"}, headers={"Idempotency-Key": "k"}
        ).json()

    told = post()
    assert kinds(told) == ["memory_lost"]
    assert "stopped unexpectedly" in told["notices"][0]["detail"]
    assert (
        post()
        == session.ok("GET", f"/commands/{told['id']}")
        == session.ok("GET", "/commands")["items"][0]
        == told
    )
    with session.stream(told) as events:
        assert list(events)[-1][2]["notices"] == told["notices"]
    assert kinds(session.run("true")) == []


def test_a_command_keeps_its_notices_when_the_session_is_deleted(session):
    session.suspend(memory=False)
    running = session.start("sleep 600")
    session.ok("DELETE")
    assert kinds(running) == kinds(session.wait(running)) == ["memory_lost"]


def test_a_new_node_neither_loses_nor_repeats_a_notice(stack, session):
    session.run("true", shell="s")
    session.suspend(memory=False)
    session.ok("POST", "/resume")
    stack.kill("node")
    running = session.start("read line", shell="s", stdin=True)
    stack.kill("node")
    session.ok("POST", f"/commands/{running['id']}/stdin", text="\n")
    assert kinds(session.wait(running)) == ["memory_lost", "shell_reset"]
    assert kinds(session.run("true", shell="s")) == []


def test_the_first_command_in_a_replaced_shell_is_told(session):
    assert kinds(session.run("x=1", shell="other")) == []
    for ending in ("set -e; false", "exit", "kill -9 $$"):
        assert kinds(session.run(ending, shell="s")) == []
        refused = session.request("POST", "/commands", json={"command": "true", "shell": "s", "cwd": "/no"})
        assert refusal(refused) == (422, "bad_cwd")
        assert kinds(session.run("true")) == kinds(session.run("true", shell="other")) == []
        assert kinds(session.run("true", shell="s")) == ["shell_reset"], ending
    session.suspend()
    assert kinds(session.run("true", shell="s")) == []
    session.suspend(memory=False)
    assert kinds(session.run("true", shell="s")) == ["memory_lost", "shell_reset"]
    assert kinds(session.run("true", shell="other")) == ["shell_reset"]


def test_a_shell_that_a_cancel_or_the_memory_guard_kills_is_reported(owner):
    session = owner.session(limits={"memory_mb": 128})
    deaf = session.start("trap '' USR1 INT; echo began; while :; do :; done", shell="s")
    eventually(lambda: session.ok("GET", f"/commands/{deaf['id']}")["stdout"])
    assert session.ok("POST", f"/commands/{deaf['id']}/cancel")["state"] == "cancelled"
    hog = session.run('x=$(printf %1000000s); while :; do all+=("$x"); done', shell="s")
    assert (kinds(hog), hog["exit_code"]) == (["shell_reset"], 137)
    assert kinds(session.run("true", shell="s")) == ["shell_reset"]
