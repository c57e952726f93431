"""What the nodes have, who holds it, and whether and where one more session fits."""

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


class Wait(NamedTuple):
    # `tenant_quota`, `host_capacity` or `no_node`.
    reason: str
    # A field of Resources; `disk`; `kept_room`; `unsaved`, when its tenant has pinned enough;
    # or `turn`, when capacity is reserved for an earlier claim. For `no_node`, see `compatibility`.
    lacks: str
    # In a pool, the node on which it is nearest to fitting, if room on a node is what it lacks.
    node: str = ""
    detail: str = ""


class Data(NamedTuple):
    """A session's own state, or its checkpoint. A node that does not have it must fetch it."""

    nodes: frozenset[str]
    size_mb: float


class Sites(NamedTuple):
    """The nodes of a pool on which a session may run, room or no room."""

    nodes: frozenset[str] = frozenset()
    data: tuple[Data, ...] = ()
    # Why there are none.
    wait: Wait | None = None
    # It could not use a node that was added now.
    is_bound: bool = False

    def missing_on(self, node: str) -> list[float]:
        return [each.size_mb for each in self.data if node not in each.nodes]


# Those of a line that can run on the same nodes. They wait for each other, and not for the rest of it.
Lane = tuple[Line, frozenset[str]]


class Claim(NamedTuple):
    id: Hashable
    line: Line
    size: Resources
    since: float
    # The part of it that cannot be taken back without loss, once it runs.
    pins: Resources = NOTHING
    # It is frozen, and `size` is what it needs beside what it has kept.
    thaws: bool = False
    # In a pool: where one that waits may run, and where one that is charged does.
    sites: Sites = Sites()
    node: str = ""

    @property
    def lane(self) -> Lane:
        return self.line, self.sites.nodes


class TenantPolicy(NamedTuple):
    quota: Resources
    weight: float


class NodeState(NamedTuple):
    capacity: Resources
    # What its disk can still take in snapshots, once it has fetched the sessions that it was given.
    disk_mb: float
    used: Resources = NOTHING
    # Its capacity is part of what tenants share.
    shared: bool = True

    def charged(self, size: Resources, fetched_mb: float, times: int = 1) -> "NodeState":
        disk_mb, used = self.disk_mb - times * fetched_mb, self.used.plus(size, times)
        return NodeState(self.capacity, disk_mb, used, self.shared)

    @property
    def lacks(self) -> str | None:
        return self.used.past(self.capacity) or ("disk" if self.used.host_memory_mb > self.disk_mb else None)

    @property
    def load(self) -> float:
        return _largest_part(self.used, self.capacity, self.disk_mb)


def _largest_part(held: Resources, most: Resources, disk_mb: float) -> float:
    return max(
        held.running / max(most.running, _SLACK),
        held.cpus / max(most.cpus, _SLACK),
        held.host_memory_mb / max(min(most.host_memory_mb, disk_mb), 1),
    )


def summed(nodes: Iterable[NodeState]) -> tuple[Resources, float]:
    """The capacity and the disk that tenants share.

    Whatever runs beyond that, as on a lost node, is added to it, and so takes nothing from the other nodes.
    """
    capacity, disk_mb = NOTHING, 0.0
    for node in nodes:
        capacity = capacity.plus(Resources(*map(max, node.used, node.capacity if node.shared else NOTHING)))
        disk_mb += max(node.used.host_memory_mb, node.disk_mb if node.shared else 0)
    return capacity._replace(memory_mb=math.inf), disk_mb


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
    # In a pool, where `capacity` and `disk_mb` are `summed`. None for one machine.
    nodes: dict[str, NodeState] | None = None

    def changed(self, claim: Claim, times: int) -> "HostState":
        held = self.held.get(claim.line, Resources()).plus(claim.size, times)
        ended = {claim.line.tenant: self.now} if claim.line.batch and times < 0 else {}
        tenant, pinned = claim.line.tenant, self.pinned
        if claim.pins != NOTHING:
            pinned = pinned | {tenant: pinned.get(tenant, NOTHING).plus(claim.pins, times)}
        if (nodes := self.nodes) and claim.node in nodes:
            nodes = nodes | {claim.node: self._node_with(claim, claim.node, times)}
        return replace(
            self,
            held=self.held | {claim.line: held},
            batch_ended=self.batch_ended | ended,
            pinned=pinned,
            nodes=nodes,
        )

    def _node_with(self, claim: Claim, name: str, times: int = 1) -> NodeState:
        assert self.nodes
        return self.nodes[name].charged(claim.size, sum(claim.sites.missing_on(name)), times)

    def choose_node(self, claim: Claim, among: Iterable[str]) -> str | None:
        """Of those with room: the one with least to fetch, and then the least loaded."""
        ranks = [
            (sum(missing := claim.sites.missing_on(name)), len(missing), after.load, name)
            for name in among
            if not (after := self._node_with(claim, name)).lacks
        ]
        return min(ranks)[-1] if ranks else None

    def node_shortage(self, claim: Claim) -> Wait | None:
        assert self.nodes is not None
        ranks = []
        for name in claim.sites.nodes:
            if not (lacks := (after := self._node_with(claim, name)).lacks):
                return None
            ranks.append((bool(claim.size.past(after.capacity)), after.load, name, lacks))
        if not ranks:
            return claim.sites.wait
        *_, name, lacks = min(ranks)
        return Wait("host_capacity", lacks, name)

    def uses_shared_capacity(self, claim: Claim) -> bool:
        """False for one that can run only on a cordoned node."""
        return self.nodes is None or any(self.nodes[name].shared for name in claim.sites.nodes)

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
        return _largest_part(held, self.capacity, self.disk_mb) / self.policies[tenant].weight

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
        if wait := self.quota_shortage(claim) or (
            self.host_shortage(after.plus(interactive)) if self.nodes is None else self.node_shortage(claim)
        ):
            return wait
        # One batch session may always run, or one that needs nearly the whole host never would.
        if claim.line.batch and batch.running and after.past(self.capacity.plus(self.kept, -1)):
            return Wait("host_capacity", "kept_room") if self.uses_shared_capacity(claim) else None
        return None

    def never_fits(self, claim: Claim) -> Wait | None:
        if lacks := claim.size.past_quota(self.policies[claim.line.tenant].quota):
            return Wait("tenant_quota", lacks)
        return self.too_large(claim, self.nodes or ())

    def too_large(self, claim: Claim, among: Iterable[str]) -> Wait | None:
        """For each of these nodes, even when that is empty. With no node, one may yet come."""
        lacks = None
        for most in (self.capacity,) if self.nodes is None else (self.nodes[name].capacity for name in among):
            if most == NOTHING:
                continue
            if not (lacks := claim.size.past(most)):
                return None
        return Wait("host_capacity", lacks) if lacks else None
