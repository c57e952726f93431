"""Having a node exit, for whatever runs it to start it again. Sandboxes run on meanwhile."""

import time
from contextlib import suppress

from runtimes.protocol.node import Exit, GetProcessInfo
from sessions.core import access, audit
from sessions.core.actors import Actor
from sessions.core.errors import Unavailable
from sessions.nodes.node import node_named

RETURN_SECONDS = 120


def is_run_by_systemd(name: str) -> bool:
    return node_named(name).call(GetProcessInfo()).under_systemd


def restart_node(name: str, *, actor: Actor) -> None:
    """Returns once a new node answers."""
    access.require_operator(actor)
    client = node_named(name)
    earlier = client.call(GetProcessInfo()).run
    audit.record("node_restart_requested", None, actor=actor, node=name)
    client.call(Exit())
    deadline = time.monotonic() + RETURN_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.1)
        with suppress(Unavailable):
            if client.call(GetProcessInfo(), timeout=5).run != earlier:
                return
    raise Unavailable(
        "node_unavailable", f"The node did not come back in {RETURN_SECONDS} s. Start it again."
    )
