"""Having the node exit, for whatever runs it to start it again. Sandboxes run on meanwhile."""

import time
from contextlib import suppress

from runtimes.protocol.node import Exit, GetProcessInfo
from sessions.core import access, audit
from sessions.core.actors import Actor
from sessions.core.errors import Unavailable
from sessions.nodes.node import LOCAL, node_named

RETURN_SECONDS = 120


def is_run_by_systemd() -> bool:
    return node_named(LOCAL).call(GetProcessInfo()).under_systemd


def restart_node(*, actor: Actor) -> None:
    """Returns once a new node answers."""
    access.require_operator(actor)
    client = node_named(LOCAL)
    earlier = client.call(GetProcessInfo()).run
    audit.record("node_restart_requested", None, actor=actor)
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
