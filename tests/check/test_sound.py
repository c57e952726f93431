import os
import signal

import pytest

from tests.check.support import check, having, in_rounds, skipping, start_check
from tests.client import eventually


def belongings(stack, folder):
    tenants, tokens = (
        stack.operator.ok("GET", f"/{kind}?limit=500") for kind in ("tenants", "operator-tokens")
    )
    files = [*stack.layout.data.glob("check-*"), *folder.glob("tmp/*")]
    return [each["slug"] for each in tenants["items"]], [each["id"] for each in tokens["items"]], files


def start_and_wait_for_a_round(stack, folder):
    process = start_check(stack, folder, "gvisor")
    assert any("round fresh" in line for line in process.stderr)
    return process


@pytest.mark.timeout(400)
def test_gvisor_passes_beside_a_real_session_and_nothing_is_left(stack, session, tmp_path):
    session.sh("x=kept", shell="s")
    before, node = belongings(stack, tmp_path), stack.pid("node")
    status, report, text = check(
        stack, tmp_path, "gvisor", "--interrupt", *skipping("sharing", "cancel", "compatibility")
    )
    (found,) = report["classes"]
    assert (status, report["format"], report["verdict"]) == (0, 1, "pass"), text
    assert having("skipped", found) == {("sharing", "sharing"), ("cancel", "cancel")}
    assert having("pass", found) > in_rounds("fresh", "resume", "restart") | {("fresh", "bystander")}
    own = session.get()
    assert (found["image"]["digest"], found["runtime_build"]["digest"]) == (
        own["image_digest"],
        own["runtime_build"],
    )
    assert os.uname().release in report["host"]["kernel"]
    assert {"path": "/input", "type": "9p", "access": "ro"} in found["mounts"]

    assert stack.pid("node") != node
    assert (session.sh("echo $x", shell="s"), own["generation"]) == ("kept", 1)
    assert belongings(stack, tmp_path) == before


def test_ctrl_c_leaves_nothing(stack, tmp_path):
    before = belongings(stack, tmp_path)
    with start_and_wait_for_a_round(stack, tmp_path) as process:
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert belongings(stack, tmp_path) == before


@pytest.mark.soak
def test_the_next_run_clears_up_after_a_killed_one_and_spares_an_awake_session(stack, session, tmp_path):
    before, node = belongings(stack, tmp_path), stack.pid("node")
    with start_and_wait_for_a_round(stack, tmp_path) as process:
        assert "Another check is running" in start_check(stack, tmp_path).communicate()[1]
        process.kill()
    assert len(belongings(stack, tmp_path)[0]) == len(before[0]) + 2
    rootless = stack.runtime_class(allow_root=False, options={"directfs": "off"})
    status, report, text = check(stack, tmp_path, rootless, *skipping("cancel", "resume"))
    assert status == 0, text
    told = {each["probe"]: each["detail"] for each in report["classes"][0]["checks"]}
    assert all("other sessions are awake (1)" in told[probe] for probe in ("restart", "cpu", "holds"))
    assert "cannot stop its agent" in told["memory_without_agent"]
    assert (belongings(stack, tmp_path)[0], stack.pid("node")) == (before[0], node)


def test_a_full_host_is_inconclusive_and_nobody_makes_way(stack, session, tmp_path):
    eventually(lambda: stack.operator.ok("GET", "/capacity")["running"] == 1)
    stack.operator.ok("PATCH", "/capacity", max_running=1)
    try:
        status, report, text = check(stack, tmp_path, "gvisor")
    finally:
        stack.operator.ok("PATCH", "/capacity", max_running=None)
    assert (status, report["verdict"], session.get()["state"]) == (1, "error", "running")
    assert "at capacity" in text


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("none", "no runtime class 'none'"),
        ("--image=none", "no image 'none'"),
        ("--output=/none", "not a folder"),
    ],
)
def test_bad_arguments(stack, tmp_path, argument, cause):
    before, process = belongings(stack, tmp_path), start_check(stack, tmp_path, argument)
    assert cause in process.communicate()[1]
    assert (process.returncode, belongings(stack, tmp_path)) == (1, before)
