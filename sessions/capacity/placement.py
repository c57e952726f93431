"""The nodes as admission sees them, and what each session needs of one."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db.models import Case, Expression, F, Q, QuerySet, When
from django.db.models.fields.json import KeyTextTransform

from runtimes import drivers
from runtimes.base.cpu_features import ORIGIN_KEY
from runtimes.base.sizes import MIB
from sessions.capacity import compatibility, host_capacity
from sessions.capacity.compatibility import Needs, Offer
from sessions.capacity.host_state import NOTHING, Data, NodeState, Resources, Sites
from sessions.catalog import available
from sessions.core.errors import Unavailable
from sessions.models import Checkpoint, CheckpointCopy, Installation, Node, Session
from sessions.nodes import node

# Each costs a wait for the node. The worker notes the rest within seconds.
MAX_NODES_ASKED = 3

_SIZES = ("volume_bytes", "snapshot_bytes", "output_bytes")
_SEED_SIZES = ("seed__size_bytes", "seed__session__volume_bytes")
_COLUMNS = (
    *("pk", "generation", "runtime_class", "runtime__driver", "runtime_build", "kept", *_SIZES),
    *("node_id", "on_node", "in_bucket", "stored__origin__cpu_features"),
    *("seed_id", "seed__memory", "seed__runtime_build", "seed__node_id", "seed__on_node", *_SEED_SIZES),
    *("seed__stored_id", "seed__stored__origin__cpu_features"),
)
# Queued sessions that agree in all of these can run on the same nodes.
SAME_NEEDS: list[Expression | F] = [
    *map(F, ("runtime_class", "runtime_build", "kept", "seed")),
    Case(When(Q(in_bucket=False, generation__gt=0), then="node")),
    Case(When(in_bucket=True, then=KeyTextTransform(ORIGIN_KEY, "stored__origin"))),
]


@dataclass
class Pool:
    """The nodes at one moment. A transaction that admits must read them again."""

    rows: list[Node]
    _sites: dict[Needs, Sites] = field(default_factory=dict)

    @cached_property
    def is_one_machine(self) -> bool:
        return not settings.HAS_BUCKET and [row.state for row in self.rows] == [Node.State.READY]

    @cached_property
    def offers(self) -> list[Offer]:
        return [
            Offer(
                row.name,
                row.state,
                row.answers and not row.lost_at,
                row.classes,
                row.builds,
                frozenset(row.cpu_features),
            )
            for row in host_capacity.measured(self.rows)
        ]

    @cached_property
    def _revoked(self) -> list[str]:
        return available.revoked_digests()

    def nodes(self, installation: Installation, only: str = "") -> dict[str, NodeState]:
        used, fetching_mb = host_capacity.use_by_node(only)
        shared, found = {row.name for row in host_capacity.shared(self.rows)}, {}
        for row in host_capacity.measured(self.rows):
            if only in ("", name := row.name):
                disk_mb = snapshot_room_mb(row) - fetching_mb.get(name, 0)
                capacity = capacity_of(row, installation)
                found[name] = NodeState(capacity, disk_mb, used.pop(name, NOTHING), name in shared)
        # They were running on a node that has since been removed.
        return found | {name: NodeState(NOTHING, 0, held, shared=False) for name, held in used.items()}

    def staying_on(self, name: str) -> Sites:
        """For a session that has a sandbox, and needs more of its node."""
        if self.is_one_machine:
            return Sites()
        if any(offer.name == name and offer.is_up for offer in self.offers):
            return Sites(frozenset([name]))
        return Sites(wait=compatibility.away(name))

    def sites_of(self, session: Session) -> Sites:
        """For one that has no sandbox. It need not have been saved."""
        if self.is_one_machine:
            return Sites()
        row = {column: reduce(_follow, column.split("__"), session) for column in _COLUMNS}
        return self._sites_by_id([row | ({"generation": 0} if session._state.adding else {})])[session.pk]

    def sites_among(self, sessions: QuerySet[Session]) -> dict[Hashable, Sites]:
        return {} if self.is_one_machine else self._sites_by_id(sessions.values(*_COLUMNS))

    def _sites_by_id(self, rows: Collection[dict[str, Any]]) -> dict[Hashable, Sites]:
        copies, found = _copies_of({row["seed_id"] for row in rows if row["seed__stored_id"]}), {}
        for row in rows:
            needs = _needs(row, copies[row["seed_id"]])
            # Sizes differ for each session, and have no say in where it may run.
            key = needs._replace(data=tuple(each._replace(size_mb=0) for each in needs.data))
            if key not in self._sites:
                self._sites[key] = compatibility.sites_for(key, self.offers, self._revoked)
            found[row["pk"]] = self._sites[key]._replace(data=needs.data)
        return found


def read() -> Pool:
    return Pool(node.all_nodes())


def capacity_of(row: Node, installation: Installation) -> Resources:
    limits = host_capacity.limits_on(row, installation)
    return Resources(limits.max_running, limits.cpus, math.inf, limits.memory_mb)


def snapshot_room_mb(row: Node) -> float:
    disk_mb = row.disk_free_mb - settings.MIN_FREE_DISK_MB
    # A cluster's sessions leave no snapshot to reserve disk for.
    return math.inf if disk_mb > 0 and not drivers.use_host_capacity() else disk_mb


def _follow(source: Any, name: str) -> Any:
    return source.get(name) if isinstance(source, dict) else source and getattr(source, name)


def _copies_of(checkpoints: set[UUID]) -> dict[UUID, set[str]]:
    found = defaultdict(set)
    copies = CheckpointCopy.objects.filter(checkpoint__in=checkpoints, cached_until__isnull=False)
    for checkpoint, name in copies.values_list("checkpoint", "node") if checkpoints else ():
        found[checkpoint].add(name)
    return found


def _needs(row: dict[str, Any], seed_copies: set[str]) -> Needs:
    driver, own = row["runtime__driver"] or "gvisor", row["node_id"] if row["generation"] else ""
    data, bound_to, build, features = list[Data](), set[str](), "", None
    if own:
        data.append(Data(frozenset([own] * row["on_node"]), sum(row[name] for name in _SIZES) / MIB))
        bound_to.update([] if row["in_bucket"] else [own])
    if row["seed_id"]:
        holders = seed_copies.union([row["seed__node_id"]] * row["seed__on_node"])
        data.append(Data(frozenset(holders), sum(row[name] for name in _SEED_SIZES) / MIB))
        bound_to.update([] if row["seed__stored_id"] else [row["seed__node_id"]])
        if row["seed__memory"]:
            build, features = row["seed__runtime_build"], row["seed__stored__origin__cpu_features"]
    elif row["kept"] == Session.Kept.SNAPSHOT:
        # Until it is in the bucket it stays on the node where it ran, and `stored` is an earlier state.
        build, features = row["runtime_build"], row["in_bucket"] and row["stored__origin__cpu_features"]
    return Needs(
        row["runtime_class"],
        driver,
        build,
        frozenset((features or "").split()),
        frozenset(bound_to),
        drivers.DRIVERS[driver].has_local_volumes,
        own,
        tuple(data),
    )


def likely_node(subject: Session | Checkpoint | None = None) -> str:
    """Before a wake, a copy or a new session is admitted: the node that it should get, just seen to answer.

    Those that do not answer are noted, so that the admission avoids them. It may still choose another.
    """
    pool = read()
    if pool.is_one_machine:
        try:
            host_capacity.observe(pool.rows[0])
        except Unavailable:
            # A wake is ordered all the same, and waits for the node.
            if not isinstance(subject, Session):
                raise
        return pool.rows[0].name
    names = {offer.name for offer in pool.offers if offer.is_up and offer.state == Node.State.READY}
    if isinstance(subject, Session):
        names = set(pool.sites_of(subject).nodes)
    own = subject.node_id if subject and subject.on_node else ""
    if name := _first_to_answer(pool, names, own):
        return name
    if subject:
        return subject.node_id
    # A queued session must name a node all the same.
    if not (row := Node.objects.order_by(F("lost_at").desc(nulls_first=True)).first()):
        raise Unavailable("node_unavailable", "There is no node yet. Ask the operator to add one.")
    return row.name


def node_for_fetch(driver: str, *, prefer: str = "", avoid: Collection[str] = ()) -> str:
    """A node that can read a stored state's files. It starts nothing, so it needs no room but disk."""
    pool = read()
    able = [
        offer for offer in pool.offers if offer.is_up and driver in offer.builds and offer.name not in avoid
    ]
    free_mb = {row.name: row.disk_free_mb for row in pool.rows}

    def rank(offer: Offer) -> tuple[bool, bool, bool, int]:
        stays = offer.state in (Node.State.READY, Node.State.CORDONED)
        return stays, offer.name == prefer, offer.state == Node.State.READY, free_mb[offer.name]

    if not able:
        raise Unavailable("node_unavailable", "No node is available to read it from the bucket. Try again.")
    return max(able, key=rank).name


def _first_to_answer(pool: Pool, names: set[str], preferred: str) -> str | None:
    rows, loads = {row.name: row for row in pool.rows}, None
    for _ in range(min(len(names), MAX_NODES_ASKED)):
        if preferred not in names and len(names) > 1:
            loads = loads or {name: each.load for name, each in pool.nodes(Installation.current()).items()}
        name = preferred if preferred in names else min(names, key=lambda name: (loads and loads[name], name))
        with suppress(Unavailable):
            host_capacity.observe(rows[name], timeout=host_capacity.QUICK_SECONDS)
            return name
        names.remove(name)
    return None
