import math
import random

import pytest

from sessions.capacity import fairness, preemption
from sessions.capacity.host_state import Claim, HostState, Line, Resources, TenantPolicy
from tests.capacity.simulation import (
    TIMES,
    UNLIMITED,
    Work,
    builds_and_visitors,
    fair,
    first_come_first_served,
    simulate,
)


@pytest.mark.parametrize("seed", range(2))
def test_an_interactive_request_waits_for_at_most_one_slot_behind_500_builds(seed):
    waited = {}
    for policy in (fair, first_come_first_served):
        builds, visitors = builds_and_visitors(seed, visitors=1)
        # Larger than the kept room is not at issue here, so others have filled that already.
        regulars = [Work(3, False, 2, 1, 10**5) for _ in range(4)]
        simulate(policy, builds + regulars + visitors)
        waited[policy] = visitors[0].slots_waited
    assert waited[fair] == 1
    assert waited[first_come_first_served] > 100


def test_room_is_kept_for_interactive_sessions():
    builds, (visitor,) = builds_and_visitors(0, visitors=1)
    simulate(fair, [*builds, visitor])
    assert visitor.waited == 0


def test_a_full_host_is_shared_by_weight():
    work = [Work(tenant, False, 1, 0, 100) for tenant in (1, 2) for _ in range(100)]
    simulate(fair, work, weights={1: 3})
    assert [sum(each.started == 0 for each in work if each.tenant == tenant) for tenant in (1, 2)] == [48, 16]


def test_the_share_that_counts_is_of_the_resource_that_a_tenant_uses_most():
    world = HostState(
        0, Resources(100, 9, math.inf, 18), math.inf, dict.fromkeys((1, 2), TenantPolicy(UNLIMITED, 1)), {}
    )
    sizes = {1: Resources(1, 1, 4, 4), 2: Resources(1, 3, 1, 1)}
    waiting = [
        Claim((tenant, n), Line(tenant, False), sizes[tenant], n) for tenant in sizes for n in range(9)
    ]
    assert sorted(claim.line.tenant for claim in fairness.decide(world, waiting).start) == [1, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("batch", "cpus", "tenant"),
    [(True, 1, 1), (True, 4, 1), (False, 4, 1), (True, 1, 2), (True, 8, 2), (False, 8, 2)],
)
def test_neither_batch_nor_large_work_starves_under_an_endless_stream_of_small_sessions(batch, cpus, tenant):
    chance = random.Random(1)
    stream = [Work(2, False, 1, number * 3.6, chance.uniform(20, 40)) for number in range(300)]
    patient = Work(tenant, batch, cpus, 100, 10)
    simulate(fair, [*stream, patient], cpus=8)
    assert patient.waited < 3 * fairness.OVERDUE_SECONDS < stream[-1].arrives / 5


def test_old_jobs_do_not_pass_the_only_slot_among_themselves():
    builds = [Work(1, True, 1, 0, 10) for _ in range(500)]
    visitor = Work(2, False, 1, 205, 10)
    simulate(fair, [*builds, visitor], cpus=1)
    assert visitor.slots_waited == 1


@pytest.mark.parametrize("seed", range(10))
def test_no_limit_is_ever_passed_and_everything_runs_in_the_end(seed):
    chance = random.Random(seed)
    quotas = {
        tenant: Resources(chance.randint(1, 6), chance.randint(4, 12), math.inf, math.inf)
        for tenant in range(4)
    }
    work = [
        Work(chance.randrange(4), chance.random() < 0.5, chance.choice([0.1, 1, 4]), chance.uniform(0, 300), chance.uniform(1, 90))
        for _ in range(80)
    ]  # fmt: skip

    def check(world):
        assert sum(room.cpus for room in world.held.values()) <= 12.001
        assert not [tenant for tenant, quota in quotas.items() if world.held_by(tenant).past(quota)]

    assert all(each.started is not None for each in simulate(fair, work, cpus=12, quotas=quotas, check=check))


def test_an_idle_session_is_suspended_only_if_that_lets_someone_start():
    def claim(name, tenant, cpus):
        return Claim(name, Line(tenant, False), Resources(1, cpus, 1, 1), -TIMES.turn_seconds)

    a, b, c = claim("a", 1, 1), claim("b", 2, 1), claim("c", 2, 2)
    policies = {1: TenantPolicy(UNLIMITED._replace(running=1), 1)} | dict.fromkeys(
        (2, 3), TenantPolicy(UNLIMITED, 1)
    )
    world = HostState(
        0, Resources(9, 4, math.inf, 99), math.inf, policies, {a.line: a.size, b.line: b.size.plus(c.size)}
    )
    assert preemption.choose_idle(world, [claim("own", 1, 1)], TIMES, leaving=[], idle=[b, a, c]) == [a]
    assert preemption.choose_idle(world, [claim("wide", 3, 2)], TIMES, leaving=[], idle=[a, b, c]) == [a, b]
    assert preemption.choose_idle(world, [claim("wide", 3, 3)], TIMES, leaving=[], idle=[a, b]) == []
    assert preemption.choose_idle(world, [claim("wide", 3, 2)], TIMES, leaving=[c], idle=[a, b]) == []
    # A tenant within its share keeps a session that has only just fallen idle, against one above its share.
    thinking = a._replace(since=-10)
    assert preemption.choose_idle(world, [claim("wide", 3, 2)], TIMES, leaving=[], idle=[thinking, c]) == [c]
