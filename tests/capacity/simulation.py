"""A seeded simulation of a host under a queueing policy. `python -m tests.capacity.simulation` prints it."""

import heapq
import math
import random
from dataclasses import dataclass, replace

from sessions.capacity import fairness
from sessions.capacity.fairness import Claim, HostState, Line, Resources, TenantPolicy

UNLIMITED = Resources(*[math.inf] * 4)


@dataclass
class Work:
    tenant: int
    batch: bool
    cpus: float
    arrives: float
    lasts: float
    started: float | None = None
    # How many sessions ended between its arrival and its start.
    slots_waited: int = 0

    @property
    def waited(self):
        return self.started - self.arrives


def fair(world, waiting):
    return fairness.decide(world, waiting).start


def first_come_first_served(world, waiting):
    used, started = world.held_as(batch=True).plus(world.held_as(batch=False)), []
    for claim in waiting:
        if (used := used.plus(claim.size)).past(world.capacity):
            break
        started.append(claim)
    return started


def simulate(policy, work, *, cpus=64, weights=None, quotas=None, check=lambda world: None):
    policies = {
        each.tenant: TenantPolicy(
            (quotas or {}).get(each.tenant, UNLIMITED), (weights or {}).get(each.tenant, 1)
        )
        for each in work
    }
    world = HostState(0, Resources(1000, cpus, math.inf, 10**9), math.inf, policies, {})
    claims = [
        Claim(number, Line(each.tenant, each.batch), Resources(1, each.cpus, 1024, 1344), each.arrives)
        for number, each in enumerate(work)
    ]
    events, waiting, ended, ended_before = sorted((c.since, "arrives", c.id) for c in claims), {}, 0, {}
    while events:
        now, kind, number = heapq.heappop(events)
        world = replace(world, now=now)
        if kind == "arrives":
            waiting[number], ended_before[number] = claims[number], ended
        else:
            world, ended = world.changed(claims[number], -1), ended + 1
        if events and events[0][0] == now:
            continue
        for claim in policy(world, list(waiting.values())):
            del waiting[claim.id]
            world = world.changed(claim, +1)
            work[claim.id].started, work[claim.id].slots_waited = now, ended - ended_before[claim.id]
            heapq.heappush(events, (now + work[claim.id].lasts, "ends", claim.id))
        check(world)
    return work


def builds_and_visitors(seed, visitors=20):
    """500 builds of one tenant, queued at once, and the interactive sessions of another among them."""
    chance = random.Random(seed)
    builds = [Work(1, True, 2, 0, chance.uniform(120, 600)) for _ in range(500)]
    return builds, [
        Work(2, False, 2, chance.uniform(10, 4000), chance.uniform(300, 1800)) for _ in range(visitors)
    ]


if __name__ == "__main__":
    for policy in (fair, first_come_first_served):
        guests, last = [], []
        for seed in range(20):
            builds, visitors = builds_and_visitors(seed)
            simulate(policy, builds + visitors)
            guests += visitors
            last.append(max(build.started + build.lasts for build in builds))
        waits = sorted(guest.waited for guest in guests)
        print(
            f"{policy.__name__}: median wait {waits[len(waits) // 2]:.0f} s, longest {waits[-1]:.0f} s, "
            f"most slots waited {max(guest.slots_waited for guest in guests)}, builds done after {sum(last) / len(last):.0f} s"
        )
