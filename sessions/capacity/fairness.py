"""Who runs next: weighted dominant-resource fairness, as pure functions. docs/quotas.md has the rules."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sessions.capacity.host_state import (
    NOTHING,
    OVERDUE_SECONDS,
    Claim,
    HostState,
    Lane,
    Line,
    Resources,
    Wait,
)

# A frozen session is not thawed before its memory has been measured, and others have had the room.
LEAST_FROZEN_SECONDS = 5


@dataclass
class Plan:
    # The world once `start` has started.
    state: HostState
    start: list[Claim] = field(default_factory=list)
    # In a pool, the node for each of those, by its id.
    nodes: dict[Hashable, str] = field(default_factory=dict)
    # Larger than their quota or any node. They would block their lines for ever.
    refuse: list[Claim] = field(default_factory=list)
    # What holds up the first of each lane that is left.
    waits: dict[Lane, Wait] = field(default_factory=dict)
    # The first of each lane that is left, best ranked first.
    heads: list[Claim] = field(default_factory=list)
    # The first of each lane that cannot start whoever yields. Others pass it.
    aside: dict[Lane, Claim] = field(default_factory=dict)

    def wait_of(self, claim: Claim) -> Wait:
        """For one that does not start."""
        return claim.sites.wait or self.waits.get(claim.lane, Wait("host_capacity", "turn"))


class Rank(NamedTuple):
    """The least goes first."""

    above_share: bool
    just_yielded: float
    batch: bool
    share: float
    since: float


def by_arrival(waiting: Iterable[Claim]) -> list[Claim]:
    return sorted(waiting, key=lambda claim: (not claim.thaws, claim.since))


def lanes_of(waiting: Iterable[Claim]) -> dict[Lane, deque[Claim]]:
    lanes: dict[Lane, deque[Claim]] = defaultdict(deque)
    for claim in by_arrival(waiting):
        lanes[claim.lane].append(claim)
    return lanes


def _is_overdue(state: HostState, claim: Claim) -> bool:
    return state.now - claim.since >= OVERDUE_SECONDS


def _rank(state: HostState, claim: Claim, held: Resources, *, has_batch: bool) -> Rank:
    # Only with none running, or a long line of old builds would outrank its own tenant's people.
    starving = _is_overdue(state, claim) and not has_batch
    tenant = claim.line.tenant
    return Rank(
        not state.is_fair(tenant, held.plus(claim.size)),
        state.just_yielded(tenant),
        claim.line.batch and not starving,
        state.share(tenant, held),
        claim.since,
    )


def _ranked(state: HostState, heads: list[Claim]) -> list[Claim]:
    ranks, above = {}, set[int]()
    for claim in heads:
        tenant = claim.line.tenant
        ranks[claim] = _rank(state, claim, state.held_by(tenant), has_batch=_has_batch(state, tenant))
    # The fair share orders tenants. Within one, a small session must not outrank a large one by it.
    for claim in sorted(heads, key=lambda claim: ranks[claim][1:]):
        if ranks[claim].above_share or claim.line.tenant in above:
            above.add(claim.line.tenant)
            ranks[claim] = ranks[claim]._replace(above_share=True)
    return sorted(heads, key=ranks.__getitem__)


def _has_batch(state: HostState, tenant: int) -> bool:
    """Or had lately. Otherwise old jobs would pass one slot among themselves, ahead of everyone."""
    lately = state.now - state.batch_ended.get(tenant, -math.inf) < OVERDUE_SECONDS
    return lately or state.held.get(Line(tenant, True), Resources()).running > 0


def decide(state: HostState, waiting: Iterable[Claim]) -> Plan:
    """Which of those who wait may start now, in order, and where."""
    plan, possible, obstacles = Plan(state), list[Claim](), dict[Lane, Wait]()
    for claim in waiting:
        if not claim.thaws and state.never_fits(claim):
            plan.refuse.append(claim)
        elif claim.sites.wait:
            continue
        elif obstacle := _obstacle(state, claim):
            plan.aside.setdefault(claim.lane, claim)
            obstacles.setdefault(claim.lane, obstacle)
        else:
            possible.append(claim)
    lanes = lanes_of(possible)
    while chosen := _next(plan, [lane[0] for lane in lanes.values() if lane]):
        plan.start.append(lanes[chosen.lane].popleft())
        plan.state = plan.state.changed(chosen, +1)
        if state.nodes:
            plan.nodes[chosen.id] = chosen.node
    plan.waits = obstacles | plan.waits
    return plan


def _obstacle(state: HostState, claim: Claim) -> Wait | None:
    """What it lacks even if all have yielded who must. Reserving for it would keep the host idle."""
    if claim.thaws and state.now - claim.since < LEAST_FROZEN_SECONDS:
        return Wait("host_capacity", "turn")
    tenant, (taken, protected) = claim.line.tenant, state.totals
    if not state.stays_fair(claim):
        taken = protected.plus(state.protected.get(tenant, NOTHING), -1).plus(
            state.frozen.get(tenant, NOTHING)
        )
    wait = state.host_shortage(taken.plus(claim.size)) if state.uses_shared_capacity(claim) else None
    wait = wait or state.too_large(claim, claim.sites.nodes)
    return wait and (state.quota_shortage(claim) or wait)


def _next(plan: Plan, heads: list[Claim]) -> Claim | None:
    """The one to start, with its node."""
    state, plan.waits = plan.state, {}
    _, interactive = state.by_priority
    blocked: list[tuple[Claim, Wait]] = []
    plan.heads = _ranked(state, heads)
    for claim in plan.heads:
        if wait := state.shortage(claim):
            blocked.append((claim, wait))
        else:
            causes = [
                each
                for earlier, each in blocked
                if _reserves_capacity(state, earlier, each, claim, interactive)
            ]
            if state.nodes is None and not causes:
                return claim
            # One that lacks room on a node reserves that node alone, or it would keep the whole pool idle.
            reserved = {each.node for each in causes}
            if "" not in reserved and (node := state.choose_node(claim, claim.sites.nodes - reserved)):
                return claim._replace(node=node)
            wait = Wait(causes[0].reason, "turn")
        plan.waits[claim.lane] = wait
    return None


def _reserves_capacity(
    state: HostState, earlier: Claim, wait: Wait, claim: Claim, interactive: Resources
) -> bool:
    """Whether `claim`, which fits, must leave the capacity to one that outranks it and does not fit yet."""
    if earlier.line.tenant != claim.line.tenant:
        if wait.reason == "tenant_quota":
            return False
        owed, fair = state.stays_fair(earlier), state.stays_fair(claim)
        if fair and not owed:
            return False
        if (owed and not fair) or state.just_yielded(claim.line.tenant):
            return claim.line.batch or wait.lacks != "kept_room"
    elif claim.thaws:
        # The earlier one may be waiting for the memory that this one gives back when it ends.
        return False
    if claim.line.batch or claim.line == earlier.line:
        return True
    if not _is_overdue(state, earlier) or wait.lacks == "kept_room":
        return False
    if wait.reason == "tenant_quota":
        return True
    # It may still pass within the kept capacity, if the one ahead can do without that.
    in_kept_room = not interactive.plus(claim.size).past(state.kept._replace(memory_mb=math.inf))
    return not in_kept_room or bool(earlier.size.plus(state.kept).past(state.capacity))


def in_order(state: HostState, waiting: Iterable[Claim]) -> list[Claim]:
    """The order in which they would start, if capacity appeared and nothing else changed."""
    lines: dict[Line, deque[Claim]] = defaultdict(deque)
    for claim in by_arrival(waiting):
        lines[claim.line].append(claim)
    held = {line.tenant: state.held_by(line.tenant) for line in lines}
    with_batch = {tenant for tenant in held if _has_batch(state, tenant)}

    def entry(line: Line) -> tuple[Rank, Line]:
        return _rank(state, lines[line][0], held[line.tenant], has_batch=line.tenant in with_batch), line

    heap, ordered, served_last = sorted(map(entry, lines)), [], dict[int, Line]()
    while heap:
        first = heapq.heappop(heap)
        line = first[1]
        # The tenant's other line may have been served since this one was ranked.
        if served_last.get(line.tenant, line) == line or first == entry(line):
            served_last[line.tenant] = line
            ordered.append(claim := lines[line].popleft())
            held[line.tenant] = held[line.tenant].plus(claim.size)
            if line.batch:
                with_batch.add(line.tenant)
        if lines[line]:
            heapq.heappush(heap, entry(line))
    return ordered
