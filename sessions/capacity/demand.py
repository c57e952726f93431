"""How many nodes the sessions call for, for an autoscaler."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from sessions.capacity import fairness, host_capacity, placement, queue_state
from sessions.capacity.host_state import Claim, HostState, NodeState, total
from sessions.models import Installation


class Demand(NamedTuple):
    # The queued sessions that lack only room on a node, whichever node that is.
    waiting: int
    # Those and the running sessions, as a number of full nodes.
    nodes: float


def current() -> Demand:
    pool = placement.read()
    claims = queue_state.waiting(pool, front_only=False)
    lost = {row.name for row in pool.rows if row.lost_at}
    return demand_of(
        queue_state.state_for(claims, Installation.current(), pool),
        claims,
        live={row.name for row in host_capacity.measured(pool.rows)} - lost,
    )


def demand_of(state: HostState, claims: Iterable[Claim], *, live: set[str]) -> Demand:
    """What runs on a node that is not `live` waits for that node, and so calls for no other."""
    waiting = _within_quotas(state, [claim for claim in claims if _any_node_would_do(claim)])
    if state.nodes is None:
        sized, used = [NodeState(state.capacity, state.disk_mb)], total(state.held.values())
    else:
        nodes = [each for name, each in state.nodes.items() if name in live]
        sized, used = [each for each in nodes if each.shared], total(each.used for each in nodes)
    if not sized:
        # With no node, the size of one is not known.
        return Demand(len(waiting), float(bool(waiting or used.running)))
    # Not by disk, or one node whose disk is full would call for thousands.
    together = NodeState(total(each.capacity for each in sized), math.inf)
    wanted = together.charged(total([used, *(claim.size for claim in waiting)]), 0).load * len(sized)
    # The free room may be in pieces that are each too small.
    if any((wait := state.shortage(claim)) and wait.reason == "host_capacity" for claim in waiting):
        wanted = max(wanted, len(sized) + 1)
    return Demand(len(waiting), round(wanted, 3))


def _any_node_would_do(claim: Claim) -> bool:
    sites = claim.sites
    return not claim.thaws and not sites.is_bound and (sites.wait is None or sites.wait.lacks == "node")


def _within_quotas(state: HostState, claims: list[Claim]) -> list[Claim]:
    held, found = {tenant: state.held_by(tenant) for tenant in state.policies}, []
    for claim in fairness.by_arrival(claims):
        tenant = claim.line.tenant
        after = held[tenant].plus(claim.size)
        if not (after.past_quota(state.policies[tenant].quota) or state.never_fits(claim)):
            held[tenant] = after
            found.append(claim)
    return found
