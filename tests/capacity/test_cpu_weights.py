"""Tenants share a busy host's CPU by weight. Each test compares CPU time, so other load does not matter."""

import os
import time
from collections import Counter
from uuid import UUID

import docker
import pytest

from runtimes.drivers.cgroup_tree import tree_of
from runtimes.node.cpu_weights import DECAY, MIN_WEIGHT, Sandbox, divide
from tests.capacity.support import set_quota
from tests.client import eventually
from tests.marks import soak

CORES = os.cpu_count()


def busy(client, **fields):
    """A session that could use every core."""
    session = client.session(limits={"cpus": CORES, "memory_mb": 256}, **fields)
    session.sh("true")
    return session


def spin(sessions):
    for session in sessions:
        session.start(f"for _ in $(seq {CORES}); do (while :; do :; done) & done; wait")


def settles_at(cpu_seconds, expected, ours, theirs):
    def used():
        return [sum(cpu_seconds(session.id) for session in group) for group in (ours, theirs)]

    def is_near():
        before = used()
        time.sleep(1.5)
        mine, others = (now - then for now, then in zip(used(), before, strict=True))
        print(f"{mine:.2f} s against {others:.2f} s")
        return expected / 1.4 < mine / others < expected * 1.4

    eventually(is_near)


def test_one_busy_session_gets_as_much_as_anothers_many_and_follows_its_weight(stack, owner, capacity):
    capacity(cpus=100 * CORES)
    other = stack.member(stack.tenant(quota={"cpus": 100 * CORES}))
    one, many = [busy(owner)], [busy(other) for _ in range(4)]
    spin(one + many)
    settles_at(stack.cpu_seconds, 1, one, many)
    set_quota(stack, owner, weight=3)
    settles_at(stack.cpu_seconds, 3, one, many)


@pytest.mark.parametrize("driver", soak("gvisor", "microvm"))
def test_a_spare_is_weighed_and_a_new_node_weighs_what_it_adopts(new_stack, request, driver):
    if driver == "microvm":
        request.getfixturevalue("emulation")
    with new_stack(
        RUNTIMES=driver, MICROVM_EMULATION=1, SPARES=1, MAX_SPARES=1, CAPACITY_CPUS=100 * CORES
    ) as stack:
        owner, other = (stack.member(stack.tenant()) for _ in range(2))
        eventually(lambda: stack.operator.ok("GET", "/capacity")["spares"] == 1, 120)
        (mark,) = stack.layout.node.glob("sessions/*/ahead.json")
        many, one = [other.session()], [busy(owner)]
        assert stack.node_folder(many[0].id) == mark.parent
        many += [busy(other) for _ in range(3)]
        spin(one + many)
        settles_at(stack.cpu_seconds, 1, one, many)
        with stack.paused("worker"):
            stack.kill("node")
            # As an earlier release leaves them.
            for session in one + many:
                tree_of(stack.layout.node).set_cpu_weight(UUID(session.id).hex, 1)
        settles_at(stack.cpu_seconds, 1, one, many)


@pytest.mark.soak
def test_docker_containers_are_weighed(new_stack, docker_engine):
    with (
        new_stack(RUNTIMES="docker", DOCKER_HOST=docker_engine, CAPACITY_CPUS=100 * CORES) as stack,
        docker.APIClient(docker_engine) as engine,
    ):

        def cpu_seconds(session_id):
            (container,) = engine.containers(filters={"label": f"stockade.session={UUID(session_id).hex}"})
            stats = engine.stats(container, stream=False, one_shot=True)
            return stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9

        owner, other = (stack.member(stack.tenant()) for _ in range(2))
        one, many = [busy(owner)], [busy(other) for _ in range(4)]
        spin(one + many)
        settles_at(cpu_seconds, 1, one, many)


def simulate(demands, weights=None, cores=2):
    """The cores that each tenant gets on average, from a kernel that shares exactly by weight.

    `demands(tick)` gives what each sandbox could use. A sandbox's tenant is the first letter of its name.
    """
    sandboxes = {name: Sandbox(name[0], (weights or {}).get(name[0], 1)) for name in demands(0)}
    total = Counter()
    for tick in range(110):
        given, wanted, left = divide(sandboxes), demands(tick), cores
        for name in sorted(wanted, key=lambda name: wanted[name] / given[name]):
            got = min(wanted[name], left * given[name] / sum(given.values()))
            left -= got
            del given[name]
            sandboxes[name].cores = DECAY * sandboxes[name].cores + (1 - DECAY) * got
            total[name[0]] += got / 100 * (tick >= 10)
    return total


def sessions(tenant, count, cores=2):
    return {f"{tenant}{number}": cores for number in range(count)}


@pytest.mark.parametrize("count", [1, 10, 40])
@pytest.mark.parametrize("weight", [0.5, 1, 3])
def test_the_number_of_sessions_does_not_change_a_tenants_share(count, weight):
    got = simulate(lambda _: sessions("a", count) | sessions("b", 1), {"b": weight})
    assert got["b"] / got["a"] == pytest.approx(weight, rel=0.05)


def test_idle_sessions_cost_their_tenant_nothing():
    got = simulate(lambda _: sessions("a", 10) | sessions("b", 40, 0) | {"b0": 2})
    assert got["b"] == pytest.approx(1, rel=0.05)


def test_an_idle_tenant_with_a_large_weight_changes_nothing():
    got = simulate(lambda _: sessions("a", 10) | sessions("b", 1) | sessions("c", 1, 0.01), {"c": 1000})
    assert got["b"] == pytest.approx(1, rel=0.05)


def test_sessions_that_take_turns_get_most_of_their_tenants_share():
    got = simulate(lambda tick: sessions("a", 10) | sessions("b", 10, 0) | {f"b{tick % 10}": 2})
    assert got["b"] > 0.7


@pytest.mark.parametrize("period", [2, 3, 5, 10, 20])
@pytest.mark.parametrize("steady", [0, 2])
def test_bursts_do_not_win_a_larger_share(period, steady):
    got = simulate(lambda tick: sessions("a", 20, 0 if tick % period else 2) | {"a0": steady, "b0": 2})
    assert got["b"] > 0.85


def test_starting_and_stopping_are_not_starved_and_share_one_weight():
    crowd = {"a": Sandbox("a", 1000, cores=2), "b": Sandbox("b", 0.01, cores=0.1)}
    given = divide(crowd | {name: Sandbox("b", 0.01, in_transition=True) for name in "xy"})
    assert (given["b"], given["x"], given["y"]) == (MIN_WEIGHT, 0.5, 0.5)


def test_starting_many_sessions_does_not_win_a_larger_share():
    starting = {name: Sandbox("a", in_transition=True) for name in sessions("a", 10)}
    given = divide(starting | {"b": Sandbox("b", cores=1)})
    assert sum(given[name] for name in starting) == pytest.approx(given["b"])
