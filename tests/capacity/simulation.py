"""A seeded simulation of a host under a queueing policy. `python -m tests.capacity.simulation` prints it."""

import heapq
import math
import random
from dataclasses import dataclass, field, replace

from sessions.capacity import fairness, preemption
from sessions.capacity.host_state import Claim, HostState, Line, Resources, TenantPolicy
from sessions.capacity.preemption import Runner, Times

UNLIMITED = Resources(*[math.inf] * 4)
DEFAULT_SIZE = Resources(1, 1, 1024, math.inf)
TIMES, TICK_SECONDS = Times(15, 300), 5


@dataclass
class Work:
    tenant: int
    batch: bool
    cpus: float
    arrives: float
    lasts: float
    memory_mb: int = 1024
    started: float | None = None
    # How many sessions ended between its arrival and its start.
    slots_waited: int = 0
    ran: float = 0
    # How long it had run each time that it yielded.
    runs: list[float] = field(default_factory=list)

    @property
    def size(self):
        return Resources(1, self.cpus, self.memory_mb, self.memory_mb * 9 // 8 + 192)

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


def simulate(
    policy, work, *, cpus=64, weights=None, quotas=None, check=lambda world: None, until=None, **host
):
    """With `until`, it stops then, and sessions yield as the reconciler has them do."""
    policies = {
        each.tenant: TenantPolicy(
            (quotas or {}).get(each.tenant, UNLIMITED), (weights or {}).get(each.tenant, 1)
        )
        for each in work
    }
    capacity = Resources(host.get("running", 1000), cpus, math.inf, host.get("memory_mb", 10**9))
    world = HostState(0, capacity, host.get("disk_mb", math.inf), policies, {}, least_share=DEFAULT_SIZE)
    claims = [
        Claim(number, Line(each.tenant, each.batch), each.size, each.arrives)
        for number, each in enumerate(work)
    ]
    ticks = [(now, "ticks", 0) for now in range(0, until, TICK_SECONDS)] if until else []
    events = sorted([(claim.since, "arrives", claim.id) for claim in claims] + ticks)
    waiting, running, leaving, ends, ended, ended_before = {}, {}, {}, {}, 0, {}
    while events and events[0][0] < (until or math.inf):
        now, kind, number = heapq.heappop(events)
        for key in running:
            work[key].ran += now - world.now
        world = replace(world, now=now)
        if kind == "arrives":
            waiting[number], ended_before[number] = claims[number], ended
        elif kind == "ends" and number in running and ends[number] == now:
            world, ended = world.changed(running.pop(number), -1), ended + 1
        elif kind == "saved":
            world, waiting[number] = (
                world.changed(leaving.pop(number), -1),
                claims[number]._replace(since=now),
            )
        if events and events[0][0] == now:
            continue
        present = {claim.line.tenant for claim in (*waiting.values(), *running.values(), *leaving.values())}
        held = {line: size for line, size in world.held.items() if line.tenant in present}
        world = replace(world, policies={tenant: policies[tenant] for tenant in present}, held=held)
        for claim in policy(world, list(waiting.values())):
            each, running[claim.id] = work[claim.id], waiting.pop(claim.id)._replace(since=now)
            world, ends[claim.id] = world.changed(claim, +1), now + each.lasts - each.ran
            if each.started is None:
                each.started, each.slots_waited = now, ended - ended_before[claim.id]
            heapq.heappush(events, (ends[claim.id], "ends", claim.id))
        if until and waiting:
            runners = list(map(Runner, running.values()))
            for claim, _ in preemption.choose_yields(
                world, [*waiting.values()], TIMES, leaving=[*leaving.values()], running=runners
            ):
                work[claim.id].runs.append(now - claim.since)
                leaving[claim.id] = running.pop(claim.id)
                world = replace(world, yielded=world.yielded | {claim.line.tenant: now})
                # They finish one by one, so what the first frees is there to be taken by the wrong session.
                heapq.heappush(events, (now + 1 + claim.id % 3, "saved", claim.id))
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
