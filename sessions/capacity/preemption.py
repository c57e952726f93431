"""Who gives up capacity for those who wait, as pure functions. docs/quotas.md has the rules."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from sessions.capacity import fairness
from sessions.capacity.fairness import Claim, HostState, Plan, Wait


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


def choose_idle(
    state: HostState, waiting: list[Claim], times: Times, *, leaving: list[Claim], idle: list[Claim]
) -> list[Claim]:
    """Which of the `idle` to suspend, taken in their order. None is suspended unless that lets one start.

    Their `since` is when they fell idle.
    """
    plan, chosen, tried = fairness.decide(_without(state, leaving), waiting), list[Claim](), list[Claim]()
    for candidate in idle:
        waiting, tenant = _left(plan, waiting), candidate.line.tenant
        # Or a tenant within its share would lose its place whenever its agent stopped to think.
        protected = state.now - candidate.since < times.turn_seconds and plan.state.is_fair(
            tenant, plan.state.held_by(tenant)
        )
        if any(
            _would_help(candidate, claim, plan.waits[claim.line])
            and (not protected or claim.line.tenant == tenant or plan.state.stays_fair(claim))
            for claim in (*plan.heads, *{claim.line: claim for claim in plan.aside}.values())
        ):
            tried.append(candidate)
            plan = fairness.decide(plan.state.changed(candidate, -1), waiting)
            if plan.start:
                chosen, tried = chosen + tried, []
    return chosen


def _would_help(candidate: Claim, claim: Claim, wait: Wait) -> bool:
    if wait.reason == "tenant_quota":
        return candidate.line.tenant == claim.line.tenant
    return candidate.line.batch or wait.lacks != "kept_room"


def choose_yields(
    state: HostState,
    waiting: list[Claim],
    times: Times,
    *,
    leaving: list[Claim],
    running: list[Runner],
    enough: int,
) -> list[Runner]:
    """Which held or busy sessions must yield. None does unless that lets another tenant's session start."""
    plan, chosen = fairness.decide(_without(state, leaving), waiting), list[Runner]()
    waiting = _left(plan, waiting)
    while len(chosen) < enough:
        taken = {runner.claim.id for runner in chosen}
        stacks = _stacks(state, times, [runner for runner in running if runner.claim.id not in taken])
        for head in plan.heads:
            if victims := _victims_for(plan.state, head, times, stacks):
                trial = _after_yielding(plan.state, waiting, victims)
                if any(claim.line.tenant == head.line.tenant for claim in trial.start):
                    plan, chosen, waiting = trial, chosen + victims, _left(trial, waiting)
                    break
        else:
            break
    return chosen


def _stacks(state: HostState, times: Times, running: list[Runner]) -> dict[int, list[Runner]]:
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


def _shortage(state: HostState, claim: Claim) -> Wait | None:
    return fairness.shortage(state, claim, state.held_as(batch=True), state.held_as(batch=False))


def _victims_for(
    state: HostState, claim: Claim, times: Times, stacks: dict[int, list[Runner]]
) -> list[Runner]:
    """Taken from whichever tenant has the largest share. Empty if there are too few, or it is too early."""
    places = {tenant: 0 for tenant in stacks if tenant != claim.line.tenant}
    victims = list[tuple[Runner, float]]()
    while wait := _shortage(state, claim):
        if wait.reason == "tenant_quota" or not places:
            return []
        tenant = max(places, key=lambda each: state.share(each, state.held_by(each)))
        runner = stacks[tenant][places[tenant]]
        places[tenant] += 1
        seconds = _seconds_owed(state, claim, runner.claim, times)
        if places[tenant] == len(stacks[tenant]) or seconds == math.inf:
            del places[tenant]
        if seconds < math.inf and _would_help(runner.claim, claim, wait):
            victims.append((runner, seconds))
            state = state.changed(runner.claim, -1)
    needed = []
    # A later, larger one may have made an earlier one needless.
    for runner, seconds in reversed(victims):
        if not _shortage(restored := state.changed(runner.claim, +1), claim):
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
