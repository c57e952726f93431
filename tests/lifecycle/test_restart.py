import pytest

from tests import builds
from tests.client import Session
from tests.marks import soak


def test_a_new_node_adopts_its_sandboxes(stack, owner):
    busy, frozen = owner.session(), owner.session()
    frozen.sh("x=kept", shell="s")
    terminal = busy.terminal()
    terminal.type("echo before $((1 + 1))\r")
    terminal.shows("before 2")
    command = busy.start("for n in $(seq 0 99); do seq ${n}001 ${n}999; sleep 0.03; done")
    frozen.until_quiet()
    stack.kill("node")
    assert busy.wait(command)["exit_code"] == 0
    output = busy.request("GET", f"/commands/{command['id']}/output").text
    assert output.split() == [str(number) for number in range(1, 100_000) if number % 1000]
    terminal.type("echo after $((1 + 2))\r")
    assert terminal.shows("after 3").count("before 2") == 1
    assert frozen.sh("echo $x", shell="s") == "kept"
    assert busy.get()["generation"] == frozen.get()["generation"] == 1
    assert busy.suspend()["kept"] == "snapshot"
    assert stack.host_traces(busy.id) == []


@pytest.mark.parametrize("victim", [*soak("web"), "node"])
def test_a_transition_is_finished_after_a_kill(stack, owner, victim):
    session = Session(owner, owner.ok("POST", "/sessions", wait_seconds=0)["id"])
    stack.kill(victim)
    session.sh("x=kept; echo durable > file", shell="s")
    session.ok("POST", "/suspend", wait_seconds=0)
    stack.kill(victim)
    session.until(state="suspended", kept="snapshot")
    session.ok("POST", "/resume", wait_seconds=0)
    stack.kill(victim)
    memory = session.until(state="running")["last_resume"]["memory"]
    assert session.sh("echo ${x:-gone}; cat file", shell="s") == (
        "kept\ndurable" if memory else "gone\ndurable"
    )
    session.ok("DELETE", "?wait_seconds=0")
    stack.kill(victim)
    session.until(state="ended")
    assert stack.host_traces(session.id) == []


def test_stopping_suspends_sessions_unless_they_are_to_keep_running(new_stack):
    with new_stack() as stack:
        session = stack.operator.session()
        session.sh("x=kept; echo durable > file", shell="s")
        stack.stop()
        assert stack.host_traces(session.id) == []

        stack.start("--keep-running")
        assert session.get().items() >= {"state": "suspended", "reason": "shutdown"}.items()
        assert session.sh("echo $x", shell="s") == "kept"
        stack.stop()
        assert stack.host_processes(session.id)

        stack.start("--keep-running")
        assert session.run("echo $x", shell="s").items() >= {"stdout": "kept\n", "generation": 2}.items()
        stack.stop()
        stack.kill_sandbox(session.id)

        # The snapshot that it once woke from is spent: old memory must not return over newer files.
        stack.start()
        session.until(state="suspended", reason="crashed", kept="files")
        assert session.sh("echo ${x:-gone}; cat file", shell="s") == "gone\ndurable"
        assert "Traceback" not in stack.log


@pytest.mark.soak
def test_a_snapshot_keeps_its_build_through_an_upgrade_until_that_is_revoked(new_stack, tmp_path):
    with new_stack() as stack:
        session = stack.operator.session()
        session.sh("x=kept; echo durable > file", shell="s")
        old_build = session.get()["runtime_build"]
        stack.stop()

        stack.env["STOCKADE_RUNSC"] = str(builds.later(tmp_path))
        stack.start()
        new_build = stack.operator.session().get()["runtime_build"]
        assert session.sh("echo $x", shell="s") == "kept"
        assert session.get()["runtime_build"] == old_build != new_build

        stack.operator.ok("PATCH", f"/runtime-builds/{old_build}", revoked=True)
        session.until(state="suspended", reason="revoked")
        assert session.sh("echo ${x:-gone}; cat file", shell="s") == "gone\ndurable"
        now = session.get()
        assert (now["runtime_build"], now["last_resume"]["reason"]) == (new_build, "runtime_revoked")
