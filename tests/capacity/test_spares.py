"""Sandboxes that are made ahead of need, and snapshots that are compressed after."""

import itertools
import os
import signal
import uuid

import pytest

from tests.client import Session, eventually, refusal
from tests.content.support import upload, zip_of
from tests.stack import Stack, is_alive


@pytest.fixture(scope="module")
def installation():
    with Stack(SPARES=1, MAX_SPARES=3, COMPRESS_AFTER_SECONDS=1) as running:
        yield running


def spares_of(stack, count):
    def marked():
        return {str(uuid.UUID(mark.parent.name)) for mark in stack.layout.node.glob("sessions/*/ahead.json")}

    eventually(lambda: stack.operator.ok("GET", "/capacity")["spares"] == len(marked()) == count)
    return marked()


def spare_of(stack):
    (only,) = spares_of(stack, 1)
    return only


def test_a_spare_serves_one_session_and_gives_way_to_any(stack, owner):
    # Too little room for more than one spare.
    stack.operator.ok("PATCH", "/capacity", max_running=3)
    operator, spare = stack.operator, spare_of(stack)
    booted = set(stack.host_processes(spare))
    assert operator.ok("GET", "/orphans")["items"] == []
    assert owner.get(f"/sessions/{spare}").status_code == 404
    first = owner.session(env={"OWN": "value"})
    assert (first.id, bool(booted & set(stack.host_processes(spare)))) == (spare, True)
    assert first.sh("echo $OWN; touch used /tmp/used") == "value"
    first.ok("DELETE")
    assert stack.host_traces(spare) == []

    # A new node stops the spare that it finds, and whoever takes that one boots afresh.
    lost = spare_of(stack)
    with stack.paused("worker"):
        stack.kill("node")
        stranger = stack.member(stack.tenant())
        second = stranger.session(inputs=[upload(stranger, b"given", "a.txt")["id"]])
    assert second.sh("cat /input/a.txt") == "given"
    assert (second.id, second.sh("echo $OWN; ls /workspace /tmp | grep -c used; true")) == (lost, "\n0")

    last = spare_of(stack)
    with stack.paused("worker"):
        operator.ok("PATCH", "/capacity", max_running=2)
        assert owner.session(limits={"memory_mb": 256}).id != last
        assert stack.host_traces(last) == []
    assert operator.ok("GET", "/capacity").items() >= {"running": 2, "spares": 0}.items()


def test_a_compressed_snapshot_wakes_and_a_page_only_prepares_for_that(stack, owner):
    stack.operator.ok("PATCH", "/capacity", max_running=1)
    session, watcher = owner.session(), stack.member(owner.tenant)
    session.ok("PUT", f"/shares/{watcher.username}", access="watch")
    terminal, folder = session.terminal(), stack.node_folder(session.id)
    session.sh("x=kept; echo made > /output/file", shell="s")

    def suspend_until_compressed():
        session.suspend()
        eventually(lambda: {path.suffix for path in (folder / "snapshot").iterdir()} == {".zst"})

    def open_its_page():
        with terminal.viewer():
            eventually(lambda: stack.host_processes(session.id))

    suspend_until_compressed()
    with terminal.viewer(watcher):
        assert [each["path"] for each in session.publish()["artifacts"]] == ["file"]
    assert stack.host_traces(session.id) == []

    open_its_page()
    stack.kill("node")
    assert (stack.host_traces(session.id), session.get()["state"]) == ([], "suspended")

    open_its_page()
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", runtime_classes=[])
    assert refusal(session.request("POST", "/resume", json={})) == (403, "runtime_class_not_allowed")
    stack.operator.ok("PATCH", f"/tenants/{owner.tenant}", runtime_classes=["gvisor"])
    prepared = set(stack.host_processes(session.id))
    assert session.sh("echo $x", shell="s") == "kept"
    assert prepared & set(stack.host_processes(session.id))

    suspend_until_compressed()
    with max((folder / "snapshot").iterdir(), key=lambda path: path.stat().st_size).open("r+b") as file:
        file.truncate(1000)
    assert session.sh("cat /output/file") == "made"
    assert session.get()["last_resume"]["reason"] == "snapshot_damaged"


def test_a_spare_of_the_limits_in_demand_takes_inputs_and_is_like_a_cold_start(stack, owner):
    limits = {"cpus": 0.5, "memory_mb": 384, "disk_mb": 512, "processes": 100}
    inputs = [upload(owner, zip_of({"a/b/deep.txt": b"deep", "c": b""}), unpack="true")["id"]]
    view = """nproc; grep MemTotal /proc/meminfo; ulimit -u; df --output=target,size /workspace /tmp /run /dev/shm
        find /input -printf '%p %n %m\\n' | sort; cat /input/a/b/deep.txt"""

    # Limits count as in demand from their second use.
    with stack.paused("worker"):
        stack.operator.ok("PATCH", "/capacity", max_running=None)
        cold = owner.session(limits=limits, inputs=inputs)
        owner.session(limits=limits | {"cpus": 1}).ok("DELETE")
    ready = spares_of(stack, stack.operator.ok("GET", "/capacity")["spares_wanted"])
    booted = {pid for each in ready for pid in stack.host_processes(each)}
    warm = owner.session(limits=limits, inputs=inputs)
    assert warm.id in ready
    assert booted & set(stack.host_processes(warm.id))
    assert warm.sh(view) == (seen := cold.sh(view))
    assert seen.endswith("/input/c 1 644\ndeep")
    assert cpu_limit(stack, warm) == cpu_limit(stack, cold)
    warm.suspend()
    assert warm.sh(view) == seen

    # With little room, only the default one is kept.
    stack.operator.ok("PATCH", "/capacity", max_running=4)
    left = spare_of(stack)
    assert owner.session().id == left


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_node_that_is_killed_at_any_step_of_a_claim_leaves_the_right_inputs_and_limits():
    with Stack(SPARES=1, MAX_SPARES=1) as stack:
        owner, order = stack.member(stack.tenant()), stack.layout.data / "crash-at"
        fields = {"limits": {"cpus": 2}, "inputs": [upload(owner, b"given", "a.txt")["id"]]}
        for step in itertools.count(1):
            spare, node = spare_of(stack), stack.pid("node")
            order.write_text(str(step))
            os.kill(node, signal.SIGUSR2)
            eventually(lambda: not order.exists())
            session = Session(owner, owner.ok("POST", "/sessions", **fields)["id"])
            if is_alive(node):
                assert step > 3
                break
            assert (session.id, session.sh("cat /input/a.txt")) == (spare, "given")
            assert cpu_limit(stack, session).startswith("200000")
            session.suspend()
            assert session.sh("cat /input/a.txt") == "given"
            assert session.get()["last_resume"]["memory"]
            session.ok("DELETE")


@pytest.mark.soak
def test_a_start_does_not_wait_for_a_spare_that_is_still_booting():
    with Stack(SPARES=1, MAX_SPARES=1, AGENT_TIMEOUT_SECONDS=600) as stack:
        owner, first = stack.member(stack.tenant()), spare_of(stack)
        assert owner.session().id == first
        others = stack.layout.node.glob
        (pid_file,) = eventually(
            lambda: [each for each in others("gvisor/*/run/pid") if uuid.UUID(first).hex not in each.parts]
        )
        os.kill(int(eventually(pid_file.read_text)), signal.SIGSTOP)
        stack.operator.ok("PATCH", "/capacity", max_running=2)
        assert owner.session(limits={"memory_mb": 256}).sh("echo up") == "up"
        assert stack.host_traces(str(uuid.UUID(pid_file.parents[1].name))) == []
        assert "Traceback" not in stack.log


@pytest.mark.soak
def test_a_docker_spare_is_left_for_a_session_without_inputs(docker_engine):
    with Stack(RUNTIMES="docker", DOCKER_HOST=docker_engine, SPARES=1, MAX_SPARES=1) as stack:
        owner, spare = stack.member(stack.tenant()), spare_of(stack)
        given = owner.session(inputs=[upload(owner, b"given", "a.txt")["id"]])
        assert given.sh("cat /input/a.txt") == "given"
        plain = owner.session(limits={"output_mb": 8})
        assert (plain.id, plain.sh("ls /input")) == (spare, "")


def cpu_limit(stack, session):
    groups = [each for each in stack.cgroups() if each.name == uuid.UUID(session.id).hex]
    (limit,) = {
        path.read_text()
        for each in groups
        for name in ("cpu.max", "cpu.cfs_quota_us")
        for path in each.glob(name)
    }
    return limit
