"""Which installation a node works for. Another would take its sandboxes for orphans, and stop them."""

import logging
from functools import cache

from runtimes.protocol.node import JoinInstallation, ProcessInfo
from sessions.models import Installation
from sessions.nodes.node import IDENTIFY_SECONDS, node_named

FOREIGN = (
    "That node has worked for another installation, or for this one before it was restored. "
    "Start it with an empty data folder."
)

log = logging.getLogger(__name__)


def is_foreign(info: ProcessInfo) -> bool:
    return bool(info.installation) and info.installation != Installation.current().identity.hex


@cache
def warn_once(name: str) -> None:
    log.warning("What answers at the address of the node %s is not used. %s", name, FOREIGN)


def bind(name: str, info: ProcessInfo) -> None:
    if not info.installation:
        node_named(name).call(JoinInstallation(Installation.current().identity), IDENTIFY_SECONDS)
