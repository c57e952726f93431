"""The whole check, on each driver."""

import pytest

from tests.check.support import SHARING, check, having, in_rounds
from tests.stack import Stack

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

EVERY_ROUND = in_rounds("fresh", "cancel", "resume", "restart") | SHARING


def test_gvisor(tmp_path):
    with Stack() as stack:
        status, report, text = check(stack, tmp_path, "gvisor")
    (found,) = report["classes"]
    assert (status, {each["status"] for each in found["checks"]}) == (0, {"pass"}), text
    trials = {each["name"]: each["status"] for each in found["compatibility"]["trials"]}
    assert {trials[name] for name in ("pip source build", "git", "sqlite", "unittest")} == {"works"}
    assert (trials["C compiler"], trials["io_uring"]) == ("missing", "unsupported")


@pytest.mark.parametrize("oci_runtime", ["runc", "runsc"])
def test_docker(docker_engine, tmp_path, oci_runtime):
    with Stack(RUNTIMES="docker", DOCKER_HOST=docker_engine) as stack:
        name = stack.runtime_class("docker", options={"oci_runtime": oci_runtime})
        status, report, text = check(stack, tmp_path, name)
    (found,) = report["classes"]
    assert status == 0, text
    assert having("pass", found) | having("unenforced", found) > EVERY_ROUND
    assert ("fresh", "disk") in having("unenforced", found)


def test_an_emulated_microvm_holds_and_is_still_no_boundary(tmp_path):
    with Stack(RUNTIMES="microvm", MICROVM_EMULATION=1) as stack:
        status, report, text = check(stack, tmp_path)
    (found,) = report["classes"]
    assert (status, report["verdict"], having("error", found)) == (1, "no_boundary", set()), text
    assert having("pass", found) > EVERY_ROUND
