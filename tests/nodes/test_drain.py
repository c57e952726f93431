"""Cordoning, draining and removing nodes, and what users see of it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client import eventually, refusal
from tests.lifecycle.test_holders import HOLD_LARGE
from tests.nodes.operating import act, assert_usable, only_on
from tests.pages.conftest import chromium, visitors  # noqa: F401
from tests.pages.support import (
    PASSWORD,
    confirm,
    enter,
    follow,
    open_shell,
    operator_login,
    press,
    says,
    shows,
)
from tests.previews.support import Visitor

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

COUNT = "i=0; until [ -e stop ]; do echo $((i+=1)); sleep 0.2; done; echo done"
SERVE = "echo served > /tmp/index.html; cd /tmp; python3 -m http.server 8000 &>/dev/null & until curl -s localhost:8000; do sleep 0.1; done"


@pytest.fixture
def owner(stack):
    return stack.member(stack.tenant(), password=PASSWORD)


@pytest.fixture
def threads():
    """After a failure, a stream would never end."""
    yield (pool := ThreadPoolExecutor())
    pool.shutdown(wait=False)


def drain_command(machine, *arguments):
    argv = [sys.executable, "-m", "console.cli", "drain", *arguments]
    return subprocess.run(argv, cwd=machine.code, env=machine.env, capture_output=True, text=True)


def text_of(session, command):
    with session.stream(command) as events:
        seen = [(name, data) for _, name, data in events]
    assert (seen[-1][0], seen[-1][1].get("exit_code")) == ("end", 0), seen[-1]
    return "".join(data["text"] for name, data in seen if name == "stdout")


def test_work_goes_on_through_a_drain(stack, owner, threads):
    with only_on(stack, "a"):
        session, sleeper = owner.session(), owner.session()
        steps = [{"command": "until [ -e stop ]; do sleep 0.2; done; echo made > /output/file"}]
        job = owner.ok("POST", "/jobs", steps=steps, wait_seconds=0)
        eventually(lambda: owner.ok("GET", f"/jobs/{job['id']}")["steps"][0]["state"] == "running", 60)
    sleeper.sh("x=kept", shell="s")
    checkpoint = sleeper.ok("POST", "/checkpoints")
    sleeper.suspend()
    session.sh(SERVE)
    preview, command = session.ok("POST", "/previews", port=8000), session.start(COUNT)
    with session.terminal().viewer() as viewer:
        streamed = threads.submit(text_of, session, command)
        waited = threads.submit(session.ok, "GET", f"/commands/{command['id']}?wait_seconds=110")
        viewer.socket.send(b"y=41; echo set $y\r")
        viewer.read_until(b"set 41")
        # With the bucket away the move cannot end, so these keys are typed in the middle of it.
        stack.nodes["a"].to_bucket.passing.clear()
        assert act(stack, "a", "drain")["state"] == "draining"
        viewer.hears(type="state", session="suspended")
        viewer.socket.send(b"echo now $((y+=1))\r")
        assert session.id in [each["id"] for each in stack.node("a")["remaining"]]
        assert refusal(stack.operator.delete("/nodes/a")) == (409, "node_not_empty")
        stack.nodes["a"].to_bucket.passing.set()
        assert session.sh("cat /tmp/index.html") == "served"
        stack.until_node("a", "drained")
        stack.nodes["a"].power_off()
        viewer.read_until(b"now 42")
        viewer.socket.send(b"echo still $y; touch stop\r")
        viewer.read_until(b"still 42")
        *numbers, last = streamed.result().split()
        assert (numbers, last) == ([str(n) for n in range(1, len(numbers) + 1)], "done")
        assert waited.result()["exit_code"] == 0
    moved = session.get()
    assert (moved["node"], moved["last_resume"]["memory"]) == ("b", True)
    with Visitor(preview, owner) as visitor:
        assert visitor.get("/").text == "served\n"
    owner.ok("POST", f"/sessions/{job['session']}/commands", command="touch stop")
    assert owner.ok("GET", f"/jobs/{job['id']}?wait_seconds=100")["state"] == "succeeded"
    assert sleeper.get()["state"] == "suspended"
    assert sleeper.sh("echo $x", shell="s") == "kept"
    assert owner.session(checkpoint=checkpoint["id"]).sh("echo $x", shell="s") == "kept"
    # The operator's drain outlasts a restart.
    stack.nodes["a"].start()
    eventually(lambda: stack.node("a")["answers"])
    stack.until_node("a", "drained")


def test_a_node_asks_to_leave_and_kills_nothing_that_cannot_be_saved(stack, owner, threads):
    with only_on(stack, "a"):
        session = owner.session()
    session.sh(f"x=kept; {HOLD_LARGE}", shell="s")
    ticking = session.start("until [ -e stop ]; do date +%s.%N; sleep 0.2; done")
    first = threads.submit(drain_command, stack.nodes["a"], "--timeout", "15")
    eventually(lambda: session.events("snapshot_failed"))
    # It is not left frozen. Reading a command thaws nothing.
    before = len(session.ok("GET", f"/commands/{ticking['id']}")["stdout"])
    eventually(lambda: len(session.ok("GET", f"/commands/{ticking['id']}")["stdout"]) > before + 100)
    assert first.result().returncode == 1
    assert f"Session {session.id}: Its snapshot failed" in first.result().stderr
    node = stack.node("a")
    assert (node["state"], node["leaving"], "sleep 601" in node["remaining"][0]["detail"]) == (
        "draining",
        True,
        True,
    )
    assert refusal(stack.operator.post("/nodes/a/uncordon")) == (409, "node_leaving")
    session.sh("touch stop; kill %1; wait", shell="s")
    assert drain_command(stack.nodes["a"]).returncode == 0
    session.until(state="running", node="b")
    assert session.sh("echo $x", shell="s") == "kept"
    stack.nodes["a"].kill()
    assert "No node is running" in drain_command(stack.nodes["a"]).stdout
    stack.nodes["a"].start()
    stack.until_node("a", "ready")

    act(stack, "a", "cordon")
    assert drain_command(stack.nodes["a"]).returncode == 0
    stack.nodes["a"].kill()
    stack.nodes["a"].start()
    stack.until_node("a", "cordoned")


def test_with_no_other_node_a_session_waits_for_its_own(stack, owner):
    with only_on(stack, "a"):
        session = owner.session()
        session.sh("x=kept", shell="s")
        act(stack, "a", "drain")
        stack.until_node("a", "drained")
        assert session.until(state="queued")["reason"] == "no_node"
        act(stack, "a", "uncordon")
        session.until(state="running", node="a")
    assert session.sh("echo $x", shell="s") == "kept"


def test_the_pages_drain_remove_and_add_a_node(stack, owner, visitors):  # noqa: F811
    with only_on(stack, "a"):
        session = owner.session()
    page, admin = visitors.signed_in(owner), visitors.new(stack.url)
    open_shell(page, session)
    enter(page, "x=20; echo set $x")
    shows(page, "set 20")
    admin.context.add_cookies(operator_login(stack))
    admin.goto("/admin/nodes")
    assert_usable(admin)
    follow(admin, "a")
    says(admin, "It is running.")
    assert_usable(admin)
    press(admin, "Drain")
    confirm(admin, "Drain node")
    says(admin, "It is safe to stop.")
    visitors.expect_status(404)
    press(admin, "Remove")
    confirm(admin, "Remove node")
    says(admin, "Removed a.")
    assert refusal(stack.operator.delete("/nodes/b")) == (409, "last_node")
    enter(page, "echo then $((x+1))")
    shows(page, "then 21")
    admin.get_by_label("Name").fill("a")
    admin.get_by_label("Address").fill(stack.nodes["a"].node_url)
    press(admin, "Add node")
    says(admin, "Added a.")
    press(admin, "Cordon")
    says(admin, "a is cordoned.")
