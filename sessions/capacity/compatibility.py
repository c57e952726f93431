"""On which nodes a session may run, room or no room, as a pure function. docs/quotas.md has the rules."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sessions.capacity.host_state import Data, Sites, Wait
from sessions.models import Node

MAX_FEATURES_NAMED = 8


class Offer(NamedTuple):
    """What a node can run, and whether it will."""

    name: str
    state: str
    # It answers, and is not lost.
    is_up: bool
    # By runtime class, why it cannot run, or nothing. By driver, its builds, with the current one first.
    classes: dict[str, str]
    builds: dict[str, list[str]]
    cpu_features: frozenset[str]


class Needs(NamedTuple):
    runtime_class: str
    driver: str
    # Those of the snapshot that it is to restore, if there is one.
    build: str = ""
    cpu_features: frozenset[str] = frozenset()
    # The nodes that have the only copy of something that it needs.
    bound_to: frozenset[str] = frozenset()
    # Those things will reach the bucket.
    is_storable: bool = True
    # The node of one that has run before.
    own_node: str = ""
    data: tuple[Data, ...] = ()


def sites_for(needs: Needs, offers: Sequence[Offer], revoked: Collection[str]) -> Sites:
    if needs.build in revoked:
        # It is restarted on the current build.
        needs = needs._replace(build="", cpu_features=frozenset())
    up = [offer for offer in offers if offer.is_up]
    # With one node, a snapshot that it has and cannot restore has nothing to wait for.
    is_at_home = len(offers) == 1 and all(offers[0].name in each.nodes for each in needs.data)

    def among(willing: list[Offer] | Wait) -> list[Offer] | Wait:
        if isinstance(willing, Wait) or (is_at_home and willing):
            return willing
        return _compatible(needs, willing, revoked)

    if needs.bound_to:
        found = among(_only_node(needs, up))
    elif isinstance(found := among([offer for offer in up if offer.state == Node.State.READY]), Wait):
        own_node = needs.own_node, Node.State.CORDONED
        own = among([offer for offer in up if (offer.name, offer.state) == own_node])
        found = found if isinstance(own, Wait) else own
    if isinstance(found, Wait):
        return Sites(wait=found)
    return Sites(frozenset(offer.name for offer in found), needs.data, is_bound=bool(needs.bound_to))


def _wait(lacks: str, detail: str) -> Wait:
    return Wait("no_node", lacks, detail=detail)


def away(name: str) -> Wait:
    return _wait("own_node", f"It needs what only the node {name} has, and that node is not available.")


def _only_node(needs: Needs, up: list[Offer]) -> list[Offer] | Wait:
    holders = [offer for offer in up if offer.name in needs.bound_to]
    if missing := needs.bound_to - {offer.name for offer in holders}:
        return away(min(missing))
    willing = [Node.State.READY, Node.State.CORDONED, *([] if needs.is_storable else [Node.State.DRAINING])]
    if len(holders) == 1 and holders[0].state in willing:
        return holders
    if needs.is_storable:
        return _wait("upload", "Waiting for what it starts from to reach the bucket, to run on another node.")
    return _wait("own_node", f"It can run only on the node {holders[0].name}, which has been drained.")


def _compatible(needs: Needs, offers: list[Offer], revoked: Collection[str]) -> list[Offer] | Wait:
    if not offers:
        return _wait("node", "Waiting for a node that accepts sessions.")
    runs_class = [
        offer
        for offer in offers
        if offer.classes.get(needs.runtime_class) == "" and offer.builds.get(needs.driver)
    ]
    if not runs_class:
        why = max(offer.classes.get(needs.runtime_class, "") for offer in offers)
        return _wait(
            "runtime_class", f"No available node runs the class {needs.runtime_class}. {why}".strip()
        )
    if not needs.build:
        current = [offer for offer in runs_class if offer.builds[needs.driver][0] not in revoked]
        return current or _wait("build", "The operator has revoked the runtime build of each available node.")
    advice = "It keeps its memory until one does. To start it afresh, suspend it with `memory: false`."
    if not (has_build := [offer for offer in runs_class if needs.build in offer.builds[needs.driver]]):
        return _wait("build", f"No available node has its snapshot's runtime build, {needs.build}. {advice}")
    if has_features := [offer for offer in has_build if needs.cpu_features <= offer.cpu_features]:
        return has_features
    missing = min((sorted(needs.cpu_features - offer.cpu_features) for offer in has_build), key=len)
    named = ", ".join(missing[:MAX_FEATURES_NAMED])
    if (more := len(missing) - MAX_FEATURES_NAMED) > 0:
        named += f" and {more} more"
    detail = f"No available node has all the CPU features of its snapshot: the nearest lacks {named}."
    return _wait("cpu_features", f"{detail} {advice}")
