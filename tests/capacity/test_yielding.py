"""Held and busy sessions yield to other tenants, on real sandboxes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.capacity.support import held, operator_pages, queued, usage
from tests.client import Session, eventually, refusal
from tests.lifecycle.test_holders import HOLD_LARGE
from tests.stack import Stack

UNTIL_TOLD = "echo before; until [ -e /tmp/go ]; do sleep 0.1; done; echo after"


@pytest.fixture(scope="module")
def installation():
    with Stack(MIN_RUN_SECONDS=2, CAPACITY_CPUS=16, SPARES=0) as running:
        yield running


def two_tenants(stack):
    return (stack.member(stack.tenant()) for _ in range(2))


def visit(client):
    made = client.ok("POST", "/sessions", wait_seconds=100)
    assert made["state"] == "running"
    visitor = Session(client, made["id"])
    visitor.ok("PUT", "/hold", seconds=600)
    return visitor


def call_is_refused(session):
    response = session.request("POST", "/commands", json={"command": "true", "wait_seconds": 0})
    return refusal(response) == (503, "session_queued") and "yielded" in response.json()["detail"]


def test_a_held_session_yields_says_why_and_comes_back_with_its_command(stack):
    greedy, honest = two_tenants(stack)
    large = held(greedy, limits={"cpus": 16})
    large.sh("x=42", shell="main")
    command, unwanted = large.start(UNTIL_TOLD), large.start("sleep 600")
    visitor = visit(honest)
    shown = large.until(state="queued")
    assert shown.items() >= {"reason": "yielded", "waiting_for": "cpus", "kept": "snapshot"}.items()
    assert large.events("session_suspended")[0]["detail"]["reason"] == "yielded"
    with operator_pages(stack) as page_at:
        commands = page_at(f"{large.path}/commands")
    assert "Number 1 in the queue. It yielded to another tenant" in commands
    assert ">Paused<" in commands
    assert call_is_refused(large)
    assert large.ok("GET", f"/commands/{command['id']}?wait_seconds=1")["state"] == "running"
    assert large.ok("POST", f"/commands/{unwanted['id']}/cancel", wait_seconds=0)["state"] == "cancelling"
    # Its tenant is not shut out by it either.
    visit(greedy).ok("DELETE")

    visitor.ok("DELETE")
    assert "hold" in large.until(state="running")["awake_because"]
    assert large.wait(unwanted)["state"] == "cancelled"
    assert large.sh("touch /tmp/go; echo $x", shell="main") == "42"
    assert large.wait(command)["stdout"] == "before\nafter\n"

    # One that its owner suspends meanwhile stays so.
    visitor = visit(honest)
    large.suspend()
    visitor.ok("DELETE")
    assert large.get().items() >= {"state": "suspended", "kept": "snapshot"}.items()


def test_a_job_that_yields_keeps_its_time(stack):
    greedy, honest = two_tenants(stack)
    job = greedy.ok("POST", "/jobs", steps=[{"command": UNTIL_TOLD}], limits={"cpus": 16}, wait_seconds=0)
    path, session = f"/jobs/{job['id']}", Session(greedy, job["session"])
    deadline = eventually(lambda: (now := greedy.ok("GET", path))["steps"][0]["stdout"] and now["deadline"])
    visitor = visit(honest)
    eventually(lambda: greedy.ok("GET", path)["reason"] == "yielded")
    visitor.ok("DELETE")
    session.until(state="running")
    session.request("POST", "/commands", json={"command": "touch /tmp/go", "wait_seconds": 0})
    done = greedy.ok("GET", f"{path}?wait_seconds=100")
    assert (done["state"], done["steps"][0]["stdout"]) == ("succeeded", "before\nafter\n")
    assert done["deadline"] > deadline


def test_one_that_cannot_be_snapshotted_is_frozen_and_keeps_only_its_memory(stack, capacity):
    greedy, honest = two_tenants(stack)
    # Short of memory too, unless it is charged for what it uses.
    capacity(memory_mb=3000)
    large = greedy.session(limits={"cpus": 16, "memory_mb": 2048}, idle_seconds=4)
    large.sh(f"x=42; {HOLD_LARGE}; while :; do :; done &", shell="main")
    unwanted = large.start("tail -f /dev/null")
    visitor = visit(honest)
    large.until(state="running", frozen=True, reason="yielded", queue_position=1)
    assert usage(stack, greedy).items() >= {"running": 0, "cpus": 0, "memory_mb": 2048}.items()
    assert call_is_refused(large)
    assert large.ok("POST", f"/commands/{unwanted['id']}/cancel", wait_seconds=0)["state"] == "cancelling"
    with operator_pages(stack) as page_at:
        assert "The session is frozen" in page_at(f"{large.path}/files")
        assert "yielded, and frozen" in page_at("/admin/queue")
    assert refusal(large.request("POST", "/suspend")) == (409, "snapshot_failed")
    assert queued(greedy, limits={"memory_mb": 2048}).ok("DELETE")["state"] == "ended"
    stack.kill("node")
    eventually(lambda: visitor.get()["memory_bytes"] and large.get()["frozen"])
    used = stack.cpu_seconds(large.id)
    time.sleep(1.5)
    assert stack.cpu_seconds(large.id) - used < 0.1

    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(large.sh, "kill $!; echo $x; pgrep -c sleep", shell="main")
        visitor.ok("DELETE")
        assert answer.result() == "42\n1"
    assert large.wait(unwanted)["state"] == "cancelled"
    assert [len(large.events(kind)) for kind in ("session_frozen", "session_thawed")] == [1, 1]


@pytest.mark.soak
def test_a_class_that_keeps_only_files_is_frozen_and_loses_nothing(docker_engine):
    with Stack(RUNTIMES="docker", DOCKER_HOST=docker_engine, MIN_RUN_SECONDS=2, CAPACITY_CPUS=2) as stack:
        greedy, honest = two_tenants(stack)
        large = greedy.session(limits={"cpus": 2})
        command = large.start(UNTIL_TOLD, timeout_seconds=20)
        visitor = held(honest)
        large.until(frozen=True, reason="yielded")
        time.sleep(20)
        visitor.ok("DELETE")
        large.sh("touch /tmp/go")
        assert large.wait(command).items() >= {"state": "exited", "stdout": "before\nafter\n"}.items()


@pytest.mark.soak
def test_with_default_settings_the_largest_held_sessions_keep_nobody_out_for_30_seconds():
    with Stack() as stack:
        greedy, honest = two_tenants(stack)
        room = stack.operator.ok("GET", "/capacity")["limits"]
        limits = {"cpus": 16, "memory_mb": min(16384, (room["memory_mb"] - 400) * 8 // 9)}
        while (made := greedy.ok("POST", "/sessions", limits=limits, wait_seconds=5))["state"] != "queued":
            Session(greedy, made["id"]).ok("PUT", "/hold", seconds=3600)
        assert honest.ok("POST", "/sessions", wait_seconds=30)["state"] == "running"
