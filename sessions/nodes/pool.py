"""Finding the nodes of a pool: every address that one DNS name has, such as a headless Service's."""

import logging
import socket
from functools import cache

from runtimes.protocol import tls
from runtimes.protocol.node import ProcessInfo
from sessions.core.actors import SYSTEM
from sessions.core.errors import Conflict
from sessions.models import Node
from sessions.nodes import liveness, managing
from sessions.nodes.node import all_nodes, identify, is_at_its_address

log = logging.getLogger(__name__)


def urls_of(pool: tls.Address) -> list[str]:
    try:
        found = socket.getaddrinfo(pool.host, pool.port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        # So it is while the pool has no Pod.
        log.debug("The pool %s has no address: %s", pool.host, error)
        return []
    return sorted({tls.url_of(str(address[0]), pool.port) for *_, address in found})[: managing.MAX_NODES]


def take_in(pool: tls.Address, url: str) -> None:
    """Add the node that answers there, or give its row that address."""
    found = Node(url=url, certified_as=pool.host)
    info = identify(found)
    known = {node.name: node for node in all_nodes()}.get(info.name)
    if known is None:
        found.name = info.name
        try:
            managing.register(found, info, actor=SYSTEM)
        except Conflict as refusal:
            _warn_once(url, refusal.detail)
    elif known.url != url and _may_take_over(known, info) and not is_at_its_address(known):
        managing.change_address(known, to=found, actor=SYSTEM)


def _may_take_over(known: Node, info: ProcessInfo) -> bool:
    return info.disk_id == known.disk_id or liveness.may_be_replaced(known)


@cache
def _warn_once(url: str, why: str) -> None:
    log.warning("The pool's node at %s is not added. %s", url, why)
