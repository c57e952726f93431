"""A wait for a command wakes its session, or says why it may not."""

from concurrent.futures import ThreadPoolExecutor

from tests.client import Session, eventually, refusal
from tests.lifecycle.test_holders import HOLD_LARGE


def wait(session, command, seconds=100):
    return session.request("GET", f"/commands/{command['id']}?wait_seconds={seconds}")


def test_a_wait_wakes_the_session_and_a_poll_does_not(owner, session):
    done = session.run("true")
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(session.run, "echo began; read line; echo $line", stdin=True)
        (command,) = eventually(
            lambda: [each for each in session.ok("GET", "/commands")["items"] if each["stdout"]]
        )
        session.ok("POST", "/suspend")
        session.until(state="running", generation=2)
        session.ok("POST", f"/commands/{command['id']}/stdin", text="went on\n")
        assert running.result()["stdout"] == "began\nwent on\n"
    assert session.events("session_resuming")[-1]["actor"] == owner.username

    command = session.start("sleep 600")
    session.suspend()
    assert wait(session, command, 0).json()["state"] == "running"
    assert session.wait(done) == session.ok("GET", "/commands")["items"][-1]
    assert session.get()["state"] == "suspended"
    assert wait(session, command, 0.1).json()["state"] == "running"
    assert session.get().items() >= {"state": "running", "generation": 3}.items()


def test_a_wait_that_may_not_wake_says_why(stack, owner, session):
    watcher = Session(stack.member(owner.tenant), session.id)
    session.ok("PUT", f"/shares/{watcher.client.username}", access="watch")
    command = session.start("sleep 600")
    assert wait(watcher, command, 0.1).json()["state"] == "running"
    session.suspend()
    assert refusal(wait(watcher, command)) == (403, "control_required")
    followed = watcher.request("GET", f"/commands/{command['id']}/stream?wake=true").text
    assert '"code": "control_required"' in followed
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", active=False)
    assert refusal(wait(Session(stack.operator, session.id), command)) == (403, "tenant_inactive")
    assert (
        Session(stack.operator, session.id).get().items() >= {"state": "suspended", "generation": 1}.items()
    )


def test_a_wait_does_not_outlast_max_awake_seconds(session):
    command = session.start("sleep 600")
    session.ok("PATCH", max_awake_seconds=1)
    for _ in range(2):
        assert refusal(wait(session, command)) == (409, "max_awake")
    assert session.get().items() >= {"state": "suspended", "generation": 1}.items()


def test_a_token_that_was_revoked_during_a_wait_wakes_nothing(stack, owner, session):
    operators = Session(stack.operator, session.id)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(
            session.request,
            "POST",
            "/commands",
            json={"command": "echo began; sleep 600", "wait_seconds": 100},
        )
        eventually(lambda: any(each["stdout"] for each in operators.ok("GET", "/commands")["items"]))
        stack.operator.ok("DELETE", f"/tenants/{owner.tenant}/tokens/{owner.token_id}")
        operators.suspend()
        assert running.result().status_code == 401
    assert operators.get()["generation"] == 1


def test_a_wait_lets_a_command_finish_after_a_snapshot_that_failed(session):
    command = session.start(f"{HOLD_LARGE}; echo began; sleep 3")
    eventually(lambda: wait(session, command, 0).json()["stdout"])
    assert session.request("POST", "/suspend").status_code == 409
    assert session.wait(command)["exit_code"] == 0


def test_a_wait_does_not_thaw_a_session_that_is_frozen_for_max_awake_seconds(session):
    command = session.start(f"{HOLD_LARGE}; echo began; sleep 600")
    eventually(lambda: wait(session, command, 0).json()["stdout"])
    session.ok("PATCH", max_awake_seconds=1)
    for _ in range(2):
        assert refusal(wait(session, command)) == (409, "max_awake")
    assert session.get()["generation"] == 1
