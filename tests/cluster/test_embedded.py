"""The Kubernetes driver under an installation that has no other service."""

import re
import subprocess
from contextlib import ExitStack

import pytest

from tests.client import Session, eventually
from tests.stack import Stack

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]


def test_a_spare_pod_serves_a_session_and_gives_way_to_one_that_waits(cluster, beside_cluster, tmp_path):
    def spare_pod():
        eventually(lambda: stack.operator.ok("GET", "/capacity")["spares"] == 1, 90)
        (pod,) = cluster.pods()
        return pod["metadata"]["uid"]

    with Stack(RUNTIMES="kubernetes", SPARES=1, **cluster.settings()) as stack:
        assert "a Pod under runc" in stack.cli("doctor")
        spare, session = spare_pod(), stack.operator.session()
        assert (cluster.pod_of(session)["metadata"]["uid"], session.sh("echo here")) == (spare, "here")
        with pytest.raises(subprocess.CalledProcessError) as refused:
            stack.cli("backup", str(tmp_path))
        assert "Kubernetes volumes" in refused.value.stderr
        session.ok("DELETE")

        spare_pod()
        with cluster.cordoned(*cluster.machines):
            made = stack.operator.ok("POST", "/sessions", limits={"memory_mb": 256}, wait_seconds=0)
            waiting = Session(stack.operator, made["id"])
            waiting.until(state="queued", reason="unschedulable")
            eventually(lambda: cluster.pods() == [cluster.pod_of(waiting)], 60)
        assert waiting.until(120, state="running")["generation"] == 1
        assert "Traceback" not in stack.log


def test_after_a_restart_in_a_full_cluster_sessions_queue_behind_the_canary(cluster, beside_cluster):
    def ask():
        return Session(stack.operator, stack.operator.ok("POST", "/sessions", wait_seconds=0)["id"])

    def behind_the_canary(session):
        shown = session.get()
        return shown["state"] == "queued" and "canary Pod must run first" in shown["reason_detail"]

    with Stack(RUNTIMES="kubernetes", **cluster.settings()) as stack:
        running = stack.operator.session()
        with cluster.cordoned(*cluster.machines):
            earlier = ask()
            earlier.until(state="queued", reason="unschedulable")
            stack.kill_supervisor()
            stack.start()
            later, left, deleted = ask(), ask(), ask()
            eventually(lambda: all(map(behind_the_canary, (earlier, later, left, deleted))), 60)
            assert cluster.pods() == [cluster.pod_of(running)]
            assert running.sh("echo here") == "here"
            assert (left.suspend()["state"], deleted.ok("DELETE")["state"]) == ("suspended", "ended")
        for session in (earlier, later):
            assert session.until(120, state="running")["generation"] == 1
        assert left.sh("echo here") == "here"
        assert "Traceback" not in stack.log


def test_what_queued_behind_the_canary_does_not_start_if_the_canary_gets_out(cluster, beside_cluster):
    with cluster.enforcer.lapsed(*cluster.machines), ExitStack() as full:
        full.enter_context(cluster.cordoned(*cluster.machines))
        with Stack(RUNTIMES="kubernetes", **cluster.settings()) as stack:
            waiting = Session(stack.operator, stack.operator.ok("POST", "/sessions", wait_seconds=0)["id"])
            waiting.until(state="queued", reason="unschedulable")
            full.close()
            assert "does not enforce" in waiting.until(120, reason="start_failed")["reason_detail"]
            assert (cluster.pods(), cluster.volume_of(waiting)) == ([], None)


def test_the_check_passes_and_says_what_it_left_out(cluster, beside_cluster, tmp_path):
    with Stack(RUNTIMES="kubernetes", **cluster.settings()) as stack:
        assert "ERROR" not in stack.log
        report = stack.cli("check", "--output", str(tmp_path), "--skip=compatibility")
    assert re.search(r"kubernetes: .*unenforced: processes, disk; left out: routes", report)
