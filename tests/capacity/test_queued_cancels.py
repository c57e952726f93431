"""A cancel is remembered until its session runs again."""

from concurrent.futures import ThreadPoolExecutor

from tests.capacity.support import held, set_quota
from tests.client import eventually


def cancel(session, command):
    return session.ok("POST", f"/commands/{command['id']}/cancel", wait_seconds=0)["state"]


def test_commands_of_a_queued_session_end_or_never_start(stack, owner, session):
    set_quota(stack, owner, max_running=1)
    begun = session.start("trap 'echo bye; exit' TERM; echo ready; sleep 600 & wait")
    eventually(lambda: session.ok("GET", f"/commands/{begun['id']}")["stdout"])
    session.suspend()
    other = held(owner)
    assert [cancel(session, begun) for _ in range(2)] == ["cancelling"] * 2
    assert (session.get()["state"], len(session.events("command_cancelling"))) == ("queued", 1)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(session.run, "touch ran")
        (waiting,) = eventually(
            lambda: [each for each in session.ok("GET", "/commands")["items"] if each["id"] != begun["id"]]
        )
        assert cancel(session, waiting) == "cancelling"
        assert {each["state"] for each in session.ok("GET", "/commands")["items"]} == {"cancelling"}
        other.ok("DELETE")
        assert reply.result()["state"] == "cancelled"
    assert session.wait(begun).items() >= {"state": "cancelled", "stdout": "ready\nbye\n"}.items()
    assert session.sh("ls; pgrep sleep; true") == ""
