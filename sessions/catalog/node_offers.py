"""What each node can run, as last seen, so that with several the catalog waits for none of them."""

from contextlib import suppress
from functools import lru_cache

from django.db import transaction
from msgspec import Struct, ValidationError, json

from runtimes.images import recipes
from runtimes.protocol.images import ImageBuildStatus
from runtimes.protocol.node import Catalog, GetCatalog
from runtimes.protocol.specs import BuildInfo, Capabilities, Options
from sessions.core import locks, sql
from sessions.core.errors import Unavailable
from sessions.models import Node, NodeOffer
from sessions.nodes.node import node_named

# Each runtime class's driver and options.
Classes = dict[str, tuple[str, Options]]

NODE_SECONDS = 10
# For a class that no node has been asked about yet.
NODES_TO_TRY = 3
STORING = "copying it to the bucket"


class Offer(Struct):
    """The same on most nodes, so it leaves out which images each has fetched."""

    asked: Classes
    classes: dict[str, Capabilities | str]
    # By driver, with the current one first.
    builds: dict[str, list[BuildInfo]]
    # The images that it builds on first use.
    shipped: dict[str, ImageBuildStatus]

    def answers(self, name: str, classes: Classes) -> bool:
        return self.asked.get(name) == classes[name]


def ask(node: str, classes: Classes) -> tuple[Offer, Catalog]:
    found = node_named(node).call(GetCatalog(classes), timeout=NODE_SECONDS)
    # The catalog shows one of these only while the installation has no image of that name.
    built = {each.name: ImageBuildStatus(STORING) for each in found.images if each.name in recipes.SHIPPED}
    return Offer(classes, found.classes, found.builds, found.unbuilt | built), found


def record(node: str, offer: Offer) -> None:
    text = json.encode(offer, order="deterministic").decode()
    if sql.rows("SELECT offer FROM sandboxes_nodeoffer WHERE node_id = %(node)s", node=node) == [(text,)]:
        return
    classes = {name: can if isinstance(can, str) else "" for name, can in offer.classes.items()}
    builds = {driver: [each.digest for each in kept] for driver, kept in offer.builds.items()}
    with transaction.atomic():
        locks.hold(locks.node(node))
        if Node.objects.filter(pk=node).update(classes=classes, builds=builds):
            NodeOffer.objects.update_or_create(node_id=node, defaults={"offer": text})


@lru_cache(256)
def _decoded(text: str) -> Offer | None:
    # One that an earlier release wrote is replaced as soon as its node answers.
    with suppress(ValidationError):
        return json.decode(text, type=Offer)
    return None


def by_node() -> dict[str, Offer]:
    """Of the nodes that are not lost."""
    rows = NodeOffer.objects.filter(node__lost_at=None).order_by("node").values_list("node", "offer")
    return {name: offer for name, text in rows if (offer := _decoded(text))}


def of_all_nodes(classes: Classes) -> list[Offer]:
    """Each different one. Those of lost nodes count only while there is no other."""
    rows = sql.rows(
        """SELECT DISTINCT offer, lost_at IS NULL FROM sandboxes_nodeoffer
        JOIN sandboxes_node ON node_id = name"""
    )
    texts = [text for text, is_live in rows if is_live] or [text for text, _ in rows]
    offers = [offer for text in sorted(texts) if (offer := _decoded(text))]
    if not all(any(offer.answers(name, classes) for offer in offers) for name in classes):
        offers += _ask_any(classes)
    if not offers:
        raise Unavailable("node_unavailable", "No node has answered yet. Try again, or ask the operator.")
    return offers


def _ask_any(classes: Classes) -> list[Offer]:
    latest_first = Node.objects.filter(lost_at=None).exclude(lease_until=None).order_by("-lease_until")
    for name in latest_first.values_list("name", flat=True)[:NODES_TO_TRY]:
        with suppress(Unavailable):
            return [ask(name, classes)[0]]
    return []


def capabilities(offers: list[Offer], name: str, classes: Classes) -> Capabilities | str:
    """What a session can count on whichever node runs it, or why none can."""
    answers = [offer.classes[name] for offer in offers if offer.answers(name, classes)]
    if not (able := [can for can in answers if isinstance(can, Capabilities)]):
        return next(iter(answers), "No node has answered since it was changed.")
    return Capabilities(
        keeps_memory=all(can.keeps_memory for can in able),
        enforces=frozenset.intersection(*(can.enforces for can in able)),
        overhead_mb=max(can.overhead_mb for can in able),
        allows_root=all(can.allows_root for can in able),
        boundary=min(able, key=lambda can: can.isolates).boundary,
        isolates=all(can.isolates for can in able),
    )


def urgency(status: ImageBuildStatus) -> tuple[bool, bool]:
    """Orders a build that is under way before one that failed, and that before one that was never tried."""
    return not status.stage, not status.error
