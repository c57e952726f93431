"""The Kubernetes driver under an installation that has no other service."""

import re
import subprocess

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


def test_the_console_comes_back_in_a_full_cluster_and_refuses_sessions(cluster, beside_cluster):
    with (
        Stack(RUNTIMES="kubernetes", **cluster.settings()) as stack,
        cluster.cordoned(*cluster.machines),
    ):
        stack.kill_supervisor()
        stack.start()
        assert "has no machine for it" in stack.operator.post("/sessions").json()["detail"]


@pytest.mark.xfail(reason="A known limit, in docs/kubernetes.md", strict=True)
def test_a_session_waits_for_a_machine_across_a_restart_in_a_full_cluster(cluster, beside_cluster):
    with Stack(RUNTIMES="kubernetes", **cluster.settings()) as stack:
        with cluster.cordoned(*cluster.machines):
            waiting = Session(stack.operator, stack.operator.ok("POST", "/sessions", wait_seconds=0)["id"])
            waiting.until(state="queued", reason="unschedulable")
            stack.kill_supervisor()
            stack.start()
        waiting.until(120, state="running")


def test_the_check_passes_and_says_what_it_left_out(cluster, beside_cluster, tmp_path):
    with Stack(RUNTIMES="kubernetes", **cluster.settings()) as stack:
        assert "ERROR" not in stack.log
        report = stack.cli("check", "--output", str(tmp_path), "--skip=compatibility")
    assert re.search(r"kubernetes: .*unenforced: processes, disk; left out: routes", report)
