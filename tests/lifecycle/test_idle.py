import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.client import eventually, refusal
from tests.marks import soak


def test_work_keeps_a_session_awake_and_says_so(owner):
    sessions = {reason: owner.session() for reason in ("cpu", "command", "terminal", "hold")}
    sessions["cpu"].sh("while :; do :; done &")
    sessions["command"].start("sleep 600")
    sessions["terminal"].terminal(command="while sleep 0.5; do echo tick; done")
    sessions["hold"].ok("PUT", "/hold", seconds=600)
    for session in sessions.values():
        session.ok("PATCH", idle_seconds=4)
    time.sleep(8)
    for reason, session in sessions.items():
        assert session.events("session_suspended") == [], reason
        eventually(lambda reason=reason, session=session: reason in session.get()["awake_because"])
    sessions["hold"].ok("PUT", "/hold", seconds=0)
    sessions["cpu"].run("kill -9 -1")
    for reason in ("hold", "cpu"):
        sessions[reason].until(state="suspended", reason="idle")


def test_looking_is_not_work(session):
    session.sh("python3 -m http.server 8000 &")
    done, terminal = session.run("true"), session.terminal()
    terminal.shows("$")

    def look():
        terminal.text()
        for path in ("/commands", f"/commands/{done['id']}", "/terminals", "/events"):
            session.ok("GET", path)
        return session.get()["state"] == "suspended"

    with terminal.viewer() as tab:
        session.ok("PATCH", idle_seconds=2)
        eventually(look)
        tab.hears(session="suspended")
    with terminal.viewer() as tab:
        tab.tell(type="resize", cols=100, rows=30)
        tab.socket.send(b"\x1b[I")
        tab.read_until(b"user@")
        time.sleep(1)
        assert look()
        session.ok("PATCH", idle_seconds=None)
        tab.socket.send(b"stty size\r")
        tab.read_until(b"30 100")
    assert session.until(state="running")["generation"] == 2


def test_a_quiet_session_rests_and_nobody_notices(session):
    terminal = session.terminal()
    terminal.type("sleep 6; echo timer $((1 + 1))\r")
    session.until_quiet()
    terminal.shows("timer 2")
    session.until_quiet()
    assert session.sh("echo awake") == "awake"
    session.until_quiet()
    assert session.suspend()["kept"] == "snapshot"


@pytest.mark.parametrize("quiet_seconds", [0, *soak(60)])
def test_a_background_process_outlasts_quiet_and_ten_publications(session, quiet_seconds):
    session.sh("x=kept; echo report > /output/report; sleep 6 & sleep 600 &", shell="s")
    time.sleep(quiet_seconds)
    for _ in range(10):
        session.publish()
    after = session.run("kill -0 $! && echo $x", shell="s")
    assert (after["stdout"], after["generation"]) == ("kept\n", 1)


def test_a_hold_wakes_it_and_runs_out(owner):
    session = owner.session()
    session.suspend()
    session.ok("PATCH", idle_seconds=1)
    held = session.ok("PUT", "/hold", seconds=4)
    assert (held["state"], held["awake_because"]) == ("running", ["hold"])
    assert session.until(state="suspended", reason="idle")["changed_at"] > held["hold_until"]


def test_max_awake_suspends_even_a_busy_session(owner):
    session = owner.session()
    command = session.start("sleep 600")
    session.ok("PATCH", max_awake_seconds=2)
    session.until(state="suspended", reason="max_awake", kept="snapshot")
    assert session.ok("GET", f"/commands/{command['id']}")["state"] == "running"


def test_an_expired_session_is_deleted_awake_or_asleep(stack, owner):
    awake, asleep = owner.session(), owner.session()
    asleep.suspend()
    for session in (awake, asleep):
        session.ok("PATCH", expires_at=(datetime.now(UTC) + timedelta(seconds=2)).isoformat())
    for session in (awake, asleep):
        session.until(state="ended", reason="expired")
        assert stack.host_traces(session.id) == []
        assert refusal(session.request("POST", "/resume")) == (409, "session_ended")
