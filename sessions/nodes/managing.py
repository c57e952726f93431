"""The operator's list of nodes, and adding to it."""

from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet

from runtimes.base.node_settings import NAME_RULE, is_node_name
from runtimes.base.tools import SetupError
from runtimes.protocol import tls
from runtimes.protocol.node import ProcessInfo
from sessions.core import access, audit, locks
from sessions.core.actors import Actor
from sessions.core.errors import Conflict, Invalid, Unavailable
from sessions.models import Node
from sessions.nodes import belonging, removal
from sessions.nodes.node import all_nodes, identify, is_at_its_address, listed

MAX_NODES = 200
MAX_URL_LENGTH = 300


def nodes_for(actor: Actor) -> QuerySet[Node]:
    access.require_operator(actor)
    # It makes the first row of a new installation.
    all_nodes()
    return listed()


def node_for(actor: Actor, name: str) -> Node:
    nodes = nodes_for(actor)
    if not (is_node_name(name) and (node := nodes.filter(name=name).first())):
        raise access.not_found("node")
    return node


def add_node(name: str, url: str, *, actor: Actor) -> Node:
    """A node that no longer answers at its address may be added again at another, with the same disk."""
    nodes = nodes_for(actor)
    if not is_node_name(name):
        raise Invalid("name", f"It must {NAME_RULE}.")
    if len(url) > MAX_URL_LENGTH or not (place := tls.place_in(url)):
        raise Invalid("url", "It must look like tls://node.example.com:7443.")
    if not settings.HAS_BUCKET:
        raise Conflict("bucket_required", "Several nodes need a bucket. Set STOCKADE_STORAGE_URL.")
    node = Node(name=name, url=tls.url_of(*place))
    info = _ask(node)
    known = nodes.filter(name=name, disk_id__in=(info.disk_id, "")).first()
    if known and info.name == name and known.url != node.url and not is_at_its_address(known):
        return change_address(known, to=node, actor=actor)
    if info.name != name:
        raise Invalid("name", f"That node is named {info.name:.63}. Use that, or set its STOCKADE_NODE_NAME.")
    return register(node, info, actor=actor)


def _ask(node: Node) -> ProcessInfo:
    try:
        return identify(node)
    except SetupError as error:
        raise Conflict("certificates_required", str(error)) from None
    except Unavailable as refusal:
        raise Unavailable(refusal.code, f"No node answers at {node.url}. {refusal.detail}") from None


@transaction.atomic
def register(node: Node, info: ProcessInfo, *, actor: Actor) -> Node:
    locks.hold(locks.ADMISSION)
    if twin := listed().filter(Q(name=node.name) | Q(disk_id=info.disk_id)).first():
        same = "name" if twin.name == node.name else "data folder, or a copy of it"
        raise Conflict("node_exists", f"The node {twin} has been added already, and has the same {same}.")
    if belonging.is_foreign(info):
        raise Conflict("foreign_node", belonging.FOREIGN)
    if listed().count() >= MAX_NODES:
        raise Conflict("too_many_nodes", f"There may be at most {MAX_NODES} nodes. Remove one first.")
    node.save(force_insert=True)
    removal.give_disk(node, info.disk_id)
    audit.record("node_added", None, actor=actor, node=node.name, url=node.url)
    return node


@transaction.atomic
def change_address(node: Node, *, to: Node, actor: Actor) -> Node:
    locks.hold(locks.node(node.name))
    if Node.objects.filter(pk=node.pk, url=node.url).update(url=to.url, certified_as=to.certified_as):
        audit.record("node_address_changed", None, actor=actor, node=node.name, url=to.url)
    node.refresh_from_db()
    return node
