"""Who gives up capacity for those who wait, as pure functions. docs/quotas.md has the rules."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from sessions.capacity import fairness
from sessions.capacity.fairness import Plan
from sessions.capacity.host_state import Claim, HostState, Line, Wait

# More snapshots at once would only make each slower, and hold up the sessions that people are waiting for.
MAX_SUSPENDING = 8
# Bounds the search on a large host. It is enough of the smallest sessions to make room for the largest.
MAX_TRIED = 256
# In a pool the idle sessions are spread over the nodes, so the search goes on this many times as long.
MAX_TRIED_NODES = 8


class Runner(NamedTuple):
    """One that can yield. Its claim's `size` is what that frees, and `since` is when it began to run."""

    claim: Claim
    # It would be frozen, and not suspended.
    freezes: bool = False


class Times(NamedTuple):
    min_run_seconds: float
    turn_seconds: float


def _left(plan: Plan, waiting: list[Claim]) -> list[Claim]:
    started = {claim.id for claim in plan.start}
    return [claim for claim in waiting if claim.id not in started]


def _without(state: HostState, leaving: list[Claim]) -> HostState:
    for claim in leaving:
        state = state.changed(claim, -1)
    return state


def _with(state: HostState, staying: Iterable[Claim]) -> HostState:
    for claim in staying:
        state = state.changed(claim, +1)
    return state


def choose_idle(
    state: HostState, waiting: list[Claim], times: Times, *, leaving: list[Claim], idle: list[Claim]
) -> list[Claim]:
    """Which of the `idle` to suspend, taken in their order. None is suspended unless that lets one start.

    Their `since` is when they fell idle.
    """
    plan, chosen, tried = fairness.decide(_without(state, leaving), waiting), list[Claim](), list[Claim]()
    state, waiting, useless = plan.state, _left(plan, waiting), set[tuple[Line, bool, bool, str]]()
    most_tried = MAX_TRIED * min(len(state.nodes or ()) or 1, MAX_TRIED_NODES)
    for candidate in idle:
        briefly_idle = state.now - candidate.since < times.turn_seconds
        kind = candidate.line, briefly_idle, candidate.size.gpus > 0, candidate.node
        if len(chosen) >= MAX_SUSPENDING or len(tried) >= most_tried:
            break
        if kind in useless or not (helped := _helped_by(candidate, state, plan, briefly_idle=briefly_idle)):
            useless.add(kind)
            continue
        tried.append(candidate)
        state = state.changed(candidate, -1)
        if any(not state.shortage(claim) for claim in helped):
            plan = fairness.decide(state, waiting)
            if plan.start:
                plan, tried = _sparing_other_nodes(state, waiting, plan, tried)
                state, waiting, chosen, tried = plan.state, _left(plan, waiting), chosen + tried, []
    return chosen


def _sparing_other_nodes(
    state: HostState, waiting: list[Claim], plan: Plan, tried: list[Claim]
) -> tuple[Plan, list[Claim]]:
    """Room on a node where nobody starts is no use. A quota that is freed there may be."""
    if state.nodes is None:
        return plan, tried
    tenants = {claim.line.tenant for claim in plan.start}
    for kept in (set[int](), tenants):
        needed = [each for each in tried if each.node in plan.nodes.values() or each.line.tenant in kept]
        trial = fairness.decide(_with(state, set(tried) - set(needed)), waiting)
        if trial.start:
            return trial, needed
    return plan, tried


def _helped_by(candidate: Claim, state: HostState, plan: Plan, *, briefly_idle: bool) -> list[Claim]:
    tenant = candidate.line.tenant
    # Or a tenant within its share would lose its place whenever its agent stopped to think.
    protected = briefly_idle and state.is_fair(tenant, state.held_by(tenant))
    return [
        claim
        for claim in (*plan.heads, *plan.aside.values())
        if _would_help(candidate, claim, plan.waits[claim.lane])
        and (not protected or claim.line.tenant == tenant or state.stays_fair(claim))
    ]


def _would_help(candidate: Claim, claim: Claim, wait: Wait) -> bool:
    if wait.reason == "tenant_quota":
        return candidate.line.tenant == claim.line.tenant and (
            wait.lacks != "gpus" or candidate.size.gpus > 0
        )
    if wait.lacks == "kept_room":
        return candidate.line.batch
    return not claim.sites.nodes or candidate.node in claim.sites.nodes


def choose_yields(
    state: HostState, waiting: list[Claim], times: Times, *, leaving: list[Claim], running: Iterable[Runner]
) -> list[Runner]:
    """Which held or busy sessions must yield. None does unless that lets another tenant's session start."""
    plan, chosen = fairness.decide(_without(state, leaving), waiting), list[Runner]()
    # Most passes end here, without reading `running`.
    if not any(_holders(plan.state, head) for head in plan.heads):
        return []
    waiting, stacks = _left(plan, waiting), _stacks(state, times, running)
    while len(chosen) < MAX_SUSPENDING:
        for head in plan.heads:
            if victims := _victims_on_one_node(plan.state, head, times, stacks):
                trial = _after_yielding(plan.state, waiting, victims)
                if any(claim.line.tenant == head.line.tenant for claim in trial.start):
                    plan, chosen, waiting = trial, chosen + victims, _left(trial, waiting)
                    for runner in victims:
                        stacks[runner.claim.line.tenant].remove(runner)
                    break
        else:
            break
    return chosen


def _holders(state: HostState, claim: Claim) -> list[int]:
    """The tenants that may have to yield to it."""
    waiter, wait = claim.line.tenant, state.shortage(claim)
    if wait is None or wait.reason == "tenant_quota":
        return []
    tenants = state.above_share if state.held_by(waiter).running else state.shares
    return [tenant for tenant in tenants if tenant != waiter]


def _stacks(state: HostState, times: Times, running: Iterable[Runner]) -> dict[int, list[Runner]]:
    """Each tenant's sessions, in the order in which they yield."""

    def order(runner: Runner) -> tuple[bool, bool, bool, float]:
        claim = runner.claim
        return (
            state.now - claim.since < times.min_run_seconds,
            runner.freezes,
            not claim.line.batch,
            -claim.since,
        )

    stacks = defaultdict(list)
    for runner in sorted(running, key=order):
        stacks[runner.claim.line.tenant].append(runner)
    return stacks


def _after_yielding(state: HostState, waiting: list[Claim], victims: list[Runner]) -> Plan:
    yielded = state.yielded | {runner.claim.line.tenant: state.now for runner in victims}
    state = replace(_without(state, [runner.claim for runner in victims]), yielded=yielded)
    return fairness.decide(state, waiting)


def _victims_on_one_node(
    state: HostState, claim: Claim, times: Times, stacks: dict[int, list[Runner]]
) -> list[Runner]:
    """A little room on each of several nodes would start nothing."""
    if not ((wait := state.shortage(claim)) and wait.node):
        return _victims_for(state, claim, times, stacks)
    by_node: dict[str, dict[int, list[Runner]]] = defaultdict(lambda: defaultdict(list))
    for tenant in sorted(_holders(state, claim), key=lambda tenant: -state.shares[tenant]):
        for runner in stacks[tenant]:
            if runner.claim.node in claim.sites.nodes:
                by_node[runner.claim.node][tenant].append(runner)
    for on_node in by_node.values():
        if victims := _victims_for(state, claim, times, on_node):
            return victims
    return []


def _victims_for(
    state: HostState, claim: Claim, times: Times, stacks: dict[int, list[Runner]]
) -> list[Runner]:
    """Taken from whichever tenant has the largest share. Empty if there are too few, or it is too early."""
    holders = [(-state.shares[tenant], tenant, 0) for tenant in _holders(state, claim) if stacks[tenant]]
    heapq.heapify(holders)
    victims, wait = list[tuple[Runner, float]](), state.shortage(claim)
    while wait:
        if not holders:
            return []
        _, tenant, place = heapq.heappop(holders)
        runner = stacks[tenant][place]
        if (seconds := _seconds_owed(state, claim, runner.claim, times)) == math.inf:
            continue
        if _would_help(runner.claim, claim, wait):
            victims.append((runner, seconds))
            state = state.changed(runner.claim, -1)
            wait = state.shortage(claim)
        if place + 1 < len(stacks[tenant]):
            heapq.heappush(holders, (-state.share(tenant, state.held_by(tenant)), tenant, place + 1))
    needed = []
    # A later, larger one may have made an earlier one needless.
    for runner, seconds in reversed(victims):
        if not (restored := state.changed(runner.claim, +1)).shortage(claim):
            state = restored
        elif state.now - runner.claim.since < seconds:
            return []
        else:
            needed.append(runner)
    return needed[::-1]


def _seconds_owed(state: HostState, claim: Claim, running: Claim, times: Times) -> float:
    """How long a session may run before it must yield to this claim."""
    waiter, holder = claim.line.tenant, running.line.tenant
    has, held = state.held_by(waiter), state.held_by(holder)
    wanted, above = state.share(waiter, has.plus(claim.size)), not state.is_fair(holder, held)
    # The holder cannot then claim it back by the same rule, so the two do not displace each other for ever.
    if above and (state.stays_fair(claim) or wanted <= state.share(holder, held.plus(running.size, -1))):
        return times.min_run_seconds
    # What is left is a tenant with nothing running, whose session has no room beside fair shares.
    modest = not claim.size.past(state.least_share)
    had_turn = state.now - state.yielded.get(waiter, -math.inf) < times.turn_seconds
    if has.running or had_turn or not (above or modest):
        return math.inf
    if modest or wanted <= state.share(holder, held):
        return times.min_run_seconds
    return times.turn_seconds if state.now - claim.since >= times.turn_seconds else math.inf
