"""Sandboxes that are made ahead of need, and snapshots that are compressed after."""

import uuid

import pytest

from tests.client import eventually, refusal
from tests.stack import Stack


@pytest.fixture(scope="module")
def installation():
    with Stack(SPARES=1, COMPRESS_AFTER_SECONDS=1) as running:
        yield running


def spare_of(stack):
    eventually(lambda: stack.operator.ok("GET", "/capacity")["spares"] == 1)
    (mark,) = stack.layout.node.glob("sessions/*/ahead.json")
    return str(uuid.UUID(mark.parent.name))


def test_a_spare_serves_one_session_and_gives_way_to_any(stack, owner):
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
        second = stack.member(stack.tenant()).session()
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
