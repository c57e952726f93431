"""Shares the CPU between tenants, by dividing each tenant's weight among its busy sandboxes.

A cgroup for each tenant would not do. A spare, an adopted sandbox and a container are in their cgroups before
the node knows their tenant, and on cgroup v2 a process that moves leaves its memory charged to the old one.
"""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from runtimes.base.errors import RuntimeFailure
from runtimes.base.waiting import in_background
from runtimes.node.activity import TICK_SECONDS
from runtimes.node.session import Session

# 1 is what a new sandbox has. Below the least, an agent could not answer in time.
MIN_WEIGHT, MAX_WEIGHT = 0.01, 10.0
# A tenant that uses less is not busy.
IDLE_CORES = 0.05
# The part of a sandbox's past use that each tick keeps, so that a short pause does not win it a whole weight.
DECAY = 0.6
# Smaller changes are not worth a call to a Docker engine.
TOLERANCE = 0.1


@dataclass
class Sandbox:
    tenant: str = ""
    tenant_weight: float = 1
    # Its recent use.
    cores: float = 0
    # It is being started, saved or stopped, each of which has a deadline.
    in_transition: bool = False


def _geometric_mean(values: Mapping[str, float], used: Mapping[str, float]) -> float:
    """Over the busy tenants, each counted by its use."""
    return math.exp(fmean([math.log(values[name]) for name in used], list(used.values()))) if used else 1


def divide(sandboxes: Mapping[str, Sandbox]) -> dict[str, float]:
    """Each sandbox's weight. A tenant's sandboxes have the same, so they share its part equally."""
    cores, weights = defaultdict(list), {}
    for each in sandboxes.values():
        cores[each.tenant].append(each.cores)
        weights[each.tenant] = each.tenant_weight
    used = {tenant: sum(each) for tenant, each in cores.items() if sum(each) >= IDLE_CORES}
    served = {tenant: used[tenant] / weights[tenant] for tenant in used}
    # Not the largest weight, or one idle tenant could push all others down to MIN_WEIGHT.
    usual_weight, usually_served = _geometric_mean(weights, used), _geometric_mean(served, used)
    transitions = Counter(each.tenant for each in sandboxes.values() if each.in_transition)

    # One that uses half as much as its tenant's busiest counts as half. A tenant that gets less than others
    # is divided less: its sandboxes may be taking turns, and each then needs the whole weight.
    divisors = {
        tenant: max(1, used[tenant] / max(cores[tenant]) * served[tenant] / usually_served) for tenant in used
    }

    def weight_of(sandbox: Sandbox) -> float:
        weight = sandbox.tenant_weight / usual_weight / divisors.get(sandbox.tenant, 1)
        if sandbox.in_transition:
            # Their use is not measured, so they share one weight, or many starts would win a larger part.
            weight = max(weight, 1) / transitions[sandbox.tenant]
        return min(max(weight, MIN_WEIGHT), MAX_WEIGHT)

    return {name: weight_of(sandbox) for name, sandbox in sandboxes.items()}


def _observe(session: Session, sandbox: Sandbox) -> Sandbox:
    if lease := session.lease:
        sandbox.tenant, sandbox.tenant_weight = lease.tenant, lease.tenant_weight
    activity = session.activity
    sandbox.cores = DECAY * sandbox.cores + (1 - DECAY) * (activity.cores if activity else 0)
    sandbox.in_transition = activity is None or session.record.phase != "running"
    return sandbox


def _takes_host_cpu(session: Session) -> bool:
    live = session.record.phase not in ("suspended", "quarantined", "ended")
    return live and session.exists and session.driver.uses_host_capacity


async def _apply(session: Session, weight: float) -> None:
    activity = session.activity
    if activity and activity.cpu_weight and math.isclose(weight, activity.cpu_weight, rel_tol=TOLERANCE):
        return
    # The failure is logged, and the next tick tries again.
    with suppress(RuntimeFailure):
        if _takes_host_cpu(session):
            await session.runtime.set_cpu_weight(session.id, weight)
            if activity:
                activity.cpu_weight = weight


async def keep_dividing(loaded: Mapping[str, Session]) -> None:
    sandboxes: dict[str, Sandbox] = {}
    calls: dict[str, asyncio.Task[None]] = {}
    while True:
        await asyncio.sleep(TICK_SECONDS)
        sandboxes = {
            name: _observe(session, sandboxes.get(name) or Sandbox())
            for name, session in loaded.items()
            if _takes_host_cpu(session)
        }
        # Not awaited, or an engine that hangs would hold up every other driver's sandboxes.
        calls = {name: call for name, call in calls.items() if not call.done()}
        for name, weight in divide(sandboxes).items():
            if name not in calls:
                calls[name] = in_background(_apply(loaded[name], weight))
