"""Divides the disk between running volumes. A volume's allowance is what it may still write.

The pool really holds every allowance, so no write can fail beneath a filesystem, even with no node running.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runtimes.base.disk_space import LIGHT_WRITER_SHARE, tenant_room
from runtimes.base.sizes import MIB
from runtimes.storage.pool import HEADROOM_BYTES

# Never promised: XFS needs some for its own maps.
POOL_SLACK_BYTES = 64 * MIB
# What the pool aims to hold for each volume, and for the next to start.
VOLUME_HEADROOM_BYTES = 1024 * MIB
# An allowance is not changed by less.
TOLERANCE_BYTES = 4 * MIB
# A light writer's share of a small disk would be gone before the next check could raise it.
MIN_LIGHT_BYTES = 256 * MIB


@dataclass(frozen=True)
class Demand:
    tenant: str
    allowance: int
    # With this allowance, only the volume's own size limits it.
    most: int
    # What it must have, whatever its tenant stores, in order to start.
    least: int = 0
    # What it can take from the pool without using its allowance: cached writes and metadata.
    owed: int = 0
    # Blocks that a copy shares. Overwriting one takes a new block.
    shared: int = 0
    snapshot: int = 0


@dataclass(frozen=True)
class TenantUse:
    quota: int
    stored: int
    on_host: int
    grown_lately: int


@dataclass(frozen=True)
class Plan:
    # In the order of the demands.
    allowances: list[int]
    # The free space that the pool should have, and the most that it may keep from the host.
    headroom: int
    max_headroom: int
    # What the pool has beyond all that it has promised.
    spare: int
    # The tenants that the host's disk has no room for.
    refused: frozenset[str]


def plan(
    demands: Sequence[Demand], tenants: Mapping[str, TenantUse], *, pool_free: int, host_free: int
) -> Plan:
    """`host_free` is what the pool could still take from the host. It may be negative."""
    owed = POOL_SLACK_BYTES + sum(each.owed for each in demands)
    free = max(0, pool_free + host_free - owed)
    # A volume's unwritten metadata is seldom needed, so on a small disk it counts towards its snapshot.
    kept = sum(max(0, each.snapshot - each.owed) for each in demands)
    general = max(0, free - kept)
    light = max(free // LIGHT_WRITER_SHARE, min(MIN_LIGHT_BYTES, free // 4))
    rooms = {
        name: max(tenant_room(general, use.on_host), light - use.grown_lately)
        for name, use in tenants.items()
    }
    # Half stays on the host, for uploads, output and whatever else shares the disk.
    ceiling = max(general // 2, light)
    budget = min(ceiling, max(HEADROOM_BYTES, len(demands) * VOLUME_HEADROOM_BYTES, general // 4))
    running = Counter(each.tenant for each in demands)
    caps = {
        name: max(0, min(rooms[name], tenants[name].quota - tenants[name].stored)) // count
        for name, count in running.items()
    }
    wishes = [min(each.most, caps[each.tenant]) for each in demands]
    level = _level(wishes, budget)
    shares = [max(each.least, min(wish, level)) for each, wish in zip(demands, wishes, strict=True)]

    promised = sum(each.allowance for each in demands)
    spare = pool_free - owed - promised
    allowances, unpromised = [], max(0, spare)
    for each, share in zip(demands, shares, strict=True):
        # A change costs a transaction in the volume, so an allowance may stray while that harms nobody.
        limit = min(caps[each.tenant], level if promised > budget else 2 * level)
        if each.allowance > max(limit, each.least) + TOLERANCE_BYTES:
            allowances.append(max(each.least, share - share // 8))
        elif each.allowance < share * 3 // 4 - MIB or each.allowance < share in (each.most, each.least):
            allowances.append(each.allowance + (more := min(share - each.allowance, unpromised)))
            unpromised -= more
        else:
            allowances.append(each.allowance)

    needed = owed + max(promised, sum(shares)) + min(sum(each.shared for each in demands), general // 2)
    headroom = max(needed + min(VOLUME_HEADROOM_BYTES, general // 8), owed + min(HEADROOM_BYTES, ceiling))
    refused = frozenset(name for name in running if rooms[name] < TOLERANCE_BYTES * running[name])
    return Plan(allowances, headroom, max(headroom, owed + ceiling), spare, refused)


def _level(wishes: Sequence[int], budget: int) -> int:
    """The most that any one gets, when what the modest leave is divided equally among the rest."""
    for served, wish in enumerate(sorted(wishes)):
        if wish > (level := budget // (len(wishes) - served)):
            return level
        budget -= wish
    return budget + max(wishes, default=0)
