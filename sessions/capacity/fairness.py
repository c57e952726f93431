"""Who runs next: weighted dominant-resource fairness, as pure functions. docs/quotas.md has the rules."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

# The share of the host that batch work leaves free for interactive sessions.
INTERACTIVE_SHARE = 0.1
# After this long a wait is overdue, and others stop passing it.
OVERDUE_SECONDS = 60
# Of what other tenants have not pinned, the part that one tenant may.
PINNED_SHARE = 0.75
# A frozen session is not thawed before its memory has been measured, and others have had the room.
LEAST_FROZEN_SECONDS = 5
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


NOTHING = Resources()


def total(sizes: Iterable[Resources]) -> Resources:
    return Resources(*map(sum, zip(*sizes, strict=True)))


class Line(NamedTuple):
    """Within a line, the first to come is the first served."""

    tenant: int
    batch: bool


class Claim(NamedTuple):
    id: Hashable
    line: Line
    size: Resources
    since: float
    # The part of it that cannot be taken back without loss, once it runs.
    pins: Resources = NOTHING
    # It is frozen, and `size` is what it needs beside what it has kept.
    thaws: bool = False


class TenantPolicy(NamedTuple):
    quota: Resources
    weight: float


class Wait(NamedTuple):
    # `tenant_quota` or `host_capacity`.
    reason: str
    # A field of Resources; `disk`; `kept_room`; `unsaved`, when its tenant has pinned enough;
    # or `turn`, when capacity is reserved for an earlier claim.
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
    # When each tenant last had to yield, if that was lately.
    yielded: dict[int, float] = field(default_factory=dict)
    # By tenant, the parts of `held` that cannot be taken back, and that frozen sessions have kept.
    pinned: dict[int, Resources] = field(default_factory=dict)
    frozen: dict[int, Resources] = field(default_factory=dict)
    # The least fair share: one default session, which on a small host is more than an equal part.
    least_share: Resources = NOTHING
    has_other_tenants: bool = True

    def changed(self, claim: Claim, times: int) -> "HostState":
        held = self.held.get(claim.line, Resources()).plus(claim.size, times)
        ended = {claim.line.tenant: self.now} if claim.line.batch and times < 0 else {}
        tenant, pinned = claim.line.tenant, self.pinned
        if claim.pins != NOTHING:
            pinned = pinned | {tenant: pinned.get(tenant, NOTHING).plus(claim.pins, times)}
        return replace(
            self, held=self.held | {claim.line: held}, batch_ended=self.batch_ended | ended, pinned=pinned
        )

    def held_by(self, tenant: int) -> Resources:
        return self.held.get(Line(tenant, False), Resources()).plus(
            self.held.get(Line(tenant, True), Resources())
        )

    def held_as(self, *, batch: bool) -> Resources:
        return total(size for line, size in self.held.items() if line.batch == batch)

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
            held.host_memory_mb / min(most.host_memory_mb, max(1, self.disk_mb)),
        )
        return max(parts) / self.policies[tenant].weight

    @cached_property
    def fair_share(self) -> float:
        """In the unit of `share`. It is divided among the tenants in `policies`: those that run or wait."""
        return 1 / sum(policy.weight for policy in self.policies.values())

    def is_fair(self, tenant: int, held: Resources) -> bool:
        return self.share(tenant, held) <= self.fair_share + _SLACK or not held.past(self.least_share)

    def stays_fair(self, claim: Claim) -> bool:
        return self.is_fair(claim.line.tenant, self.held_by(claim.line.tenant).plus(claim.size))

    def just_yielded(self, tenant: int) -> float:
        """When it did, or 0. What it gave up must not go straight back to it."""
        at = self.yielded.get(tenant, -math.inf)
        return at if self.now - at < OVERDUE_SECONDS else 0

    @cached_property
    def protected(self) -> dict[int, Resources]:
        """By tenant, what it need not give up for a claim that is above its own fair share."""
        held = {line.tenant: self.held_by(line.tenant) for line in self.held}
        return {
            tenant: size if self.is_fair(tenant, size) else self.frozen.get(tenant, NOTHING)
            for tenant, size in held.items()
        }

    @cached_property
    def totals(self) -> tuple[Resources, Resources]:
        """Of `frozen` and of `protected`."""
        return total(self.frozen.values()), total(self.protected.values())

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
    # The first of each line that is left, best ranked first.
    heads: list[Claim] = field(default_factory=list)
    # They cannot start whoever yields, so others pass them.
    aside: list[Claim] = field(default_factory=list)


class Rank(NamedTuple):
    """The least goes first."""

    above_share: bool
    just_yielded: float
    batch: bool
    share: float
    since: float


def _lines(waiting: Iterable[Claim]) -> dict[Line, deque[Claim]]:
    lines: dict[Line, deque[Claim]] = defaultdict(deque)
    for claim in sorted(waiting, key=lambda claim: (not claim.thaws, claim.since)):
        lines[claim.line].append(claim)
    return lines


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
    """Which of those who wait may start now, in order."""
    plan, possible, obstacles = Plan(state), list[Claim](), dict[Line, Wait]()
    for claim in waiting:
        if not claim.thaws and state.never_fits(claim):
            plan.refuse.append(claim)
        elif obstacle := _obstacle(state, claim):
            plan.aside.append(claim)
            obstacles.setdefault(claim.line, obstacle)
        else:
            possible.append(claim)
    lines = _lines(possible)
    while chosen := _next(plan, [line[0] for line in lines.values() if line]):
        plan.start.append(lines[chosen.line].popleft())
        plan.state = plan.state.changed(chosen, +1)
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
    wait = _host_shortage(state, taken.plus(claim.size))
    return wait and (_quota_shortage(state, claim) or wait)


def _next(plan: Plan, heads: list[Claim]) -> Claim | None:
    state, plan.waits = plan.state, {}
    batch, interactive = state.held_as(batch=True), state.held_as(batch=False)
    blocked: list[tuple[Claim, Wait]] = []
    plan.heads = _ranked(state, heads)
    for claim in plan.heads:
        if wait := shortage(state, claim, batch, interactive):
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


def _quota_shortage(state: HostState, claim: Claim) -> Wait | None:
    tenant = claim.line.tenant
    if lacks := state.held_by(tenant).plus(claim.size).past(state.policies[tenant].quota):
        return Wait("tenant_quota", lacks)
    if state.has_other_tenants and not claim.thaws and (own := state.pinned.get(tenant)):
        left = state.capacity.plus(total(state.pinned.values()), -1).plus(own)
        for pinned, more, most in zip(own, claim.size, left, strict=True):
            if pinned > _SLACK and pinned + more > most * PINNED_SHARE:
                return Wait("tenant_quota", "unsaved")
    return None


def _host_shortage(state: HostState, used: Resources) -> Wait | None:
    if lacks := used.past(state.capacity):
        return Wait("host_capacity", lacks)
    return Wait("host_capacity", "disk") if used.host_memory_mb > state.disk_mb else None


def shortage(state: HostState, claim: Claim, batch: Resources, interactive: Resources) -> Wait | None:
    if wait := _quota_shortage(state, claim) or _host_shortage(
        state, batch.plus(interactive).plus(claim.size)
    ):
        return wait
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
