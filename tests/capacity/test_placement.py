import math
import random
from dataclasses import replace

import pytest

from sessions.capacity import demand, fairness, preemption
from sessions.capacity.compatibility import Needs, Offer, sites_for
from sessions.capacity.host_state import (
    NOTHING,
    Claim,
    Data,
    HostState,
    Line,
    NodeState,
    Resources,
    Sites,
    TenantPolicy,
    summed,
)
from sessions.capacity.preemption import Runner
from tests.capacity.simulation import TIMES, UNLIMITED

NOW = 10_000


def node(cpus, *, running=100, disk_mb=math.inf, shared=True):
    return NodeState(Resources(running, cpus, math.inf, 10**6), disk_mb, shared=shared)


def claim(name, tenant, cpus, *, on="", among="ab", data=(), since=NOW, batch=False):
    sites = Sites() if on else Sites(frozenset(among), tuple(data))
    return Claim(name, Line(tenant, batch), Resources(1, cpus, 10, 10), since, sites=sites, node=on)


def pool(nodes, running=(), quotas=None, tenants=(1, 2)):
    policies = {tenant: TenantPolicy((quotas or {}).get(tenant, UNLIMITED), 1) for tenant in tenants}
    state = HostState(NOW, NOTHING, 0, policies, {}, nodes=nodes)
    for each in running:
        state = state.changed(each, +1)
    capacity, disk_mb = summed(state.nodes.values())
    return replace(state, capacity=capacity, disk_mb=disk_mb)


def random_claims(chance, names, count, label):
    return [
        claim(
            (label, number),
            chance.randint(1, 4),
            chance.choice([0.1, 1, 2, 4, 9]),
            among=names if chance.random() < 0.6 else chance.sample(names, 1),
            data=[Data(frozenset(chance.sample(names, 1)), chance.choice([0, 30]))][: chance.randint(0, 1)],
            since=NOW - chance.uniform(0, 120),
            batch=chance.random() < 0.3,
        )
        for number in range(count)
    ]


@pytest.mark.parametrize("seed", range(30))
def test_no_node_and_no_quota_is_ever_overshot_and_all_that_can_run_do_in_the_end(seed):
    chance = random.Random(seed)
    names = list("abcde"[: chance.randint(1, 5)])
    nodes = {name: node(chance.choice([2, 4, 8]), running=chance.randint(1, 6), disk_mb=70) for name in names}
    quotas = {tenant: UNLIMITED._replace(running=chance.randint(1, 9), cpus=10) for tenant in range(1, 5)}
    waiting, running = random_claims(chance, names, 30, "waits"), []
    while True:
        plan = fairness.decide(pool(nodes, running, quotas, tenants=quotas), waiting)
        for each in plan.start:
            assert plan.nodes[each.id] in each.sites.nodes
            running.append(each._replace(node=plan.nodes[each.id]))
        for name, limits in nodes.items():
            here = [each for each in running if each.node == name]
            assert len(here) <= limits.capacity.running
            assert sum(each.size.cpus for each in here) <= limits.capacity.cpus + 1e-6
            assert sum(10 + sum(each.sites.missing_on(name)) for each in here) <= 70
        for tenant, quota in quotas.items():
            own = [each.size.cpus for each in running if each.line.tenant == tenant]
            assert len(own) <= quota.running
            assert sum(own) <= quota.cpus + 1e-6
        largest = max(each.capacity.cpus for each in nodes.values())
        assert plan.refuse == [each for each in waiting if each.size.cpus > largest]
        waiting = [each for each in waiting if each not in (*plan.start, *plan.refuse)]
        if not running:
            break
        running.pop(chance.randrange(len(running)))
    for each in waiting:
        assert all(each.size.cpus > nodes[name].capacity.cpus for name in each.sites.nodes)


@pytest.mark.parametrize("seed", range(30))
def test_a_pool_of_one_node_decides_as_one_machine_does(seed):
    chance = random.Random(seed)
    running = [each._replace(sites=Sites(), node="a") for each in random_claims(chance, ["a"], 6, "runs")]
    running = [each for each in running if each.size.cpus < 4]
    waiting = [
        each._replace(sites=Sites(frozenset("a"))) for each in random_claims(chance, ["a"], 12, "waits")
    ]
    as_pool = pool({"a": node(12, running=8)}, running, tenants=range(1, 5))
    alone, plain = replace(as_pool, nodes=None), [each._replace(sites=Sites()) for each in waiting]

    def outcome(state, claims):
        idle = preemption.choose_idle(state, claims, TIMES, leaving=[], idle=running)
        yields = preemption.choose_yields(state, claims, TIMES, leaving=[], running=map(Runner, running))
        return [each.id for each in fairness.decide(state, claims).start], idle, yields

    assert outcome(as_pool, waiting) == outcome(alone, plain)


def test_a_session_goes_to_its_data_and_otherwise_to_the_least_loaded_node():
    state = pool({"a": node(4), "b": node(4), "c": node(4)}, [claim(0, 1, 3, on="a"), claim(1, 1, 1, on="b")])
    at_a = [Data(frozenset("a"), 0)]
    waiting = [claim("home", 2, 1, among="abc", data=at_a), claim("full", 2, 1, among="abc", data=at_a)]
    assert fairness.decide(state, waiting).nodes == {"home": "a", "full": "c"}


def test_sessions_on_a_lost_node_take_nothing_from_the_others():
    state = pool({"a": node(4, shared=False), "b": node(4)}, [claim(0, 1, 4, on="a")])
    assert fairness.decide(state, [claim("new", 2, 4, among="b")]).nodes == {"new": "b"}


def test_nothing_is_too_large_merely_because_its_nodes_are_away():
    large = claim("large", 1, 8, among="b")
    assert not fairness.decide(pool({"a": node(8, shared=False), "b": node(4)}), [large]).refuse
    assert not fairness.decide(pool({}), [large._replace(sites=sites_for(Needs("c", "d"), [], []))]).refuse
    assert fairness.decide(pool({"a": node(6), "b": node(4)}), [large]).refuse == [large]


def test_one_that_waits_for_its_own_node_holds_up_only_that_node():
    state = pool({"a": node(4), "b": node(4)}, [claim(0, 1, 3, on="a"), claim(1, 1, 3.5, on="b")])
    bound = claim("bound", 1, 1.5, among="a", since=0)
    plan = fairness.decide(state, [bound, claim("small", 1, 0.5), claim("next", 1, 0.5)])
    assert plan.nodes == {"small": "b"}
    assert (plan.wait_of(bound).lacks, plan.wait_of(bound).node) == ("cpus", "a")


def test_preemption_frees_room_on_one_node_where_the_waiter_can_run():
    running = [claim(f"{name}{n}", 1, 1, on=name, since=n) for n in range(4) for name in "abc"]
    state, waiting = pool(dict.fromkeys("abc", node(4)), running), [claim("wide", 2, 3, among="bc")]
    idle = preemption.choose_idle(state, waiting, TIMES, leaving=[], idle=running)
    assert [each.id for each in idle] == ["b0", "b1", "b2"]
    yields = preemption.choose_yields(state, waiting, TIMES, leaving=[], running=map(Runner, running))
    assert [each.claim.id for each in yields] == ["b3", "b2", "b1"]


def offer(name, state="ready", *, up=True, builds=("new", "old"), features="sse avx", why_not=""):
    return Offer(name, state, up, {"c": why_not}, {"d": list(builds)}, frozenset(features.split()))


ASLEEP = Needs("c", "d", "old", frozenset(["sse", "avx"]), own_node="a", data=(Data(frozenset("a"), 1),))
UNSTORED = ASLEEP._replace(bound_to=frozenset("a"))


@pytest.mark.parametrize(
    ("needs", "offers", "expected"),
    [
        (ASLEEP, [offer("a"), offer("b", features="sse avx avx2"), offer("c", features="sse")], {"a", "b"}),
        (ASLEEP, [offer("a", "cordoned"), offer("b")], {"b"}),
        (ASLEEP, [offer("a", "cordoned"), offer("b", features="sse")], {"a"}),
        (ASLEEP, [offer("a", up=False), offer("b", features="sse")], "cpu_features"),
        (ASLEEP, [offer("a", "drained"), offer("b", builds=["new"])], "build"),
        (ASLEEP, [offer("a", up=False), offer("b", why_not="No KVM.")], "runtime_class"),
        (ASLEEP, [offer("a", "draining"), offer("b", "cordoned")], "node"),
        (ASLEEP, [offer("a", builds=["new"])], {"a"}),
        (ASLEEP, [offer("b", builds=["new"])], "build"),
        (ASLEEP._replace(build="revoked"), [offer("b"), offer("c", builds=["revoked"])], {"b"}),
        (UNSTORED, [offer("a", "cordoned"), offer("b")], {"a"}),
        (UNSTORED, [offer("a", "draining"), offer("b")], "upload"),
        (UNSTORED._replace(is_storable=False), [offer("a", "draining"), offer("b")], {"a"}),
        (UNSTORED._replace(is_storable=False), [offer("a", "drained"), offer("b")], "own_node"),
        (UNSTORED, [offer("a", up=False), offer("b")], "own_node"),
        (UNSTORED._replace(bound_to=frozenset("ab")), [offer("a"), offer("b")], "upload"),
        (Needs("c", "d"), [offer("a", "cordoned")], "node"),
    ],
)
def test_where_a_session_may_run(needs, offers, expected):
    sites = sites_for(needs, offers, ["revoked"])
    assert (sites.wait.lacks if sites.wait else sites.nodes) == expected


def test_only_demand_that_another_node_would_meet_calls_for_one():
    running = [claim(0, 1, 3, on="a"), claim(1, 1, 3, on="b")]
    state = pool({"a": node(4), "b": node(4)}, running, {1: UNLIMITED._replace(running=2)})
    bound = claim("bound", 2, 2)._replace(sites=Sites(frozenset("a"), is_bound=True))

    def wanted(*waiting):
        return demand.demand_of(state, waiting, live={"a", "b"})

    assert wanted(claim("over quota", 1, 2), bound) == (0, 1.5)
    assert wanted(claim("in pieces", 2, 2)) == (1, 3)
    assert wanted(*(claim(number, 2, 4) for number in range(3))) == (3, 4.5)
    homeless = claim("homeless", 2, 1)._replace(sites=sites_for(Needs("c", "d"), [], []))
    assert demand.demand_of(pool({}), [homeless], live=set()) == (1, 1)
