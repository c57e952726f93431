"""How the disk is divided between running volumes."""

import random

from runtimes.base.sizes import MIB
from runtimes.storage.allowances import TOLERANCE_BYTES, Demand, TenantUse, plan

GIB = 1024 * MIB


def tenant(stored=0, grown=0, quota=10**6 * GIB):
    return TenantUse(quota, stored, stored, grown)


def test_nothing_is_granted_that_the_pool_or_the_quota_lacks():
    chance = random.Random(15)

    def size():
        return int(2 ** chance.uniform(0, 15) - 1) * MIB

    for _ in range(2000):
        demands = [
            Demand(chance.choice("abc"), allowance := size(), allowance + size(), 0, size(), size(), size())
            for _ in range(chance.randint(0, 6))
        ]
        tenants = {name: tenant(size(), size(), size()) for name in "abc"}
        made = plan(demands, tenants, pool_free=size(), host_free=size() - 256 * MIB)
        pairs = list(zip(demands, made.allowances, strict=True))
        assert sum(max(0, new - each.allowance) for each, new in pairs) <= max(0, made.spare)
        assert all(0 <= new <= each.most for each, new in pairs)
        for name, use in tenants.items():
            granted = sum(max(0, new - TOLERANCE_BYTES) for each, new in pairs if each.tenant == name)
            assert granted <= max(0, use.quota - use.stored)


def test_on_a_roomy_disk_each_volume_gets_its_whole_size():
    made = plan([Demand("a", 0, 10 * GIB)] * 10, {"a": tenant()}, pool_free=101 * GIB, host_free=400 * GIB)
    assert made.allowances == [10 * GIB] * 10


def test_the_tenant_that_filled_the_disk_is_refused_and_a_larger_one_is_not():
    tenants = {"greedy": tenant(40 * GIB, grown=40 * GIB), "large": tenant(400 * GIB)}
    made = plan([Demand(name, 0, 10 * GIB) for name in tenants], tenants, pool_free=GIB, host_free=GIB)
    assert (made.refused, made.allowances[0]) == ({"greedy"}, 0)
    assert made.allowances[1] > 100 * MIB


def test_the_pool_grows_by_what_a_copy_shares():
    def headroom(shared):
        demands = [Demand("a", 8 * GIB, 8 * GIB, shared=shared)]
        return plan(demands, {"a": tenant()}, pool_free=9 * GIB, host_free=100 * GIB).headroom

    assert headroom(2 * GIB) == headroom(0) + 2 * GIB
