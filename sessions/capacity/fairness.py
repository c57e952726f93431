"""Who runs next: weighted dominant-resource fairness, as pure functions. docs/quotas.md has the rules."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

# The share of the host that batch work leaves free for interactive sessions.
INTERACTIVE_SHARE = 0.1
# After this long a wait is overdue, and others stop passing it.
OVERDUE_SECONDS = 60
# Or three sessions of 0.1 CPUs would not fit into 0.3.
_SLACK = 1e-6


class Resources(NamedTuple):
    """A size, a use or a limit. Quotas count `memory_mb`, and the host counts it with the overhead."""

    running: float = 0
    cpus: float = 0
    memory_mb: float = 0
    host_memory_mb: float = 0

    def plus(self, other: "Resources", times: float = 1) -> "Resources":
        (a, b, c, d), (e, f, g, h) = self, other
        return Resources(a + times * e, b + times * f, c + times * g, d + times * h)

    def past(self, limit: "Resources") -> str | None:
        """The first resource of which this is more than `limit`."""
        for name, own, most in zip(self._fields, self, limit, strict=True):
            if own > most + _SLACK:
                return name
        return None


class Line(NamedTuple):
    """Within a line, the first to come is the first served."""

    tenant: int
    batch: bool


class Claim(NamedTuple):
    id: Hashable
    line: Line
    size: Resources
    since: float


class TenantPolicy(NamedTuple):
    quota: Resources
    weight: float


class Wait(NamedTuple):
    # `tenant_quota` or `host_capacity`.
    reason: str
    # A field of Resources; `disk`; `kept_room`; or `turn`, when capacity is reserved for an earlier claim.
    lacks: str


@dataclass(frozen=True)
class HostState:
    now: float
    capacity: Resources
    # What the disk can still take in snapshots. Every running session may need one as large as its memory.
    disk_mb: float
    policies: dict[int, TenantPolicy]
    held: dict[Line, Resources]
    # When each tenant's batch work last gave capacity back.
    batch_ended: dict[int, float] = field(default_factory=dict)

    def changed(self, claim: Claim, times: int) -> "HostState":
        held = self.held.get(claim.line, Resources()).plus(claim.size, times)
        ended = {claim.line.tenant: self.now} if claim.line.batch and times < 0 else {}
        return replace(self, held=self.held | {claim.line: held}, batch_ended=self.batch_ended | ended)

    def held_by(self, tenant: int) -> Resources:
        return self.held.get(Line(tenant, False), Resources()).plus(
            self.held.get(Line(tenant, True), Resources())
        )

    def held_as(self, *, batch: bool) -> Resources:
        return Resources(
            *map(sum, zip(*(size for line, size in self.held.items() if line.batch == batch), strict=True))
        )

    @property
    def kept(self) -> Resources:
        running, cpus, _, memory = (limit * INTERACTIVE_SHARE for limit in self.capacity)
        return Resources(math.floor(running), cpus, 0, memory)

    def share(self, tenant: int, held: Resources) -> float:
        """The largest part of any one of the host's resources that this is, over the tenant's weight."""
        most = self.capacity
        parts = (
            held.running / most.running,
            held.cpus / most.cpus,
            held.host_memory_mb / most.host_memory_mb,
        )
        return max(parts) / self.policies[tenant].weight

    def never_fits(self, claim: Claim) -> Wait | None:
        if lacks := claim.size.past(self.policies[claim.line.tenant].quota):
            return Wait("tenant_quota", lacks)
        if lacks := claim.size.past(self.capacity):
            return Wait("host_capacity", lacks)
        return None


@dataclass
class Plan:
    # The world once `start` has started.
    state: HostState
    start: list[Claim] = field(default_factory=list)
    # Larger than their quota or the host. They would block their lines for ever.
    refuse: list[Claim] = field(default_factory=list)
    # What holds up the first of each line that is left.
    waits: dict[Line, Wait] = field(default_factory=dict)


def _lines(waiting: Iterable[Claim]) -> dict[Line, deque[Claim]]:
    lines: dict[Line, deque[Claim]] = defaultdict(deque)
    for claim in sorted(waiting, key=lambda claim: claim.since):
        lines[claim.line].append(claim)
    return lines


def _is_overdue(state: HostState, claim: Claim) -> bool:
    return state.now - claim.since >= OVERDUE_SECONDS


def _rank(state: HostState, claim: Claim, held: Resources, *, has_batch: bool) -> tuple[bool, float, float]:
    # Only with none running, or a long line of old builds would outrank its own tenant's people.
    starving = _is_overdue(state, claim) and not has_batch
    return claim.line.batch and not starving, state.share(claim.line.tenant, held), claim.since


def _has_batch(state: HostState, tenant: int) -> bool:
    """Or had lately. Otherwise old jobs would pass one slot among themselves, ahead of everyone."""
    lately = state.now - state.batch_ended.get(tenant, -math.inf) < OVERDUE_SECONDS
    return lately or state.held.get(Line(tenant, True), Resources()).running > 0


def decide(state: HostState, waiting: Iterable[Claim]) -> Plan:
    """Which of those who wait may start now, in order."""
    plan, possible = Plan(state), list[Claim]()
    for claim in waiting:
        (plan.refuse if state.never_fits(claim) else possible).append(claim)
    lines = _lines(possible)
    while chosen := _next(plan, [line[0] for line in lines.values() if line]):
        plan.start.append(lines[chosen.line].popleft())
        plan.state = plan.state.changed(chosen, +1)
    return plan


def _next(plan: Plan, heads: list[Claim]) -> Claim | None:
    state, plan.waits = plan.state, {}
    batch, interactive = state.held_as(batch=True), state.held_as(batch=False)
    blocked: list[tuple[Claim, Wait]] = []

    def rank(claim: Claim) -> tuple[bool, float, float]:
        tenant = claim.line.tenant
        return _rank(state, claim, state.held_by(tenant), has_batch=_has_batch(state, tenant))

    for claim in sorted(heads, key=rank):
        if wait := _shortage(state, claim, batch, interactive):
            blocked.append((claim, wait))
        else:
            saved = (
                each
                for earlier, each in blocked
                if _reserves_capacity(state, earlier, each, claim, interactive)
            )
            if (cause := next(saved, None)) is None:
                return claim
            wait = Wait(cause.reason, "turn")
        plan.waits[claim.line] = wait
    return None


def _shortage(state: HostState, claim: Claim, batch: Resources, interactive: Resources) -> Wait | None:
    tenant = claim.line.tenant
    if lacks := state.held_by(tenant).plus(claim.size).past(state.policies[tenant].quota):
        return Wait("tenant_quota", lacks)
    after = batch.plus(interactive).plus(claim.size)
    if lacks := after.past(state.capacity):
        return Wait("host_capacity", lacks)
    if after.host_memory_mb > state.disk_mb:
        return Wait("host_capacity", "disk")
    # One batch session may always run, or one that needs nearly the whole host never would.
    if (
        claim.line.batch
        and batch.running
        and batch.plus(claim.size).past(state.capacity.plus(state.kept, -1))
    ):
        return Wait("host_capacity", "kept_room")
    return None


def _reserves_capacity(
    state: HostState, earlier: Claim, wait: Wait, claim: Claim, interactive: Resources
) -> bool:
    """Whether `claim`, which fits, must leave the capacity to one that outranks it and does not fit yet."""
    if wait.reason == "tenant_quota" and earlier.line.tenant != claim.line.tenant:
        return False
    if claim.line.batch:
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
    lines = _lines(waiting)
    held = {line.tenant: state.held_by(line.tenant) for line in lines}
    with_batch = {tenant for tenant in held if _has_batch(state, tenant)}

    def entry(line: Line) -> tuple[tuple[bool, float, float], Line]:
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


def choose_preemptions(
    state: HostState, waiting: list[Claim], *, leaving: list[Claim], idle: list[Claim]
) -> list[Claim]:
    """Which of the `idle` to suspend, taken in their order. None is suspended unless that lets one start."""
    for claim in leaving:
        state = state.changed(claim, -1)
    plan, chosen, tried = decide(state, waiting), list[Claim](), list[Claim]()
    for candidate in idle:
        started = {claim.id for claim in plan.start}
        waiting = [claim for claim in waiting if claim.id not in started]
        if any(_would_help(candidate, line, wait) for line, wait in plan.waits.items()):
            tried.append(candidate)
            plan = decide(plan.state.changed(candidate, -1), waiting)
            if plan.start:
                chosen, tried = chosen + tried, []
    return chosen


def _would_help(candidate: Claim, line: Line, wait: Wait) -> bool:
    if wait.reason == "tenant_quota":
        return candidate.line.tenant == line.tenant
    return candidate.line.batch or wait.lacks != "kept_room"
