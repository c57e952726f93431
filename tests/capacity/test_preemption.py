"""Who yields to whom, in the simulation."""

import math
import random
from dataclasses import replace

import pytest

from sessions.capacity import fairness
from sessions.capacity.host_state import Claim, HostState, Line, Resources, TenantPolicy, Wait, total
from tests.capacity.simulation import TICK_SECONDS, TIMES, UNLIMITED, Work, fair, simulate

FOR_EVER = 10**6
# The minimum run time, the next pass, and a snapshot.
PROMPT_SECONDS = TIMES.min_run_seconds + TICK_SECONDS + 3
HOSTS = [
    {"cpus": 16},
    {"cpus": 16, "running": 1},
    {"cpus": 16, "running": 5},
    {"cpus": 64, "memory_mb": 2000},
    {"cpus": 64, "memory_mb": 7000},
    {"cpus": 64, "disk_mb": 7000},
]


def any_work(chance, tenant, host, *, arrives, lasts):
    most_mb = int((min(host.get("memory_mb", 7000), host.get("disk_mb", 7000)) - 192) * 8 / 9)
    size_mb = chance.choice([128, 1024, most_mb // 2, most_mb])
    return Work(tenant, chance.random() < 0.3, chance.choice([0.1, 1, 7, 16]), arrives, lasts, size_mb)


@pytest.mark.parametrize("host", HOSTS, ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_whatever_one_tenant_holds_a_default_session_of_another_starts_promptly(host, seed):
    chance = random.Random(seed)
    hostile = [
        any_work(chance, 1, host, arrives=chance.choice([0, chance.uniform(0, 150)]), lasts=FOR_EVER)
        for _ in range(chance.choice([1, 4, 20]))
    ]
    honest = Work(2, chance.random() < 0.5, 1, chance.uniform(1, 150), 100)
    simulate(fair, [*hostile, honest], until=300, **host)
    assert honest.waited <= PROMPT_SECONDS
    assert (honest.runs, honest.ran) == ([], pytest.approx(100))


@pytest.mark.parametrize("host", HOSTS, ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_tenants_that_never_finish_settle_down_within_the_limits(host, seed):
    chance = random.Random(seed)
    work = [any_work(chance, chance.randrange(3), host, arrives=n, lasts=FOR_EVER) for n in range(12)]
    yields = {}

    def check(world):
        used = total(world.held.values())
        assert not used.past(world.capacity)
        assert used.host_memory_mb <= world.disk_mb
        yields[world.now] = sum(len(each.runs) for each in work)

    simulate(fair, work, until=1200, weights={0: chance.choice([1, 3])}, check=check, **host)
    assert all(seconds >= TIMES.min_run_seconds for each in work for seconds in each.runs)
    # After the first two turns, sessions yield only as turns end.
    assert len({count for at, count in yields.items() if at >= 600}) <= 1 + 3 * 600 / TIMES.turn_seconds


def test_a_lone_tenant_keeps_the_whole_host():
    work = [Work(1, False, 16, 0, FOR_EVER), Work(1, False, 1, 1, 10)]
    simulate(fair, work, cpus=16, until=700)
    assert (work[0].runs, work[1].started) == ([], None)


def test_held_sessions_yield_down_to_the_weighted_share_and_no_further():
    first, second = ([Work(tenant, False, 1, tenant * 20, FOR_EVER) for _ in range(16)] for tenant in (1, 2))
    simulate(fair, first + second, cpus=16, weights={2: 3}, until=700)
    assert sorted(len(each.runs) for each in first) == [0] * 4 + [1] * 12
    assert sum(each.started is not None and not each.runs for each in second) == 12


@pytest.mark.parametrize("sizes", [(16, 16), (9, 16), (16, 9)])
def test_two_sessions_that_are_each_larger_than_a_share_take_turns(sizes):
    work = [Work(tenant, False, cpus, tenant, FOR_EVER) for tenant, cpus in enumerate(sizes)]
    simulate(fair, work, cpus=16, until=1900)
    assert all(each.ran > 800 and len(each.runs) <= 4 for each in work)


def test_a_large_session_that_must_wait_holds_up_nobody_and_comes_back():
    large, own = Work(1, False, 16, 0, 100), Work(1, False, 1, 100, 10)
    steady, burst = Work(2, False, 1, 20, 400), [Work(2, batch, 6, 200, 10) for batch in (False, True)]
    simulate(fair, [large, own, steady, *burst], cpus=16, until=600)
    assert [each.waited for each in (own, *burst)] == [0, 0, 0]
    assert (steady.runs, len(large.runs), large.ran) == ([], 1, 100)


def test_memory_that_cannot_be_saved_counts_against_the_next_admission():
    size, policies = Resources(1, 1, 1000, 1000), dict.fromkeys((1, 2), TenantPolicy(UNLIMITED, 1))
    world = HostState(0, Resources(99, 99, math.inf, 8000), math.inf, policies, {})
    waiting = [Claim(n, Line(1, False), size, 0, Resources(host_memory_mb=1000)) for n in range(9)]
    plan = fairness.decide(world, waiting)
    assert (len(plan.start), *plan.waits.values()) == (6, Wait("tenant_quota", "unsaved"))
    assert len(fairness.decide(replace(world, has_other_tenants=False), waiting).start) == 8


def test_a_frozen_session_passes_one_that_waits_for_its_memory():
    kept, policies = Resources(host_memory_mb=3000), dict.fromkeys((1, 2), TenantPolicy(UNLIMITED, 1))
    world = HostState(100, Resources(9, 9, math.inf, 4000), math.inf, policies, {Line(1, False): kept})
    thaw = Claim("thaw", Line(1, False), Resources(1, 1, 0, 500), 90, thaws=True)
    overdue = Claim("overdue", Line(2, False), Resources(1, 1, 1024, 1344), 0)
    assert fairness.decide(replace(world, frozen={1: kept}), [overdue, thaw]).start == [thaw]
