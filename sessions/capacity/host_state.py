"""What a host has, who holds it, and whether one more session fits."""

import math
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
# Or three sessions of 0.1 CPUs would not fit into 0.3.
_SLACK = 1e-6


class Resources(NamedTuple):
    """A size, a use or a limit. Quotas count `memory_mb`, and the host counts it with the overhead.

    Only quotas count `gpus`: a cluster's scheduler finds them.
    """

    running: float = 0
    cpus: float = 0
    memory_mb: float = 0
    host_memory_mb: float = 0
    gpus: float = 0

    def plus(self, other: "Resources", times: float = 1) -> "Resources":
        (a, b, c, d, e), (f, g, h, i, j) = self, other
        return Resources(a + times * f, b + times * g, c + times * h, d + times * i, e + times * j)

    def past(self, limit: "Resources") -> str | None:
        """The first of a host's resources of which this is more than `limit`."""
        for name, own, most in zip(self._fields, self, limit, strict=True):
            if own > most + _SLACK and name != "gpus":
                return name
        return None

    def past_quota(self, quota: "Resources") -> str | None:
        return "gpus" if self.gpus > quota.gpus else self.past(quota)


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
        running, cpus, _, memory, _ = (limit * INTERACTIVE_SHARE for limit in self.capacity)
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

    @cached_property
    def shares(self) -> dict[int, float]:
        return {line.tenant: self.share(line.tenant, self.held_by(line.tenant)) for line in self.held}

    @cached_property
    def above_share(self) -> set[int]:
        return {tenant for tenant in self.shares if not self.is_fair(tenant, self.held_by(tenant))}

    def stays_fair(self, claim: Claim) -> bool:
        return self.is_fair(claim.line.tenant, self.held_by(claim.line.tenant).plus(claim.size))

    def just_yielded(self, tenant: int) -> float:
        """When it did, or 0. What it gave up must not go straight back to it."""
        at = self.yielded.get(tenant, -math.inf)
        return at if self.now - at < OVERDUE_SECONDS else 0

    @cached_property
    def protected(self) -> dict[int, Resources]:
        """By tenant, what it need not give up for a claim that is above its own fair share."""
        return {
            tenant: self.frozen.get(tenant, NOTHING) if tenant in self.above_share else self.held_by(tenant)
            for tenant in self.shares
        }

    @cached_property
    def totals(self) -> tuple[Resources, Resources]:
        """Of `frozen` and of `protected`."""
        return total(self.frozen.values()), total(self.protected.values())

    @cached_property
    def by_priority(self) -> tuple[Resources, Resources]:
        """What batch and interactive sessions hold."""
        return self.held_as(batch=True), self.held_as(batch=False)

    def quota_shortage(self, claim: Claim) -> Wait | None:
        tenant = claim.line.tenant
        after = self.held_by(tenant).plus(claim.size)
        # A quota of GPUs that was lowered below their use must not hold up the sessions that need none.
        if not claim.size.gpus:
            after = after._replace(gpus=0)
        if lacks := after.past_quota(self.policies[tenant].quota):
            return Wait("tenant_quota", lacks)
        if self.has_other_tenants and not claim.thaws and (own := self.pinned.get(tenant)):
            left = self.capacity.plus(total(self.pinned.values()), -1).plus(own)
            for pinned, more, most in zip(own, claim.size, left, strict=True):
                if pinned > _SLACK and pinned + more > most * PINNED_SHARE:
                    return Wait("tenant_quota", "unsaved")
        return None

    def host_shortage(self, used: Resources) -> Wait | None:
        if lacks := used.past(self.capacity):
            return Wait("host_capacity", lacks)
        return Wait("host_capacity", "disk") if used.host_memory_mb > self.disk_mb else None

    def shortage(self, claim: Claim) -> Wait | None:
        batch, interactive = self.by_priority
        after = batch.plus(claim.size)
        if wait := self.quota_shortage(claim) or self.host_shortage(after.plus(interactive)):
            return wait
        # One batch session may always run, or one that needs nearly the whole host never would.
        if claim.line.batch and batch.running and after.past(self.capacity.plus(self.kept, -1)):
            return Wait("host_capacity", "kept_room")
        return None

    def never_fits(self, claim: Claim) -> Wait | None:
        if lacks := claim.size.past_quota(self.policies[claim.line.tenant].quota):
            return Wait("tenant_quota", lacks)
        if lacks := claim.size.past(self.capacity):
            return Wait("host_capacity", lacks)
        return None
