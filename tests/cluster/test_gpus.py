"""`limits.gpus`, with an extended resource that stands for no device."""

import pytest

from tests.capacity.support import set_quota, usage
from tests.client import Session, refusal
from tests.cluster.fixtures import beside
from tests.cluster.test_kubernetes import SMALL, once_checked, start
from tests.stack import Stack

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]

GPU = "example.com/gpu"


@pytest.fixture(scope="module")
def installation(cluster):
    with beside(cluster), Stack(RUNTIMES="kubernetes", **cluster.settings()) as running:
        capacity = f'{{"status": {{"capacity": {{"{GPU}": "3"}}}}}}'
        cluster.kubectl(
            "patch", "node", "machine-2", "--subresource=status", "--type=merge", "--patch", capacity
        )
        yield running


@pytest.fixture
def owner(stack):
    name = stack.runtime_class("kubernetes", options={"gpu_resource": GPU})
    owner = stack.member(stack.tenant(runtime_classes=[name, "kubernetes"]))
    assert once_checked(owner, name)["gives_gpus"]
    return owner


def gpus_of(cluster, session):
    return [each["resources"]["limits"].get(GPU) for each in cluster.pod_of(session)["spec"]["containers"]]


def ask(owner, gpus, **fields):
    return owner.post("/sessions", json={"limits": SMALL | {"gpus": gpus}, "wait_seconds": 0, **fields})


def test_gpus_reach_the_pod_and_stay_within_the_quota(stack, cluster, owner):
    assert refusal(ask(owner, 1)) == (422, "never_fits")
    set_quota(stack, owner, gpus=2)
    assert "kubernetes has no GPUs" in ask(owner, 1, runtime_class="kubernetes").text

    plain, first = start(owner), start(owner, limits=SMALL | {"gpus": 2})
    first.ok("PUT", "/hold", seconds=600)
    assert (gpus_of(cluster, plain), gpus_of(cluster, first)) == ([None, None], [None, "2"])
    assert cluster.machine_of(first).name == "machine-2"
    second = Session(owner, ask(owner, 1).json()["id"])
    waiting = second.until(state="queued", reason="tenant_quota", waiting_for="gpus")
    assert waiting["reason_detail"] == "The tenant has reached its quota of GPUs."
    more = {"limits": {"gpus": 1}, "allow_restart": True}
    assert refusal(plain.request("PATCH", json=more)) == (429, "no_room")

    assert refusal(first.request("PATCH", json={"limits": {"gpus": 1}})) == (409, "restart_needed")
    first.ok("PATCH", **more)
    for session in (first, second):
        session.until(90, state="running")
        assert gpus_of(cluster, session) == [None, "1"]
    assert usage(stack, owner)["gpus"] == 2


def test_a_copy_has_its_sources_gpus_unless_it_asks_otherwise(stack, cluster, owner):
    set_quota(stack, owner, gpus=9)
    source = start(owner, limits=SMALL | {"gpus": 2})
    checkpoint = source.ok("POST", "/checkpoints")["id"]
    assert owner.ok("POST", "/templates", name="gpu", checkpoint=checkpoint)["limits"]["gpus"] == 2
    assert gpus_of(cluster, start(owner, checkpoint=checkpoint, limits={"gpus": 0})) == [None, None]
    assert gpus_of(cluster, start(owner, template="gpu", limits={})) == [None, "2"]
    # The quota allows it, and the machine has one left.
    unplaced = Session(owner, ask(owner, 2).json()["id"]).until(90, reason="unschedulable")
    assert f"Insufficient {GPU}" in unplaced["reason_detail"]


@pytest.mark.parametrize("name", ["memory", "", "example.com/", "example.com/a b"])
def test_only_an_extended_resource_can_be_named(stack, name):
    fields = {"name": "bad", "driver": "kubernetes", "options": {"gpu_resource": name}}
    assert "such as nvidia.com/gpu" in stack.operator.post("/runtime-classes", json=fields).text
